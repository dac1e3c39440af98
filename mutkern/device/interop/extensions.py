"""Runs C++ extensions. nvcc builds the host code once, and NVRTC compiles each variant's kernels."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mutkern import monkeypatches, private_api
from mutkern.compile import nvrtc
from mutkern.device.arguments import storage_bytes
from mutkern.device.fresh_memory import UNINITIALISED, fill_fresh
from mutkern.device.interop import host_build
from mutkern.device.interop.device_code import device_unit
from mutkern.device.interop.launcher import Launcher, as_argument, make_unit
from mutkern.errors import MutkernError
from mutkern.mutate.cuda_parts import base_name, kernels

_FLAGS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths")
_launchers: list[Launcher] = []


@contextlib.contextmanager
def routed(launcher: Launcher) -> Iterator[None]:
    """A context in which torch's `load` and `load_inline` give extensions that use the launcher."""
    from torch.utils import cpp_extension

    load = functools.partial(_load, cpp_extension.load)
    load_inline = functools.partial(_load_inline, cpp_extension.load_inline)
    _launchers.append(launcher)
    try:
        with monkeypatches.torch_extension_loaders(load, load_inline):
            yield
    finally:
        _launchers.pop()


def _build_settings(name: str, options: Mapping[str, Any]) -> dict[str, list[str]]:
    """Picks the compiler and linker flags from the options of a torch loader, and adds the hook's."""
    if not options.get("is_python_module", True):
        raise MutkernError(
            f"the extension {name} is not a Python module, and mutkern cannot follow calls "
            "through torch.ops. Export its functions with `functions=` or PYBIND11_MODULE"
        )
    flags = {key: list(options.get(key) or ()) for key in _FLAGS}
    flags["extra_ldflags"] += host_build.LINKER_FLAGS
    return flags


def _joined(sources: str | Sequence[str] | None) -> str:
    return sources if isinstance(sources, str) else "\n".join(sources or ())


def _load_inline(
    real: Any, name: str, cpp_sources: Any, cuda_sources: Any = None, *rest: Any, **options: Any
) -> Any:
    if not cuda_sources:
        return real(name, cpp_sources, cuda_sources, *rest, **options)
    settings = _build_settings(name, options) | {"functions": options.get("functions")}
    files = {"main.cpp": _joined(cpp_sources) + host_build.HOOK, "cuda.cu": _joined(cuda_sources)}

    def builder(module_name: str, paths: list[str], folder: Path) -> None:
        # A source that declares the module itself may spell out its name.
        old, new = f"PYBIND11_MODULE({name},", "PYBIND11_MODULE(TORCH_EXTENSION_NAME,"
        cpp, cuda = (Path(path).read_text("utf-8").replace(old, new) for path in paths)
        # If torch imported its build, pybind11 would later return that copy instead of the cached one.
        with monkeypatches.without_importing_extensions():
            real(module_name, cpp, cuda, build_directory=str(folder), **settings)

    return _Extension(files, settings, builder, host_build.import_shared_object)


def _read_project(sources: Sequence[str | os.PathLike[str]]) -> dict[str, str]:
    """Reads the sources and the headers in or below their common folder, by relative path."""
    paths = [Path(source).absolute() for source in sources]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    paths += sorted(path for suffix in ("h", "cuh", "hpp", "inl") for path in root.rglob(f"*.{suffix}"))
    files = {path.relative_to(root).as_posix(): path.read_text("utf-8-sig") for path in paths}
    return files | {"mutkern_hook.cpp": host_build.HOOK}


def _load(real: Any, name: str, sources: Any, **options: Any) -> Any:
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not any(str(source).endswith(".cu") for source in sources):
        return real(name, sources, **options)
    settings = _build_settings(name, options)

    def builder(module_name: str, paths: list[str], folder: Path) -> None:
        with monkeypatches.without_importing_extensions():
            real(module_name, paths, build_directory=str(folder), **settings)

    folders = list(dict.fromkeys(Path(source).parent for source in sources))
    return _Extension(_read_project(sources), settings, builder, host_build.import_shared_object, folders)


