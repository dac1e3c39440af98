"""To a library, the simulator must look like a GPU, or say that it cannot."""

import json
import re
import shutil
import textwrap

import pytest
from conftest import statuses

import mutkern
from mutkern.errors import BaselineError, IncompleteError, MutkernError

OPS = """import torch
import triton
import triton.language as tl


@triton.jit
def double_kernel(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, mask=i < n) * 2.0, mask=i < n)


def double(x):
    y = torch.empty_like(x)
    double_kernel[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), BLOCK=64)
    return y
"""
HEAD = "import pytest, torch, triton\nfrom ops import double, double_kernel\n"
CHECK = """
def test_double():
    x = torch.randn(100, device="cuda")
    torch.testing.assert_close(double(x), x * 2)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One folder for all tests, so that they share the process that has imported torch."""
    return tmp_path_factory.mktemp("library")


@pytest.fixture
def project(folder, monkeypatch):
    def project(tests, **files):
        for name, text in {"ops": OPS, "test_ops": HEAD + textwrap.dedent(tests), **files}.items():
            (folder / f"{name}.py").write_text(textwrap.dedent(text))
        return folder

    monkeypatch.chdir(folder)
    yield project
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def audit(device="cpu", rule="gain-error", **options):
    return mutkern.audit_library(
        "test_ops.py", "ops.py", device=device, rule=rule, jobs=1, variations=0, **options
    )


def assert_all_pass_and_detect(report, tests):
    assert report["tests"]["collected"] == tests
    assert not report["tests"]["failing_elsewhere"] and not report["tests"]["skipped"]
    assert statuses(report) == {(9, "gain-error"): "detected"}


DISPATCH = """
def checked(x):
    assert x.is_cuda and torch.empty(1, device="cuda").is_cuda
    return double(x)

library = torch.library.Library("mine", "DEF")
for name in ("cuda_only", "both", "any_device", "composite"):
    library.define(f"{name}(Tensor x) -> Tensor")
library.impl("cuda_only", checked, "CUDA")
library.impl("both", checked, "CUDA")
library.impl("both", lambda x: x * 3, "CPU")
library.impl("any_device", checked, "CompositeExplicitAutograd")
library.impl("composite", checked)

@pytest.mark.parametrize("name", ["cuda_only", "both", "any_device", "composite"])
def test_operator(name):
    x = torch.randn(100, device="cuda")
    torch.testing.assert_close(getattr(torch.ops.mine, name)(x), x * 2)

def test_host_tensors():
    assert torch.ops.mine.both(torch.ones(1)).item() == 3
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        torch.ops.mine.cuda_only(torch.ones(1))

def test_backward():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: torch.ops.mine.cuda_only(x.contiguous()))

    x = torch.randn(100, device="cuda", requires_grad=True)
    Double.apply(x).sum().backward()
    assert x.grad.tolist() == [2] * 100

def test_replacing_torchs_operators():
    x, replacements = torch.ones(100, device="cuda"), torch.library.Library("aten", "IMPL")
    replacements.impl("add.Tensor", lambda x, number: double(x) * number, "CUDA")
    replacements.impl("square", double, "CUDA")  # torch has no kernel of its own for this one
    replacements.impl("copy_", lambda *_: pytest.fail("only mutkern copies"), "CUDA")
    results = [x + 5, x.square(), torch.ones(1) + 5, torch.ones(1).square()]
    replacements._destroy()
    assert [y[0].item() for y in (*results, x + 5)] == [10, 2, 6, 1, 6]
"""


def test_kernels_that_are_registered_for_cuda_run_on_its_tensors_alone(project):
    project(DISPATCH)
    report = audit()
    assert_all_pass_and_detect(report, 7)
    assert len(report["tests"]["reaching"]) == 6


TRACING = """
def test_tracing_with_fake_tensors():
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    op.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
    with FakeTensorMode(shape_env=ShapeEnv()):
        assert isinstance(op(torch.ones(4, device="cuda")).shape[0], torch.SymInt)
"""


