"""Runs C++ extensions. The host code is built once, and NVRTC compiles each variant's kernels."""

import contextlib
import functools
import inspect
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mutkern import monkeypatches
from mutkern.compile import nvrtc
from mutkern.compile.kernel import CompileError
from mutkern.device.interop import host_build, host_compiler, host_memory
from mutkern.device.interop.device_code import device_unit, device_variables, lacks_support
from mutkern.device.interop.launcher import Launcher, local_headers, make_unit
from mutkern.device.interop.runtime_calls import Call, DeviceCode, NotFollowed, Runtime
from mutkern.device.interop.shared_object import SharedObject, Symbol, symbols_of
from mutkern.errors import MachineError, describe
from mutkern.mutate.cuda_parts import base_name, functions_used, kernels

_FLAGS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths")
_CUDA_SYMBOL = re.compile(r"cu(da|blas|dnn|fft|solver|sparse|rand)?[A-Z_]\w*$|(at|c10)::cuda::|nccl[A-Z]")
_TEST_FOR_HOST = re.compile(r"\bis_cpu\b|[=!]= *[\w:]*::k?CPU\b")


@dataclass
class _Route:
    """An active `routed` context."""

    launcher: Launcher
    failures: list[BaseException] = field(default_factory=list)  # outside any call of a module's function


_routes: list[_Route] = []
_modules: dict[Path, tuple[Runtime, Any]] = {}  # those that all variants share
_runtimes: list[Runtime] = []  # C++ holds their callbacks, and a shared object is never unloaded


@contextlib.contextmanager
def routed(launcher: Launcher) -> Iterator[None]:
    """A context in which torch's `load` and `load_inline` give extensions that use the launcher."""
    from torch.utils import cpp_extension

    def replacing(real: Any, own: Callable[..., Any]) -> Callable[..., Any]:
        real = getattr(real, "mutkern_real", real)

        def load(*args: Any, **kwargs: Any) -> Any:
            return own(real, inspect.signature(real).bind(*args, **kwargs).arguments)

        vars(load)["mutkern_real"] = real
        return load

    loaders = replacing(cpp_extension.load, _load), replacing(cpp_extension.load_inline, _load_inline)
    _routes.append(route := _Route(launcher))
    try:
        with monkeypatches.torch_extension_loaders(*loaders):
            yield
    finally:
        _routes.pop()
        if route.failures:
            raise route.failures[0]


def _note_failure(error: BaseException) -> None:
    if _routes:
        _routes[-1].failures.append(error)


def _build_settings(options: Mapping[str, Any]) -> dict[str, list[str]]:
    """Picks the compiler and linker flags from the options of a torch loader."""
    if not options.get("is_python_module", True):
        raise MachineError(
            f"the extension {options['name']} is not a Python module, and mutkern cannot follow calls "
            "through torch.ops. Export its functions with `functions=` or PYBIND11_MODULE"
        )
    return {key: [str(flag) for flag in options.get(key) or ()] for key in _FLAGS}


def _words(flags: Sequence[str]) -> tuple[str, ...]:
    """torch joins its flags into a command for the shell."""
    return tuple(shlex.split(" ".join(flags)))


def _joined(sources: str | Sequence[str] | None) -> str:
    return sources if isinstance(sources, str) else "\n".join(sources or ())


def _module_definition(options: Mapping[str, Any]) -> str:
    """What torch appends to main.cpp for `functions=`."""
    if (functions := options.get("functions")) is None:
        return ""
    if not isinstance(functions, str | list | dict):
        raise ValueError(f"Expected 'functions' to be a list or dict, but was {type(functions)}")
    wrapper = "torch::wrap_pybind_function" if options.get("with_pytorch_error_handling", True) else ""
    names = [functions] if isinstance(functions, str) else functions
    definitions = "".join(f'm.def("{name}", {wrapper}({name}));\n' for name in names)
    return f"\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{\n{definitions}}}\n"


