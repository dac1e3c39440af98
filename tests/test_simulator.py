"""The simulator against results recorded on a GPU by record_on_gpu.py."""

from pathlib import Path

import instruction_cases
import mma_cases
import numpy as np
import pytest
import small_kernels
import torch
from record_on_gpu import RECORDED, kda_outputs

from mutkern.compile import nvrtc
from mutkern.corpus.program import Program
from mutkern.device import choose, open_device
from mutkern.device.arguments import bind
from mutkern.device.base import KernelCrash, KernelHang, RunOptions, Trace
from mutkern.device.runner import Runner
from mutkern.ptx.syntax import PtxError

INSTRUCTIONS = np.load(RECORDED / "instructions.npz")
# Relative and absolute. The looser ones are the error that the PTX specification allows the GPU.
TOLERANCES = {"lg2": (2**-22, 2**-22), "sin": (0, 2**-20), "cos": (0, 2**-20), "tanh": (2**-11, 0)}


@pytest.fixture(scope="module")
def opened(device):
    """The GPU runs these too, which shows that the recordings still hold."""
    return open_device(choose(device))


def is_nan(bits, type):
    infinity = {"f16": 0x7C00, "f32": 0x7F800000, "f64": 0x7FF << 52}[type]
    return bits & np.uint64(2 ** (int(type[1:]) - 1) - 1) > infinity


@pytest.mark.parametrize("case", instruction_cases.EXACT)
def test_an_exact_instruction_gives_the_gpus_bits(opened, case):
    ours, recorded = instruction_cases.run(case, opened), INSTRUCTIONS[case]
    agree = ours == recorded
    # Which NaN a conversion gives is the one thing that is not modelled.
    if case.startswith("cvt") and (type := instruction_cases.operand_types(case)["d"]) in (
        "f16",
        "f32",
        "f64",
    ):
        agree |= is_nan(ours, type) & is_nan(recorded, type)
    assert agree.all(), f"operands {[hex(value) for value in instruction_cases.inputs(case)[agree.argmin()]]}"


@pytest.mark.parametrize("case", instruction_cases.APPROXIMATE)
def test_an_approximate_instruction_is_close_and_flushes_alike(opened, case):
    results = (instruction_cases.run(case, opened), INSTRUCTIONS[case])
    ours, recorded = (bits.astype(np.uint32).view(np.float32) for bits in results)
    relative, absolute = TOLERANCES.get(case.partition(".")[0], (2**-22, 0 if ".ftz" in case else 2**-148))
    np.testing.assert_allclose(ours, recorded, rtol=relative, atol=absolute)


@pytest.mark.parametrize("case", mma_cases.CASES)
def test_a_tensor_core_product_gives_the_gpus_bits(opened, case):
    ours, recorded = mma_cases.run(case, opened), np.load(RECORDED / "mma.npz")[case]
    assert ours.tobytes() == recorded.tobytes()


def test_a_large_tensor_has_fresh_guard_bands_where_an_earlier_one_lay():
    """The simulator keeps the memory of large launches without cleaning it."""
    source = "__global__ void k(float* x, float* y, int n) {"
    source += "y[0] = x[-1]; y[1] = x[n - 1]; y[2] = x[n]; x[-1] = 7; }"
    launch = "import mutkern\ndef kernel(x, y): mutkern.launch('k.cu', 'k', 1, 1, x, y, len(x)); return y"
    runner = Runner(Program(Path(), (("k.py", launch), ("k.cu", source))), open_device(choose("cpu")))
    for extra, sanitize, band in ((2000, False, 0.0), (1000, True, np.nan), (0, False, 0.0)):
        y, _ = runner([torch.full((2**24 + extra,), 5.0), torch.ones(3)], RunOptions(sanitize))
        np.testing.assert_array_equal(y, [band, 5.0, band])


def test_both_kda_kernels_agree_with_the_gpu_within_rounding(opened):
    recorded, outputs = np.load(RECORDED / "kda.npz"), kda_outputs(opened)
    assert str(recorded["hardware"]).startswith("NVIDIA")
    assert set(outputs) == set(recorded) - {"hardware"}
    for name, ours in outputs.items():
        assert np.abs(ours - recorded[name]).max() <= 8 * 2**-23 * np.abs(ours).max(), name


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ('asm volatile("brkpt;");', "brkpt"),
        ("y[t] = tex1Dfetch<float>(t, t);", "tex"),
        ('int n; asm volatile("mov.u32 %0, %%pm0;" : "=r"(n)); y[t] = n;', "%pm0"),
        ("y[t] = (size_t)malloc(t);", "call"),
    ],
)
def test_what_it_does_not_know_is_a_named_error(body, named):
    program = small_kernels.cuda(body)
    error = small_kernels.run(choose("cpu"), program, RunOptions(), program)
    assert isinstance(error, PtxError)
    assert named in str(error)


def test_a_host_that_flushes_subnormals_does_not_change_a_kernel():
    program = small_kernels.cuda("y[t] = __float_as_int(x[t] * 1e-42f);")
    expected = small_kernels.run(choose("cpu"), program, RunOptions(), program)[0]
    torch.set_flush_denormal(True)
    try:
        assert small_kernels.run(choose("cpu"), program, RunOptions(), program)[0] == expected
    finally:
        torch.set_flush_denormal(False)
    assert expected[0] == 714