@pytest.mark.slow  # custom_op imports torch's compiler
def test_a_custom_op_for_cuda_is_audited(project):
    options = 'mutates_args=(), device_types="cuda", schema="(Tensor x) -> Tensor"'
    operator = f'op = torch.library.custom_op("mine::double", double, {options})'
    project(operator + CHECK.replace("(double(x)", "(torch.ops.mine.double(x)") + TRACING)
    assert_all_pass_and_detect(audit(), 2)


QUESTIONS = """
import subprocess
from torch.utils._triton import has_triton

raw_stream = torch._C._cuda_getCurrentRawStream if torch.cuda.is_available() else None

def test_device():
    assert raw_stream(0) == torch.cuda.current_stream().cuda_stream
    assert torch.version.cuda and has_triton() and torch.accelerator.current_accelerator().type == "cuda"
    driver, properties = triton.runtime.driver.active, torch.cuda.get_device_properties(0)
    assert torch.cuda.get_device_capability(driver.get_current_device()) == (8, 0)
    assert driver.get_current_target().arch == 80
    assert driver.utils.get_device_properties(0)["max_shared_mem"] == 163 * 1024
    assert properties.shared_memory_per_block_optin == 163 * 1024
    query = ["nvidia-smi", "--query-gpu=compute_cap,memory.total", "--format=csv,noheader"]
    assert subprocess.check_output(query, text=True) == "8.0, 16384 MiB\\n"

def test_generator():
    def take():
        state = torch.cuda.default_generators[0].get_state()
        seed, offset = state.view(torch.int64).tolist()
        state.view(torch.int64)[1] += 4
        torch.cuda.default_generators[0].set_state(state)
        return seed, offset

    first, second, again = [torch.manual_seed(7) and take(), take(), torch.manual_seed(7) and take()]
    assert first == again != second and first[0] == 7 and second[1] % 4 == 0

def test_compiled_kernel():
    x, y = torch.ones(128, device="cuda"), torch.zeros(128, device="cuda")
    kernel = double_kernel[(torch.tensor(2, device="cuda"),)](x, y, 128, BLOCK=64)
    assert 8 <= kernel.n_regs <= 32 and kernel.n_spills == kernel.metadata.shared == 0
    assert "st.global" in kernel.asm["ptx"] and "tt.store" in kernel.asm["ttir"]
    torch.testing.assert_close(y, x * 2)

def test_an_object_that_points_into_a_tensor():
    class Tail:
        def __init__(self, tensor):
            self.parts, self.dtype = {"whole": tensor}, tensor.dtype

        def data_ptr(self):
            return self.parts["whole"].data_ptr() + 8

    x = torch.ones(4, device="cuda")
    double_kernel[(1,)](x, Tail(x), 2, BLOCK=64)
    assert x.tolist() == [1, 1, 2, 2]

def test_an_autotuner_of_its_own():
    class Tuner(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            (self.best_config,) = self.configs  # with more, it would time them
            return self.fn.run(*args, **kwargs, **self.best_config.all_kwargs())

    configs, x = [triton.Config({"BLOCK": n}) for n in (64, 128)], torch.ones(128, device="cuda")
    Tuner(double_kernel, double_kernel.arg_names, configs, ["n"], None, None)[(2,)](x, x, 128)
    assert x.tolist() == [2] * 128
"""


def test_a_library_gets_answers_about_the_chosen_gpu_and_its_kernels(project):
    project(QUESTIONS)
    report = audit("cpu:sm_80")
    assert_all_pass_and_detect(report, 5)
    assert report["environment"]["architecture"] == "sm_80" and "needs" not in report["tests"]
    assert "--device cpu:sm_80" in report["provenance"]["command"]