def load_tvm_ffi(sources: Sequence[Path]) -> Any:
    """Builds and loads an extension that uses TVM's bindings instead of torch's."""
    import tvm_ffi.cpp

    def builder(module_name: str, paths: list[str], folder: Path) -> None:
        tvm_ffi.cpp.build(
            module_name,
            cpp_files=[path for path in paths if not path.endswith(".cu")],
            cuda_files=[path for path in paths if path.endswith(".cu")],
            extra_ldflags=[*host_build.LINKER_FLAGS, "-lcudart"],
            extra_include_paths=[str(folder / "sources")],
            build_directory=str(folder),
        )

    folders = list(dict.fromkeys(source.parent for source in sources))
    return _Extension(_read_project(sources), {"binding": tvm_ffi.__version__}, builder, _tvm_module, folders)


@functools.cache
def _tvm_module(path: Path) -> Any:
    import tvm_ffi

    return tvm_ffi.load_module(str(path))


def _tensors_in(value: object) -> list[torch.Tensor]:
    return [x for x in private_api.tree_leaves(value) if isinstance(x, torch.Tensor)]


class _Allocations(private_api.DispatchMode):
    """Records the tensors that C++ code creates, because a kernel's pointers may point into them."""

    def __init__(self, fill: int, arguments: object) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fill, self.tensors = fill, _tensors_in(arguments)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in UNINITIALISED:
            fill_fresh(result, self.fill)
        self.tensors += _tensors_in(result)
        return result


class _Extension:
    """A proxy for an extension module. It intercepts the kernel launches of each call."""

    def __init__(
        self,
        files: Mapping[str, str],
        settings: Mapping[str, Any],
        builder: host_build.Builder,
        open_shared_object: Callable[[Path], Any],
        folders: Sequence[Path] = (),
    ) -> None:
        self._launcher = _launchers[-1]
        device = self._launcher.device
        host_build.require_tools(device.is_simulated)
        self._path = host_build.build(files, settings, device.arch, builder)
        self._module, self._files = open_shared_object(self._path), files
        self._options = [word for flag in settings.get("extra_cuda_cflags", ()) for word in flag.split()]
        self._folders = [*folders, *map(Path, settings.get("extra_include_paths", ()))]
        self._unit = functools.cache(self._find_unit)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return functools.partial(self._call, value) if callable(value) else value

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        allocations, failures = _Allocations(self._launcher.fill, (args, kwargs)), list[BaseException]()

        def launch(signature: bytes, shape: Any, arguments: Any, shared: int) -> bool:
            try:
                if failures or (unit := self._unit(signature.decode())) is None:
                    return bool(failures)
                with private_api.without_torch_modes(), private_api.without_dispatch_modes():
                    memory = [storage_bytes(x) for x in allocations.tensors]
                    values = [
                        as_argument(p, ctypes.string_at(arguments[i], 8 if p.pointer else p.size), memory)
                        for i, p in enumerate(nvrtc.compile_unit(unit).parameters)
                    ]
                    self._launcher.launch_cuda(unit, tuple(shape[:3]), tuple(shape[3:6]), shared, values)
            except BaseException as error:  # an exception cannot pass through C++, so it is raised later
                failures.append(error)
            return True

        callback = host_build.LAUNCH_CALLBACK(launch)
        host_build.launcher_setter(self._path)(callback)
        try:
            with allocations:
                return function(*args, **kwargs)
        finally:
            host_build.launcher_setter(self._path)(None)
            if failures:
                raise failures[0]

    def _find_unit(self, signature: str) -> nvrtc.Unit | None:
        name = _kernel_expression(signature)
        for file, text in self._files.items():
            if file.endswith(".cu"):
                unit = make_unit(text, name, self._launcher.device.arch, self._options, self._folders)
                if any(base_name(name) in kernels(t) for t in (text, *dict(unit.headers).values())):
                    return device_unit(replace(unit, file=file))
        return None


def _kernel_expression(signature: str) -> str:
    """Turns `void (anonymous namespace)::scale<float>(float*, int)` into `scale<float>`."""
    name, depth = signature.replace("(anonymous namespace)::", "").removeprefix("void "), 0
    for position, character in enumerate(name):
        depth += (character == "<") - (character == ">")
        if character == "(" and depth == 0:
            return name[:position]
    return name
