"""Finds how `get_inputs` makes each input from its random draws, so that other values keep that structure.

An input that is just a draw may hold any values in a range. Any other is made by `get_inputs` itself, from a
draw that has been replaced. So a triangular matrix stays triangular, and probabilities still add up to one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mutkern.imported import kernelbench_problem as kb
from mutkern.imported.declaration import TensorSpec

# KernelBench-Verified treats inputs as legal if they are up to three times as large, or negated.
RANGE_FACTOR = 3
_UNIFORM, _NORMAL = ("rand", "rand_like"), ("randn", "randn_like")
_INTEGERS, _IN_A_RANGE = ("randint", "randint_like"), ("uniform_", "normal_", "normal")
_NORMAL_REACH = 4.0


@dataclass(frozen=True)
class _Draw:
    values: torch.Tensor
    low: float
    high: float


class _Draws(TorchFunctionMode):
    """Records the random tensors that some code draws, and replaces some of them."""

    def __init__(self, replaced: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.replaced, self.seen = replaced, list[_Draw]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in (*_UNIFORM, *_NORMAL, *_INTEGERS, *_IN_A_RANGE) and result.ndim and result.numel():
            ends = (0.0, 1 - 2**-24) if name in _UNIFORM else (-_NORMAL_REACH, _NORMAL_REACH)
            low, high = ends if name in _UNIFORM + _NORMAL else map(float, result.aminmax())
            if len(self.seen) in self.replaced:
                result.detach().copy_(self.replaced[len(self.seen)])
            self.seen.append(_Draw(result.detach().clone(), low, high))
        return result


@functools.lru_cache(maxsize=4)
def _problem(source: str) -> dict[str, Any]:
    with kb.on_device("cpu"):
        return kb.execute_problem(source)


def _run(source: str, replaced: Mapping[int, torch.Tensor]) -> tuple[list[torch.Tensor], list[_Draw]]:
    problem = _problem(source)
    with _Draws(replaced) as draws:
        return kb.tensors_in(kb.draw_inputs(problem)), draws.seen


def legal_values(source: str, takes_both_signs: bool) -> list[TensorSpec]:
    """Declares the values of each input tensor. The shapes are left empty."""
    inputs, draws = _run(source, {})
    sources: list[list[int]] = [[] for _ in inputs]
    for number, draw in enumerate(draws):
        other = draw.values.flatten().roll(1).view_as(draw.values)
        for own, x, y in zip(sources, inputs, _run(source, {number: other})[0], strict=True):
            own += [] if x.shape == y.shape and torch.equal(x, y) else [number]
    specs = []
    for index, (x, own) in enumerate(zip(inputs, sources, strict=True)):
        spec = TensorSpec("", str(x.dtype).removeprefix("torch."), "made", [index, None, 0, 0])
        # Inputs that share a draw must agree with each other, so they stay as they were drawn.
        if own and sum(bool(set(own) & set(others)) for others in sources) == 1:
            number = max(own, key=lambda n: draws[n].values.numel())
            spec = _from_draw(source, spec, x, number, draws[number], takes_both_signs)
        elif not own and x.numel() and bool((x == x.flatten()[0]).all()):
            value = float(x.flatten()[0])
            spec = spec._replace(kind="range" if x.is_floating_point() else "integers", values=(value, value))
        specs.append(spec)
    return specs


def _from_draw(
    source: str, spec: TensorSpec, x: torch.Tensor, number: int, draw: _Draw, takes_both_signs: bool
) -> TensorSpec:
    def made_from(values: torch.Tensor) -> torch.Tensor:
        return _run(source, {number: values})[0][index].double()

    def is_made_from(values: torch.Tensor, wanted: torch.Tensor) -> bool:
        return torch.allclose(made_from(values), wanted, rtol=1e-3, atol=1e-3 * float(wanted.abs().max()))

    index, drawn, ends = int(spec.values[0]), draw.values, (draw.low, draw.high)
    if not drawn.is_floating_point():
        if not x.is_floating_point() and x.shape == drawn.shape and torch.equal(x.long(), drawn.long()):
            return spec._replace(kind="integers", values=tuple(map(int, ends)))
        return spec._replace(values=[index, number, *ends])
    # A function that is not linear may rely on the sign of its draw, as x / x.sum() does.
    is_linear = is_made_from(-RANGE_FACTOR * drawn, -RANGE_FACTOR * x.double())
    if is_linear and takes_both_signs:
        ends = (-RANGE_FACTOR * max(map(abs, ends)), RANGE_FACTOR * max(map(abs, ends)))
    if x.is_floating_point() and x.shape == drawn.shape:
        at_zero, at_one = (float(made_from(torch.full_like(drawn, n)).flatten()[0]) for n in (0, 1))
        if is_made_from(drawn, at_zero + (at_one - at_zero) * drawn.double()):
            low, high = sorted(at_zero + (at_one - at_zero) * end for end in ends)
            limit = RANGE_FACTOR * float(f"{float(x.abs().max()):.1g}")
            if takes_both_signs and (is_linear or low < 0 < high):
                return spec._replace(kind="range", values=(-limit, limit))
            return spec._replace(kind="range", values=tuple(map(float, x.aminmax())))
    return spec._replace(values=[index, number, *ends])


def maker(source: str, index: int, number: int | None, low: float, high: float) -> Callable[..., Any]:
    """Returns the function of a `Custom` input, which puts amplitudes in the place of one draw."""

    def make(amplitudes: torch.Tensor) -> torch.Tensor:
        inputs, draws = _run(source, {})
        if number is None:
            return inputs[index]
        drawn = draws[number].values
        spread = amplitudes.flatten().repeat(math.ceil(drawn.numel() / amplitudes.numel()))[: drawn.numel()]
        if drawn.is_floating_point():
            values = spread * high if low == -high else low + spread.abs() * (high - low)
        else:
            values = (low + (spread + 1) / 2 * (high - low + 1)).floor().clamp(max=high)
        made = _run(source, {number: values.view_as(drawn)})[0][index]
        is_legal = made.shape == amplitudes.shape and torch.equal(made.isfinite(), inputs[index].isfinite())
        return made if is_legal else inputs[index]

    return make
