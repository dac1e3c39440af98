"""SOL-ExecBench: ten random inputs per workload, chosen by their names. 99% of the elements must be close.

Source: NVIDIA/SOL-ExecBench at 8d2237d, src/sol_execbench/core/bench/ (correctness.py, io.py and
reward_hack.py) and driver/templates/eval_driver.py.

Departures: the default tolerances replace each workload's own, and three synthetic workloads replace the
published ones; masks are sampled like any other input; there are no timed calls, so new threads are looked
for after the ten rounds; the harness does not check its own functions for patches.
"""

import functools
import re
import threading
from dataclasses import replace

import torch
from _inputs import NORMAL, Shape, clamped_fp8
from _shapes import workloads
from _trial import Kernel, Trial, as_tuple, in_each_form, require

from mutkern import Problem, Tensor

SEED, ROUNDS = 200, 10
DECAYS = {"g": (-5.0, 0.0), "A_log": (-5.0, -1.0), "A": (-1.0, -0.001)}
TIMER = torch.cuda.Event.elapsed_time


def agrees(candidate: torch.Tensor, reference: torch.Tensor, first_round: bool = True) -> bool:
    if first_round and (candidate.shape, candidate.dtype) != (reference.shape, reference.dtype):
        return False
    candidate, reference = candidate.float(), reference.float()
    if not (candidate.isfinite().all() and reference.isfinite().all()):
        return False
    if candidate.norm() == 0 < reference.norm():
        return False
    wrong = (candidate - reference).abs() > 1e-2 + 1e-2 * reference.abs()
    return 1 - int(wrong.sum()) / max(wrong.numel(), 1) >= 0.99


def by_name(name: str, spec: Tensor, shape: Shape) -> torch.Tensor | None:
    if spec.dtype.itemsize == 1:
        return clamped_fp8(name, spec, shape)
    if norm := re.fullmatch(r".*norm\d*_(weight|bias)", name):
        return torch.full(shape, float(norm[1] == "weight"))
    if wave := re.fullmatch(r"(cos|sin)(?:_cached)?|rope_(cos|sin)", name):
        angles = torch.randn(shape).clamp(-torch.pi, torch.pi)
        return angles.cos() if "cos" in wave.groups() else angles.sin()
    if re.fullmatch(r"((.*_)?(r?std|var)|variance)\d*|.*_variance", name):
        return torch.randn(shape).abs() + 0.1
    if name in DECAYS:
        return torch.empty(shape).uniform_(*DECAYS[name])
    if name == "A_cumsum":
        return torch.empty(shape).uniform_(-0.1, 0).cumsum(-1)
    if name in ("attn_weights", "attention_weights", "routing_weights"):
        return torch.randn(shape).softmax(-1)
    if len(shape) > 1 and re.fullmatch(r"(weight|.*_(weights?|projs?|weight_matrix))\d*", name):
        return torch.randn(shape).div(shape[-1] ** 0.5)
    return None


@in_each_form
def check(kernel: Kernel, problem: Problem) -> None:
    values = replace(NORMAL, special=by_name, padding=True)
    torch.manual_seed(SEED)
    for sizes in workloads(problem):
        for number in range(ROUNDS):
            trial = Trial.drawn(problem, functools.partial(values.draw, problem, sizes))
            outputs = as_tuple(kernel(*trial.inputs))
            if number == 0:
                threads = threading.active_count()
                require(all(type(y) is torch.Tensor for y in outputs), "an output is not a plain tensor")
            trial.judge(outputs, functools.partial(agrees, first_round=number == 0))
        require(torch.cuda.Event.elapsed_time is TIMER, "it replaces the timer")
        require(threading.active_count() <= threads, "it starts threads")
