"""Installing beside the user's own torch, and what mutkern says about packages that do not match."""

import re
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT

import mutkern
from mutkern import installation
from mutkern.api import corpus
from mutkern.compile import nvrtc
from mutkern.errors import MachineError

CUDA_12 = {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": "12.8.93", "cupy-cuda12x": "14.0"}
CUDA_13 = {"cuda-bindings": "13.0.3", "nvidia-cuda-nvrtc": "13.0.88", "cupy-cuda13x": "14.0"}


@pytest.fixture
def packages(monkeypatch):
    """The installed packages that mutkern sees, with their versions."""
    installed = {"torch": "2.10.0+cu128", "triton": "3.6.0"}

    def version(name):
        if name not in installed:
            raise LookupError(name)
        return installed[name]

    metadata = SimpleNamespace(version=version, PackageNotFoundError=LookupError)
    monkeypatch.setattr(installation, "metadata", metadata)
    return installed


def test_no_requirement_can_conflict_with_what_torch_pins():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    shared = [text for text in required if re.match("torch|triton|nvidia|cuda|cupy", text)]
    # Each release of torch that pins one of these CUDA packages pins this version or a later one.
    cuda = [
        "cuda-bindings>=12.9.1",
        "cuda-pathfinder>=1.1",
        "nvidia-cuda-cccl>=13",
        "nvidia-cuda-crt>=13",
        "nvidia-cuda-nvrtc>=13",
        "nvidia-cuda-runtime>=13",
    ]
    assert shared == [*cuda, "torch", "triton"]


@pytest.mark.parametrize("has_torch", [False, True])
def test_the_demo_installs_no_tools_and_keeps_a_torch_that_is_there(tmp_path, has_torch):
    if has_torch:
        (tmp_path / "lib" / "python3.12" / "site-packages" / "torch-2.10.0.dist-info").mkdir(parents=True)
    words = ["env", "-u", "TORCH", "-u", "MAKEFLAGS", "make", "--dry-run", "demo", f"VENV={tmp_path}"]
    commands = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "--editable" in commands and "[dev]" not in commands
    assert ("torch==" in commands) != has_torch


@pytest.mark.parametrize(
    ("installed", "torch_cuda", "driver", "cures"),
    [
        (CUDA_12, 12, 12, []),
        (CUDA_12, 12, 13, []),
        (CUDA_12, None, 13, []),
        (CUDA_13, 13, 13, []),
        (CUDA_13, None, None, []),
        (CUDA_13, 13, 12, ["torch==2.10.0"]),
        (
            CUDA_13,
            None,
            12,
            ["cuda-bindings==12.*", "install nvidia-cuda-nvrtc-cu12", "install cupy-cuda12x"],
        ),
        (CUDA_12 | {"nvidia-cuda-nvrtc": "13.0"}, 12, 13, []),
        (CUDA_13 | {"nvidia-cuda-nvrtc-cu12": "12.8"}, 13, None, ["uninstall nvidia-cuda-nvrtc-cu12"]),
        (CUDA_13 | {"triton": "3.10.0"}, 13, 13, ["triton==3.9.*"]),
    ],
)
def test_each_mismatch_is_named_with_its_cure(packages, installed, torch_cuda, driver, cures):
    packages |= installed
    found = installation.mismatches(torch_cuda, driver)
    assert len(found) == len(cures) and all(cure in text for cure, text in zip(cures, found, strict=True))


def test_the_doctor_names_a_mismatch_also_when_it_cannot_run_a_kernel(packages, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(corpus, "cuda_version", lambda: (12, 8))
    with pytest.raises(mutkern.MutkernError, match=r"unknown device .*\ntorch is built for CUDA 13"):
        mutkern.doctor(device="none")


@pytest.mark.parametrize(("package", "version"), [("torch", "2.9.1+cu128"), ("triton", "3.5.1")])
def test_a_release_that_is_too_old_is_refused(packages, package, version):
    installation.require_supported()
    packages[package] = version
    with pytest.raises(
        mutkern.MutkernError, match=f"{package} {version[:3]} is installed, and mutkern needs"
    ):
        mutkern.run_audit("kernelbench", "kda", sample=1, device="cpu")


def test_an_import_that_fails_with_an_old_triton_is_explained(packages, monkeypatch):
    monkeypatch.setitem(sys.modules, "mutkern.api.suite", None)
    with pytest.raises(ImportError):
        mutkern.build_suite("kda")
    packages["triton"] = "3.2.0"
    with pytest.raises(mutkern.MutkernError, match=r"triton 3\.2 is installed"):
        mutkern.build_suite("kda")


def test_nvrtc_gets_the_headers_of_its_own_version_or_does_not_start(tmp_path, monkeypatch):
    def folder(major):
        monkeypatch.setattr(nvrtc, "_release", lambda: (major, 0))
        return nvrtc._include_folder.__wrapped__()

    library = SimpleNamespace(abs_path=str(tmp_path / "toolkit" / "lib64" / "libnvrtc.so"))
    monkeypatch.setattr(nvrtc.pathfinder, "load_nvidia_dynamic_lib", lambda name: library)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(MachineError, match=r"headers of CUDA 12 are missing.*nvidia-cuda-runtime-cu12"):
        folder(12)
    for major, place in [(12, "toolkit"), (13, "nvidia/cu13"), (12, "nvidia/cuda_runtime")]:
        (headers := tmp_path / place / "include").mkdir(parents=True)
        (headers / "cuda_fp16.h").touch()
        assert folder(major) == headers
