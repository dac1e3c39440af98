"""The simulator against the GPU's results for the functions of Triton and CUDA. See tests/sweep."""

import functools
import random
import re

import pytest
from sweep import results, running
from sweep.__main__ import RECORDING

from mutkern.device import choose, open_device

# How many forms of each family the short test draws. The headers of the missing ones take seconds to compile.
SAMPLE = {"triton.language": 12, "libdevice": 6, "wmma": 2}
SAMPLE |= dict.fromkeys(("CUDA math", "CUDA half", "CUDA bf16", "CUDA warp, atomic and other"), 8)
FAMILIES = (*SAMPLE, "cooperative groups", "CUB, libcu++ and the language")

# These must run, but do not give the recorded result. docs/results.md has the reasons.
DIFFERENT = (
    r"__powf|__tanf|fast_powf|fast_tanf|rcp64h|jn\(int, double|jn\(a, b\) \[int32 float64",
    r"div_ru\(a, b\) \[float32",
)
# For these, NVRTC 13.5 and Triton 3.9 emit other code than the compilers that made the recording.
CHANGED_IN_LATER_COMPILERS = (
    r"CUDA math: (expm1f?\(float|jnf?\(|yn\(int, double)",
    r"libdevice\.(cospi|sinpi|pow|tgamma)\(.*float32\]",
    r": -a \[b?float(16|32|64)|(float8e5\)|fdiv\(a, b, True\)) \[float32",
    r"tl\.(clamp|cumsum|cumprod|maximum|minimum)\(.*\[bfloat16|tl\.cumprod.*int(1|8|16)\]",
)
ONLY_RUN = re.compile("|".join((*DIFFERENT, *CHANGED_IN_LATER_COMPILERS)))


@functools.cache
def forms():
    return running.all_forms()


def problems(chosen):
    """The forms that compile here, each with what is wrong with it or None."""
    recorded, found = results.load(RECORDING), {}
    for form, outcome in zip(chosen, running.run(chosen, open_device(choose("cpu"))), strict=True):
        if outcome.error and outcome.ptx:
            found[form.name] = outcome.error
        elif outcome.ptx and form.name in recorded and not ONLY_RUN.search(form.name):
            found[form.name] = results.difference(outcome.result, recorded[form.name], outcome.ptx)
        elif outcome.ptx:
            found[form.name] = None
    return found


def test_a_sample_of_the_forms_agrees_with_the_gpu():
    recorded, generator = results.load(RECORDING), random.Random(0)
    members = {f: [form for form in forms() if form.family == f and form.name in recorded] for f in SAMPLE}
    found = problems([form for f, count in SAMPLE.items() for form in generator.sample(members[f], count)])
    assert len(found) >= 0.9 * sum(SAMPLE.values())
    assert {name: problem for name, problem in found.items() if problem} == {}


def test_the_comparison_notices_one_wrong_bit():
    name = "CUDA math: __fadd_rd(float, float)"
    recorded = results.load(RECORDING)[name]
    wrong = recorded.copy()
    wrong[0, results.HEADER_BYTES] ^= 1
    assert "element 0" in results.difference(wrong, recorded, "add.rm.f32")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_that_compiles_runs_and_agrees_with_the_gpu(family):
    assert {form.family for form in forms()} == set(FAMILIES)
    found = problems([form for form in forms() if form.family == family])
    assert len(found) >= 0.95 * sum(name.startswith(f"{family}:") for name in results.load(RECORDING))
    assert {name: problem for name, problem in found.items() if problem} == {}