def outputs(program, target=None, **options):
    return small_kernels.run(target or choose("cpu"), program, RunOptions(**options), program)


def test_tritons_sine_reduces_a_huge_argument():
    values, _ = outputs(small_kernels.triton("tl.store(y + t, tl.sin(tl.load(x + t) * 2.0**40))"))
    np.testing.assert_allclose(values, np.sin(np.arange(1, 65) * 2.0**40), atol=2e-7)


BARRIERS = {
    "y[t] = __syncthreads_count(t % 3 == 0);": [22] * 64,
    "y[t] = __syncthreads_or(t == 40) + 2 * __syncthreads_and(t < 63) + 4 * __syncthreads_and(1);": [5] * 64,
    """if (t < 32) { s[t] = x[t]; asm volatile("bar.arrive 3, 64;"); y[t] = 0; }
       else { asm volatile("bar.sync 3, 64;"); y[t] = s[t - 32]; }""": [0] * 32 + [*range(1, 33)],
    """s[t] = x[t]; asm volatile("bar.sync %0, 32;" :: "r"(1 + t / 32));
       float v = s[t ^ 1]; __syncthreads(); y[t] = v + s[63];""": [65 + (t ^ 1) for t in range(64)],
}


@pytest.mark.parametrize("schedule", ["ordinary", "forward", "reverse", "shuffled"])
@pytest.mark.parametrize("body", BARRIERS, ids=range(len(BARRIERS)))
def test_named_and_counting_barriers_hold_in_every_schedule(body, schedule):
    assert outputs(small_kernels.cuda(body), schedule=schedule)[0] == BARRIERS[body]


def test_warps_at_different_named_barriers_deadlock():
    error = outputs(small_kernels.cuda('asm volatile("bar.sync %0, 64;" :: "r"(1 + t / 32));'))
    assert isinstance(error, KernelHang) and "bar.sync" in str(error)


def test_a_kernel_can_wait_for_the_clock():
    body = "long long start = clock64(); while (clock64() - start < 1000); y[t] = x[t];"
    values, trace = outputs(small_kernels.cuda(body))
    assert values[63] == 64 and 900 < trace.steps < 1100


def launch(source, grid, block, **options):
    kernel, y = nvrtc.compile_unit(nvrtc.Unit("k.cu", source, "k", 89)), torch.zeros(64, dtype=torch.int32)
    bound = bind(kernel, (grid, 1, 1), block, 0, [y])
    open_device(choose("cpu")).load(kernel)(bound, RunOptions(step_limit=2**22, **options), Trace())
    return y.tolist()


GRID_BARRIER = """
__device__ int arrived;
__global__ void k(int* y) {
  if (threadIdx.x == 0) {
    y[blockIdx.x] += 1 + blockIdx.x;
    __threadfence();
    atomicAdd(&arrived, 1);
    while (atomicAdd(&arrived, 0) != gridDim.x);
  }
  __syncthreads();
  y[32 + blockIdx.x] = y[gridDim.x - 1 - blockIdx.x];
}"""


@pytest.mark.parametrize("schedule", ["ordinary", "reverse", "shuffled"])
def test_blocks_can_wait_for_each_other_if_the_multiprocessors_hold_them_all(schedule):
    assert launch(GRID_BARRIER, 16, (1024, 1, 1), schedule=schedule)[32:48] == [*range(16, 0, -1)]
    assert launch(GRID_BARRIER, 32, (64, 1, 1), schedule=schedule)[32:] == [*range(32, 0, -1)]


def test_blocks_that_do_not_all_fit_wait_for_ever():
    with pytest.raises(KernelHang):
        launch(GRID_BARRIER, 17, (1024, 1, 1), schedule="forward")


@pytest.mark.parametrize(
    ("source", "fits", "exceeds", "message"),
    [
        ("void __launch_bounds__(N) k(int* y) { *y = 1; }", 128, 127, "launch bound of 127"),
        ("void k(int* y) { __shared__ volatile char s[N]; *y = s[*y] + 1; }", 49152, 49153, "static shared"),
        ("void k(int* y) { static __constant__ char s[N] = {1}; *y = s[*y]; }", 65536, 65537, "constant"),
    ],
)
def test_it_refuses_what_a_gpu_refuses(source, fits, exceeds, message):
    assert launch(f"#define N {fits}\n__global__ {source}", 1, (16, 8, 1))[0] > 0
    with pytest.raises(KernelCrash, match=message):
        launch(f"#define N {exceeds}\n__global__ {source}", 1, (16, 8, 1))


WAITING = {
    "a lock within a warp": """__shared__ int lock; lock = s[0] = 0; __syncthreads();
        while (atomicCAS(&lock, 0, 1)); s[0] += 1; __threadfence_block(); atomicExch(&lock, 0);
        __syncthreads(); y[t] = s[0];""",
    "warps in turn": """s[0] = 0; __syncthreads();
        for (int i = t / 32; i < 64; i += 2) { while (s[0] != i); __syncwarp(); s[0] = i + 1; }
        __syncthreads(); y[t] = s[0];""",
}


@pytest.mark.parametrize("schedule", ["ordinary", "forward", "reverse", "shuffled"])
@pytest.mark.parametrize("case", WAITING)
def test_a_thread_that_polls_lets_the_others_run(case, schedule):
    assert outputs(small_kernels.cuda(WAITING[case]), schedule=schedule)[0] == [64] * 64
