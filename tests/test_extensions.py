"""The hook in a C++ extension's host code. It needs nvcc, but the simulator can take its launches."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from conftest import TOOLS, needs
from torch.utils import cpp_extension

from mutkern import MutkernError
from mutkern.corpus.program import Program
from mutkern.device import choose, open_device
from mutkern.device.base import RunOptions
from mutkern.device.interop import host_build
from mutkern.device.runner import Runner

LAUNCH_CODE = """
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = '''
template <typename T>
__global__ void scale(const T* x, T* y, T factor) {
  y[blockIdx.x * 4 + threadIdx.x] = x[threadIdx.x] * factor;
}
void run(size_t x, size_t y) { scale<<<2, 4>>>((const float*)x + 1, (float*)y, 3.0f); }
'''
MODULE = '''
#include <pybind11/pybind11.h>
void run(size_t x, size_t y);
PYBIND11_MODULE(scaling, m) { m.def("run", [](size_t x, size_t y, pybind11::list) { run(x, y); }); }
'''
extension = load_inline("scaling", MODULE, SOURCE)


def kernel(x):
    y = torch.empty(8)
    extension.run(x.data_ptr(), y.data_ptr(), [x, y])
    return y
"""


@pytest.fixture
def builds(monkeypatch):
    """torch's CPU build cannot link CUDA code, so nvcc builds without torch's headers, and torch goes on."""
    path = os.pathsep.join([os.environ["PATH"], str(TOOLS / "cuda" / "nvidia" / "cu13" / "bin")])
    names = []

    def build(name, sources, build_directory, **_):
        nvcc = needs("nvcc", shutil.which("nvcc", path=path))
        names.append(name)
        Path(sources[0]).write_text(Path(sources[0]).read_text().replace("#include <torch/extension.h>", ""))
        for source in sources[1:]:
            Path(source).write_text(Path(source).read_text().replace("#include <torch/types.h>", ""))
        includes = [sysconfig.get_path("include"), *cpp_extension.include_paths()]
        words = [nvcc, "-shared", "-Xcompiler=-fPIC", f"-DTORCH_EXTENSION_NAME={name}", *sources]
        words += [f"-I{folder}" for folder in includes]
        words += [flag.replace("-Wl,", "-Xlinker=") for flag in host_build.LINKER_FLAGS]
        subprocess.run([*words, "-o", Path(build_directory, f"{name}.so")], check=True)

    monkeypatch.setattr(cpp_extension, "_write_ninja_file_and_build_library", build)
    monkeypatch.setattr(host_build, "require_tools", lambda is_simulated: None)
    return names


def run(folder, text):
    runner = Runner(Program(folder, (("solution.py", text),), is_external=True), open_device(choose("cpu")))
    return runner([torch.arange(5.0)], RunOptions())[0].tolist()


def test_one_build_launches_each_variants_own_kernel(tmp_path, builds):
    assert run(tmp_path, LAUNCH_CODE) == [3, 6, 9, 12] * 2
    assert run(tmp_path, LAUNCH_CODE.replace("* factor", "+ factor")) == [4, 5, 6, 7] * 2
    assert len(builds) == 1


def test_an_extension_that_is_no_module_is_refused(tmp_path):
    with pytest.raises(MutkernError, match="scaling is not a Python module"):
        run(tmp_path, LAUNCH_CODE.replace("MODULE, SOURCE)", "MODULE, SOURCE, is_python_module=False)"))


@pytest.mark.parametrize(
    "complaint",
    [
        "/usr/bin/ld: cannot find -lcudart: No such file or directory",
        "main.cpp:3:1: error: 'gate' was not declared in this scope",
        'cuda.cu(7): error: identifier "n" is undefined',
    ],
)
def test_a_failed_build_gives_the_tools_own_words(complaint):
    log = (
        f"Error building extension 'x': [1/3] c++ -Werror a.o\nFAILED: x.so\n{complaint}\ncollect2: error: 1"
    )
    assert host_build.first_error_line(log) == complaint
