"""What mutkern assumes of torch, Triton, NumPy and CuPy beyond their documented interfaces.

When a new version of one of them breaks mutkern, the failure here says which assumption no longer holds.
"""

import ast
import importlib.util
import inspect
import re
import subprocess
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.overrides import TorchFunctionMode
from torch.utils import cpp_extension
from triton.runtime.autotuner import Autotuner

import mutkern
from mutkern import monkeypatches, private_api
from mutkern.compile import triton as triton_compiler
from mutkern.device.interop import fake_cuda
from mutkern.patching import patched

PACKAGE = Path(mutkern.__file__).parent


class Recorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_modes_can_be_listed_reordered_and_switched_off():
    with Recorder() as outer, Recorder() as inner:
        assert private_api.active_torch_modes() == [outer, inner]
        private_api.set_active_torch_modes([inner])
        torch.ones(1)
        private_api.set_active_torch_modes([outer, inner])
        with private_api.without_torch_modes():
            torch.zeros(1)
    assert (outer.seen, inner.seen) == ([], [torch.ones])
    assert private_api.active_torch_modes() == []


def test_a_dispatch_mode_sees_operators_without_importing_the_compiler():
    script = """
import sys, torch
from mutkern import private_api
class Recorder(private_api.DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        print(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))
with Recorder():
    torch.empty(1)
    with private_api.without_dispatch_modes():
        torch.ones(1)
private_api.set_deterministic_algorithms(True)
print(torch.are_deterministic_algorithms_enabled(), "torch._dynamo" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["empty", "True", "False"]


def test_deterministic_mode_says_whether_it_fills_memory(monkeypatch):
    assert private_api.deterministic_mode_fills_memory()
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    assert not private_api.deterministic_mode_fills_memory()


def test_a_backward_pass_is_recognised():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(private_api.is_in_backward_pass()))
    (2 * x).backward()
    assert seen == [True] and not private_api.is_in_backward_pass()


def test_the_default_device_applies_to_constructors_only():
    assert private_api.default_device_of(torch.zeros) is None
    torch.set_default_device("meta")
    try:
        assert private_api.default_device_of(torch.zeros) == torch.device("meta")
        assert private_api.default_device_of(torch.add) is None
    finally:
        torch.set_default_device(None)


def test_a_mode_sees_a_module_parse_its_destination():
    with Recorder() as recorder:
        torch.nn.Identity().to("cpu")
    assert private_api.parse_to_arguments in recorder.seen


def test_the_small_helpers_of_torch():
    x = torch.ones(1)
    address = x.data_ptr()
    with patched(torch.Tensor, data_ptr=lambda _: 0):
        assert (x.data_ptr(), private_api.unpatched_data_ptr(x)) == (0, address)
    assert private_api.tree_leaves({"a": (1, [2])}) == [1, 2]
    assert private_api.tree_map_only(int, str, [1, (2.0, 3)]) == ["1", (2.0, "3")]
    for module in (torch.nn.Conv1d, torch.nn.Conv3d, torch.nn.ConvTranspose2d):
        assert issubclass(module, private_api.ConvolutionModule)


def test_an_extension_is_imported_by_the_function_that_we_replace():
    assert "_import_module_from_library(" in inspect.getsource(cpp_extension._jit_compile)
    with monkeypatches.without_importing_extensions():
        assert cpp_extension._import_module_from_library("absent", "/absent", True) is None


def test_numpy_takes_its_entropy_from_the_function_that_we_replace():
    def sample(seed):
        private_api.seed_numpy_entropy(seed)
        return np.random.default_rng().random()

    with patched(np.random.bit_generator, randbits=np.random.bit_generator.randbits):
        assert sample(1) == sample(1) != sample(2)


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="CuPy is an optional dependency")
def test_cupy_has_its_generators_and_headers_where_we_look():
    import cupy

    generators = sys.modules["cupy.random._generator"]
    generators._random_states["stale"] = None
    private_api.reset_cupy_generators()
    assert not generators._random_states
    assert (private_api.cupy_include_folders()[0] / "cupy" / "complex.cuh").is_file()
    assert all(hasattr(cupy, name) for name in ("RawKernel", "RawModule", "empty", "empty_like"))


@triton.jit
def fill(x, value, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), value)


def test_triton_compiles_and_launches_through_our_driver():
    """This covers make_cubin, the cache manager, load_binary's result and the launcher's arguments."""
    before, launches, x = triton.runtime.driver._active, [], torch.zeros(32)
    with triton_compiler.routed(89, 2**16, lambda *launch: launches.append(launch)):
        fill[(3,)](x, 2.5, BLOCK=32, num_warps=2)
    ((kernel, grid, threads, _, arguments, _),) = launches
    assert (grid, threads, arguments[1:]) == ((3, 1, 1), 64, [2.5, None, None]) and arguments[0] is x
    # Triton adds two pointers to scratch memory after the kernel's parameters.
    assert len(re.findall(r"[(,]\s*\.param ", kernel.ptx)) == len(kernel.parameters) == 4
    assert triton.runtime.driver._active is before
    assert triton.__version__ in private_api.triton_key()


def test_tritons_cache_keys_start_with_a_hash_that_can_be_remembered():
    part = SimpleNamespace(hash=str)
    with monkeypatches.triton_installation_key(lambda: "remembered"):
        assert triton.runtime.cache.get_cache_key(part, part, part, {}).startswith("remembered")
    assert triton_compiler._remembered_key() == private_api.triton_key()


def test_an_autotuner_has_the_members_that_we_use():
    configs = [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})]
    tuner = triton.autotune(configs, key=["value"])(fill)
    assert (tuner.base_fn, tuner.keys, tuner.arg_names) == (fill.fn, ["value"], ["x", "value", "BLOCK"])
    assert tuner.prune_configs({}) == tuner.configs == configs
    assert {"nargs", "best_config"} <= set(Autotuner.run.__code__.co_names)


@pytest.mark.parametrize(
    ("owner", "name", "parameters"),
    [
        (private_api.CUDABackend, "make_cubin", ["self", "src", "metadata"]),
        (private_api.FileCacheManager, "put_group", ["self", "filename", "group"]),
        (private_api.FileCacheManager, "get_group", ["self", "filename"]),
        (Autotuner, "run", ["self", "args", "kwargs"]),
        (triton.JITFunction, "run", ["self", "args", "grid"]),
        (cpp_extension, "load", ["name", "sources"]),
        (cpp_extension, "load_inline", ["name", "cpp_sources", "cuda_sources"]),
        (SourceFileLoader, "get_code", ["self", "fullname"]),
        (inspect, "getblock", ["lines"]),
    ],
)
def test_a_function_that_we_replace_starts_with_these_parameters(owner, name, parameters):
    assert list(inspect.signature(getattr(owner, name)).parameters)[: len(parameters)] == parameters


def test_the_fake_cuda_replaces_only_what_torch_has():
    before = [dict(vars(module)) for module in (torch, torch.cuda)]
    with fake_cuda.fake_cuda():
        assert [vars(module).keys() for module in (torch, torch.cuda)] == [names.keys() for names in before]
        assert torch.cuda.Stream is not before[1]["Stream"]


PRIVATE_NAME = re.compile(r"\b(torch|triton|driver|np|numpy|cupy|cpp_extension)(\.\w+)*\._[A-Za-z]")
UNDOCUMENTED_MODULE = re.compile(r"triton\.(backends\.nvidia|runtime\.cache)")


def private_names(text):
    """The private names of the four packages in a file's attribute accesses, imports and one-word strings."""
    names = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            names.append(node.value)
    return [name for name in names if PRIVATE_NAME.match(name) or UNDOCUMENTED_MODULE.match(name)]


def test_no_other_module_names_a_private_interface():
    found = {
        path.relative_to(PACKAGE).as_posix(): names
        for path in PACKAGE.rglob("*.py")
        if (names := private_names(path.read_text()))
    }
    assert {"torch._C", "torch.utils._pytree", "cupy.random._generator"} <= set(found.pop("private_api.py"))
    assert found == {"monkeypatches.py": ["driver._active"]}


def test_no_other_module_patches_torch_triton_or_cupy():
    patch = re.compile(r"\bpatched\(\s*(torch|triton|cupy|cpp_extension|[A-Z]\w+(?<!FileLoader))\b")
    found = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if patch.search(path.read_text())
    }
    assert found == {"monkeypatches.py"}


def test_the_launch_of_a_triton_kernel_can_be_replaced():
    with monkeypatches.triton_launch(lambda kernel, *args, grid, warmup: (kernel, args, grid)):
        assert fill[(3,)](1, 2) == (fill, (1, 2), (3,))