def _load_inline(real: Any, options: Mapping[str, Any]) -> Any:
    if not options.get("cuda_sources") and (
        options.get("sycl_sources") or not options.get("is_python_module", True)
    ):
        return real(**options)
    settings, device = _build_settings(options), _routes[-1].launcher.device
    # A source that declares the module itself may spell out its name.
    own_name = re.compile(rf"(?<=PYBIND11_MODULE)\s*\(\s*{re.escape(options['name'])}\b")
    cpp, cuda = (
        own_name.sub("(TORCH_EXTENSION_NAME", _joined(options.get(key)))
        for key in ("cpp_sources", "cuda_sources")
    )
    cpp += _module_definition(options)
    cpp_flags, cuda_flags, linker_flags = (_words(settings[key]) for key in _FLAGS[:3])
    given = re.findall(r"(?:^| )(?:-I ?|-isystem[ =]?)(\S+)", " ".join((*cpp_flags, *cuda_flags)))
    folders = [
        Path(path.strip()).absolute() for path in (*settings["extra_include_paths"], *given) if path.strip()
    ]
    own_folders = [folder for folder in folders if not (folder / "cuda_runtime.h").exists()]
    headers = tuple(local_headers(f"{cpp}\n{cuda}", own_folders).items())
    sources = host_compiler.Sources(
        cpp, cuda, headers, cpp_flags, cuda_flags, linker_flags, (*map(str, folders),)
    )
    files = {"main.cpp": cpp, "cuda.cu": cuda}
    try:
        return _Extension(host_compiler.build(sources, device), files, settings, is_from_nvcc=False)
    except host_compiler.NeedsNvcc as error:
        if missing := host_build.missing_for_nvcc(device.is_simulated):
            lacking = " and ".join(missing)
            raise MachineError(
                f"the extension's host code does not build without {lacking}: {str(error)[:300]}"
            ) from None
    hooked = _with_hook(settings) | {key: options[key] for key in ("no_implicit_headers",) if key in options}

    def builder(module_name: str, paths: list[str], folder: Path) -> None:
        texts = (Path(path).read_text("utf-8") for path in paths)
        # If torch imported its build, pybind11 would later return that copy instead of the cached one.
        with monkeypatches.without_importing_extensions():
            real(module_name, *texts, build_directory=str(folder), with_cuda=True, **hooked)

    path = host_build.build_with_nvcc(
        files | {"main.cpp": cpp + host_build.HOOK}, (hooked, headers), device, builder
    )
    return _Extension(path, files, settings)


def _with_hook(settings: Mapping[str, list[str]]) -> dict[str, Any]:
    return {**settings, "extra_ldflags": [*settings["extra_ldflags"], *host_build.LINKER_FLAGS]}


def _read_project(sources: Sequence[str | os.PathLike[str]]) -> dict[str, str]:
    """Reads the sources and the headers in or below their common folder, by relative path."""
    paths = [Path(source).absolute() for source in sources]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    paths += sorted(path for suffix in ("h", "cuh", "hpp", "inl") for path in root.rglob(f"*.{suffix}"))
    files = {path.relative_to(root).as_posix(): path.read_text("utf-8-sig") for path in paths}
    return files | {"mutkern_hook.cpp": host_build.HOOK}


def _load(real: Any, options: Mapping[str, Any]) -> Any:
    sources = [given] if isinstance(given := options["sources"], str | os.PathLike) else given
    if not any(str(source).endswith(".cu") for source in sources):
        return real(**options)
    settings, files = _build_settings(options), _read_project(sources)

    def builder(module_name: str, paths: list[str], folder: Path) -> None:
        with monkeypatches.without_importing_extensions():
            real(module_name, paths, build_directory=str(folder), **_with_hook(settings))

    path = host_build.build_with_nvcc(files, settings, _routes[-1].launcher.device, builder)
    return _Extension(path, files, settings, list(dict.fromkeys(Path(source).parent for source in sources)))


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

    files, folders = _read_project(sources), list(dict.fromkeys(source.parent for source in sources))
    path = host_build.build_with_nvcc(
        files, {"binding": tvm_ffi.__version__}, _routes[-1].launcher.device, builder
    )
    return _Extension(
        path, files, {}, folders, open_module=lambda library: tvm_ffi.load_module(str(library.path))
    )


