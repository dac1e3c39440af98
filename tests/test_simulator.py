"""The simulator against results recorded on a GPU by record_on_gpu.py."""

import instruction_cases
import mma_cases
import numpy as np
import pytest
import small_kernels
import torch
from record_on_gpu import RECORDED, kda_outputs

from mutkern.device import choose, open_device
from mutkern.device.base import RunOptions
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


def test_both_kda_kernels_agree_with_the_gpu_within_rounding(opened):
    recorded, outputs = np.load(RECORDED / "kda.npz"), kda_outputs(opened)
    assert str(recorded["hardware"]).startswith("NVIDIA")
    assert set(outputs) == set(recorded) - {"hardware"}
    for name, ours in outputs.items():
        assert np.abs(ours - recorded[name]).max() <= 8 * 2**-23 * np.abs(ours).max(), name


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ('asm volatile("pmevent 1;");', "pmevent"),
        ("y[t] = __dadd_rd(x[t], 0.1);", "add.rm.f64"),
        ("y[t] = clock();", "%clock"),
        ("y[t] = sin(1e12 * x[t]);", "mad.lo.cc"),
        ("y[t] = (size_t)malloc(t);", "call"),
        ('asm volatile("bar.sync 1, 32;");', "bar.sync"),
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
