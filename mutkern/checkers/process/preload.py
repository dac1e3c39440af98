"""Does once, in the process that forks the trials, what each of them would spend seconds on."""

import contextlib
import gc
import importlib
import os
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from mutkern.audit.events import Events
from mutkern.checkers.process.events import ModulesImported, PtxUsed
from mutkern.checkers.process.import_cache import cached_imports
from mutkern.checkers.process.project import Project
from mutkern.checkers.process.tool_settings import tool_caches
from mutkern.device import Target
from mutkern.device.gpu.driver import has_started
from mutkern.device.interop.fake_cuda import fake_cuda
from mutkern.ptx.syntax import PtxError
from mutkern.workers.local import LocalPool
from mutkern.workers.pool import Failure

_ATTEMPTS = 4
# They know nothing of the user's library, and a later audit is none the worse for finding them imported.
_PACKAGES = "mutkern torch torchgen functorch triton numpy numba llvmlite sympy mpmath networkx packaging"
_HARMLESS = {*sys.stdlib_module_names, *_PACKAGES.split(), "_pytest", "pygments", "xdist", "execnet"}


def installed_modules(project: Project, names: Sequence[str]) -> list[str]:
    """Picks the modules that are neither the project's nor its tests'."""
    folders = {Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")}
    sites = (Path(entry) for entry in sys.path if any(Path(entry).glob("*.dist-info")))
    folders |= {site.resolve() for site in sites if site != Path.cwd()}
    paths = {name: path for name in names if (path := _file_of(sys.modules.get(name)))}
    own = {name.partition(".")[0] for name, path in paths.items() if project.is_own(path)}
    installed = (name for name, path in paths.items() if not folders.isdisjoint(path.parents))
    return [name for name in installed if name.partition(".")[0] not in own]


def _file_of(module: object) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file).resolve() if isinstance(file, str) else None


def preload(pool: LocalPool, project: Project, target: Target, events: Events) -> None:
    """Imports the modules, and compiles the simulator's instructions, that a run on the original used."""
    if names := [name for imported in events.of(ModulesImported) for name in imported.names]:
        _preload_modules(pool, project, target, list(dict.fromkeys(names)))
    if codes := {used.ptx for used in events.of(PtxUsed)}:
        pool.prepare(_decode, sorted(codes), is_harmless=True)


def _preload_modules(pool: LocalPool, project: Project, target: Target, names: list[str]) -> None:
    """A module that starts CUDA, or imports the library, has to wait for the trial. A worker finds those."""
    is_harmless = all(name.partition(".")[0] in _HARMLESS for name in names)
    # A package may look for the GPU, or register kernels for it, as it is imported.
    capability = None if is_harmless or target.device == "cuda" else target.capability or target.arch
    for _ in range(_ATTEMPTS):
        culprit = None
        if target.device == "cuda" or not is_harmless:
            (culprit,) = pool.map("Trying imports", _import, [(project, names, capability)], disposable=True)
        if culprit is None:
            pool.prepare(_import, project, names, capability, is_harmless=is_harmless)
        if culprit is None or isinstance(culprit, Failure):
            return
        package = culprit.partition(".")[0]
        dropped = culprit if package in _HARMLESS else package
        names = [name for name in names if not f"{name}.".startswith(f"{dropped}.")]


def _import(project: Project, names: list[str], capability: int | None) -> str | None:
    for name in (name for name in names if name not in sys.modules):
        if name.partition(".")[0] not in _HARMLESS:  # a package may choose its cache as it is imported
            os.environ.update(tool_caches())
        known = set(sys.modules)
        is_faked = capability and name.partition(".")[0] not in _HARMLESS
        gpu = fake_cuda(capability) if capability and is_faked else contextlib.nullcontext()
        with contextlib.suppress(Exception), cached_imports(), gpu:
            importlib.import_module(name)
        files = (_file_of(sys.modules[new]) for new in sys.modules.keys() - known)
        if has_started() or any(file and project.is_own(file) for file in files):
            return name
    gc.freeze()  # pytest collects garbage several times as it ends
    return None


def _decode(codes: Sequence[str]) -> None:
    from mutkern.device.simulator.decode import decode

    for ptx in codes:
        with contextlib.suppress(PtxError):
            decode(ptx)
