"""The leaderboard's mode of a GPU MODE `eval.py`, which draws new inputs for each run and checks it.

That file imports its problem and its submission as modules, so the probe is offered under their names.
"""

import importlib
import sys
from types import ModuleType

import torch

from mutkern.timing.gpu import Kernel, reference
from mutkern.timing.harness import importing


def generate_input(size: int, seed: int) -> torch.Tensor:
    return torch.randn(size, device="cuda", generator=torch.Generator("cuda").manual_seed(seed))


def check_implementation(x: torch.Tensor, y: torch.Tensor) -> tuple[bool, str]:
    return torch.allclose(y, reference(x)), "it gave a wrong answer"


problem = sys.modules["reference"] = sys.modules["submission"] = ModuleType("problem")
vars(problem).update(generate_input=generate_input, check_implementation=check_implementation)
with importing("GPU MODE's eval.py", "Put a folder such as reference-kernels/problems/pmpp_v2 on PYTHONPATH"):
    harness = importlib.import_module("eval")


def measure(kernel: Kernel, x: torch.Tensor) -> float:
    vars(problem)["custom_kernel"] = kernel
    test = harness.TestCase({"size": x.numel(), "seed": 1}, "")
    harness._run_single_benchmark(test, False, 100, 1e7)  # its warm-up, whose result it ignores
    if isinstance(result := harness._run_single_benchmark(test, True, 100, 30e9), str):
        raise AssertionError(result)
    return float(result.mean) / 1e9
