"""Runs KernelBench's own `eval_kernel_against_ref`, with the five trials that its scripts use.

The evaluator gets a `ModelNew` that calls the variant, so it does not have to build each mutant.
"""

from collections.abc import Callable
from typing import Any

import torch

from mutkern import MutkernError, Problem, monkeypatches
from mutkern.device.interop.fake_cuda import real_or_fake_cuda
from mutkern.imported.kernelbench_runtime import SEED, Reference

try:
    with real_or_fake_cuda():
        from kernelbench.eval import eval_kernel_against_ref
except ImportError as error:
    raise MutkernError(
        f"this checker needs KernelBench installed, with what it imports: {error}. "
        "Run `pip install litellm openai pydantic python-dotenv requests tqdm`, and then "
        "`pip install --no-deps --ignore-requires-python FOLDER` with the folder of its clone"
    ) from None

TRIALS = 5
SOLUTION = """
import torch

class ModelNew(torch.nn.Module):
    def __init__(self, *settings):
        super().__init__()

    def forward(self, *arguments):
        return torch.mutkern_variant(*(x for x in arguments if isinstance(x, torch.Tensor)))
"""


def check(kernel: Callable[..., Any], problem: Problem) -> tuple[bool, str]:
    if not isinstance(problem.reference, Reference):
        raise MutkernError("this checker takes only KernelBench problems; for others, use `kernelbench`")
    with monkeypatches.torch_mutkern_variant(kernel), real_or_fake_cuda():
        options = {"num_correct_trials": TRIALS, "device": torch.device("cuda", 0)}
        result = eval_kernel_against_ref(problem.reference.source, SOLUTION, SEED, **options)
    notes = ("correctness_issue", "max_difference", "runtime_error", "compilation_error")
    message = "; ".join(f"{key}: {result.metadata[key]}" for key in notes if key in result.metadata)
    return result.correctness, message