class _Extension:
    """A proxy for an extension module. It intercepts the kernel launches of each call."""

    def __init__(
        self,
        path: Path,
        files: Mapping[str, str],
        settings: Mapping[str, Any],
        folders: Sequence[Path] = (),
        is_from_nvcc: bool = True,
        open_module: Callable[[SharedObject], Any] = SharedObject.import_module,
    ) -> None:
        launcher, text = _routes[-1].launcher, "\n".join(files.values())
        self._files, self._is_from_nvcc = files, is_from_nvcc
        self._options = _words(settings.get("extra_cuda_cflags", ()))
        self._folders = [*folders, *map(Path, settings.get("extra_include_paths", ()))]
        if launcher.device.is_simulated and (
            name := next(filter(_CUDA_SYMBOL.match, symbols_of(path).undefined), "")
        ):
            raise MachineError(f"the extension calls {name.partition('(')[0]}, which needs a GPU")
        if graph := re.search(r"\b(cudaGraphLaunch|CUDAGraph)\b", text):
            raise MachineError(f"mutkern cannot follow the launches of a CUDA graph ({graph[1]})")
        self._tests_for_host = launcher.device.is_simulated and bool(_TEST_FOR_HOST.search(text))
        variables, has_state = ({}, False) if is_from_nvcc else _variables_of(path, text)
        sets_shared_limit = "MaxDynamicSharedMemorySize" in text
        self._code = DeviceCode(launcher, functools.cache(self._find_unit), variables, sets_shared_limit)
        if path in _modules:
            self._runtime, self._module = _modules[path]
            return
        self._runtime = Runtime(SharedObject(path, is_private=has_state), _note_failure)
        _runtimes.append(self._runtime)
        self._module = self._call(open_module, self._runtime.library)
        if not has_state:
            _modules[path] = self._runtime, self._module

    def __getattr__(self, name: str) -> Any:
        if name == "_module":
            raise AttributeError(name)
        value = getattr(self._module, name)
        return (
            functools.partial(self._call, value) if callable(value) and not isinstance(value, type) else value
        )

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        launcher, call = self._code.launcher, Call(self._code)
        host_memory.remember((args, kwargs))
        self._runtime.calls.append(call)
        try:
            with host_memory.Allocations(launcher.fill, launcher.device.is_simulated):
                return function(*args, **kwargs)
        except Exception as error:
            call.is_refusal_pending = True  # the code has probably checked for it, and this says more
            if self._tests_for_host and isinstance(error, RuntimeError):
                raise NotFollowed(
                    f"in the simulator, C++ takes every tensor to be on the GPU ({describe(error)})"
                ) from None
            raise
        finally:
            self._runtime.calls.pop()
            # torch would report an error that the code has left unread, after its own next launch.
            if failure := call.failure or (call.is_refusal_pending and call.refusal):
                raise failure from None

    def _find_unit(self, signature: str) -> nvrtc.Unit | None:
        name, arch = _kernel_expression(signature), self._code.launcher.device.arch
        for file, text in self._files.items():
            if file.endswith(".cu"):
                unit = make_unit(text, name, arch, self._options, self._folders)
                texts = (text, *dict(unit.headers).values())
                if not self._is_from_nvcc or any(base_name(name) in kernels(t) for t in texts):
                    return self._compiled(replace(unit, file=file, variables=tuple(self._code.variables)))
        return None

    def _compiled(self, whole: nvrtc.Unit) -> nvrtc.Unit:
        unit = device_unit(whole)
        try:
            nvrtc.compile_unit(unit)
        except CompileError as error:
            if lacks_support(whole, str(error)):
                raise NotFollowed(f"NVRTC cannot compile {unit.name}, although nvcc might: {error}") from None
            raise
        if not unit.variables and self._is_from_nvcc and len(self._users(unit)) > 1:
            raise NotFollowed("mutkern cannot share a device variable between the kernels of this extension")
        return unit

    def _users(self, unit: nvrtc.Unit) -> set[str]:
        """The kernels in a unit's file that name a `__device__` variable which this kernel names too."""
        text = self._files[unit.file]
        names = device_variables(text, ("__device__",)) & functions_used(text, unit.name)
        return {kernel for kernel in kernels(text) if names & functions_used(text, kernel)}


@functools.lru_cache(maxsize=64)
def _variables_of(path: Path, text: str) -> tuple[dict[str, Symbol], bool]:
    """The device variables that can change, and whether the host code has such variables of its own."""
    if "__managed__" in text:
        raise MachineError("mutkern cannot follow the extension's `__managed__` variables")
    on_device, words = device_variables(text), set(re.findall(r"\w+", text))
    variables, has_state = {}, False
    for symbol in symbols_of(path).variables:
        scope, _, name = (
            symbol.name.removeprefix("(anonymous namespace)::").partition("[abi")[0].rpartition("::")
        )
        if name in words and not re.search(
            r"\b(at|c10|torch|caffe2|std|pybind11\w*|mutkern)\b", scope.partition("(")[0]
        ):
            if name in on_device and "(" not in scope.replace("(anonymous namespace)", ""):
                variables[name] = symbol
            else:
                has_state = True
    # pybind11 refuses to register a class twice.
    return variables, has_state and not re.search(r"\b(class|enum)_\b|TORCH_LIBRARY", text)


def _kernel_expression(signature: str) -> str:
    """Turns `void (anonymous namespace)::scale<float>(float*, int)` into `scale<float>`."""
    name, depth = signature.replace("(anonymous namespace)::", "").removeprefix("void "), 0
    for position, character in enumerate(name):
        depth += (character == "<") - (character == ">")
        if character == "(" and depth == 0:
            return name[:position]
    return name