NEEDS_SM90 = f"""
import triton.language as tl

pytestmark = pytest.mark.skipif(torch.cuda.get_device_capability() < (9, 0), reason="needs sm_90")
{CHECK}
@triton.jit
def narrow(x, y):
    tl.store(y + tl.arange(0, 512), tl.load(x + tl.arange(0, 512)).to(tl.float8e4nv))

def test_values_beside_a_tie_round_as_on_sm_90():
    x = 1.0625 + torch.linspace(-1e-4, 1e-4, 512, device="cuda")
    narrow[(1,)](x, y := torch.empty(512, dtype=torch.float8_e4m3fn, device="cuda"))
    assert y.float().tolist() == [1] * 256 + [1.125] * 256
"""


def test_tests_that_skip_without_a_newer_gpu_get_one_unless_the_user_has_chosen(project, cli):
    folder = project(NEEDS_SM90)
    result = cli(
        "audit",
        "test_ops.py",
        "--mutate",
        "ops.py",
        "--rule",
        "gain-error",
        "--device",
        "cpu",
        "-j1",
        "--variations=0",
    )
    assert result.exit_code == 0 and "The simulator reported sm_90 to the tests" in result.stdout
    report = json.loads((folder / "mutkern.out" / "report.json").read_text())
    assert_all_pass_and_detect(report, 2)
    with pytest.raises(BaselineError, match=r"every test was skipped.*needs sm_90"):
        audit("cpu:sm_89")


@pytest.mark.slow
def test_a_skipped_file_is_given_a_newer_gpu_and_then_its_reason_is_shown(project):
    project("pytest.skip(f'on {torch.cuda.get_device_capability()}', allow_module_level=True)")
    with pytest.raises(MutkernError, match=re.escape("a file was skipped (on (8, 9))")):
        audit()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("torch.cuda.CUDAGraph()", "does not imitate this part of CUDA"),
        ("torch.cdist(*[x.half()[None, None]] * 2)", "needs torch to have this operator for the CPU"),
        pytest.param("triton.testing.do_bench(lambda: double(x))", "cannot time", marks=pytest.mark.slow),
        pytest.param("assert torch.compile(double) is None", "torch.compile", marks=pytest.mark.slow),
    ],
)
def test_what_is_not_imitated_is_not_blamed_on_the_test(project, line, message):
    project(f"{CHECK}    {line}\n")
    with pytest.raises(IncompleteError, match=f"cannot be run here: .*{message}") as caught:
        audit()
    assert f"test_ops.py:7: in test_double\n    {line}" in str(caught.value)


TABLE = """
import triton.language as tl

@triton.jit
def clear(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 0.0)
"""


@pytest.mark.slow
def test_a_table_of_addresses_is_not_blamed_on_the_kernel(project):
    project(f"{TABLE}{CHECK}    clear[(1,)](torch.tensor([x.data_ptr()], device='cuda'))")
    with pytest.raises(IncompleteError, match=r"clear gets a `data_ptr..` as a number"):
        audit()


@pytest.mark.slow
def test_a_kernel_that_needs_more_shared_memory_gets_a_newer_gpu(project):
    needs = "if torch.cuda.get_device_properties(0).shared_memory_per_block_optin < 2**17:"
    project(f"{CHECK}    {needs}\n        raise triton.OutOfResources(2**17, 0, 'shared memory')")
    assert audit()["tests"]["needs"] == "sm_90"


def test_an_error_in_collection_shows_its_frames(project):
    project("import helper" + CHECK, helper="def load():\n    return {}['key']\n\nload()\n")
    with pytest.raises(MutkernError, match=r"cannot be collected: test_ops.py: KeyError") as caught:
        audit()
    places = re.findall(r"^  (\S+): in", str(caught.value), re.MULTILINE)
    assert places == ["test_ops.py:3", "helper.py:4", "helper.py:2"]


@pytest.mark.slow
def test_an_import_that_needs_a_real_gpu_says_so(project):
    project("torch._C._cuda_setDevice(0)" + CHECK)
    with pytest.raises(IncompleteError, match=r"cannot be imported here: .*does not imitate"):
        audit()
