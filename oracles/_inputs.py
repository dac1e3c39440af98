"""Brings a protocol's random values into a problem's legal domain. docs/oracles.md gives the rules."""

import dataclasses
from collections.abc import Callable

import torch

from mutkern import Custom, Integers, Problem, Range, Tensor
from mutkern.corpus.values import representable

Shape = tuple[int, ...]
# Samples one particular input from its name, declaration and shape. None selects the general distribution.
Special = Callable[[str, Tensor, Shape], torch.Tensor | None]


@dataclasses.dataclass(frozen=True)
class Distribution:
    """The random values that a protocol uses for its inputs."""

    sample: Callable[[Shape], torch.Tensor]
    reach: float  # nearly all samples are smaller than this
    special: Special = lambda name, spec, shape: None
    padding: bool = False  # whether indices may be padding, as in recorded workloads

    def draw(self, problem: Problem, sizes: dict[str, int]) -> list[torch.Tensor]:
        """Samples contiguous legal inputs from torch's global generator."""
        return [spec.structured(self._one(name, spec, sizes)) for name, spec in problem.inputs.items()]

    def _one(self, name: str, spec: Tensor, sizes: dict[str, int]) -> torch.Tensor:
        legal, shape = spec.values, spec.sizes(sizes) or (1,)
        assert legal is not None
        if 0 in shape:
            return torch.zeros(shape, dtype=spec.dtype)
        if spec.dtype.is_floating_point:
            special = self.special(name, spec, shape)
            values = (self.sample(shape) if special is None else special).double()
            if isinstance(legal, Range):
                low, high = representable(legal.low, legal.high, spec.dtype)
                if special is None or ((values < low) | (values > high)).double().mean() > 0.5:
                    values = _fitted(values, self.reach, legal)
                return values.clamp(low, high).to(spec.dtype).reshape(spec.sizes(sizes))
            if isinstance(legal, Custom):
                values = _amplitudes(values, self.reach, legal)
        else:
            values = 2 * torch.rand(shape, dtype=torch.float64) - 1
            if isinstance(legal, Integers) and not self.padding:
                legal = dataclasses.replace(legal, padding=None)
        return legal.realise(values.numpy(), spec.dtype, sizes).reshape(spec.sizes(sizes)).clone()


NORMAL = Distribution(torch.randn, reach=3)
UNIFORM = Distribution(torch.rand, reach=1)


def clamped_fp8(name: str, spec: Tensor, shape: Shape) -> torch.Tensor | None:
    """Samples an fp8 input between -2 and 2, as FlashInfer-Bench and related benchmarks do."""
    return torch.randn(shape).clamp(-2, 2) if spec.dtype.itemsize == 1 else None


def _fitted(values: torch.Tensor, reach: float, legal: Range) -> torch.Tensor:
    """Moves values into a legal range.

    They start from the legal value nearest zero, are mirrored if the range has only one side, and are scaled
    down to fit.
    """
    start = min(max(0.0, legal.low), legal.high)
    up, down = legal.high - start, legal.low - start
    positive, negative = (max(-1.0, min(1.0, room / reach)) for room in (up or down, down or up))
    return start + values.abs() * torch.where(values >= 0, positive, negative)


def _amplitudes(values: torch.Tensor, reach: float, legal: Custom) -> torch.Tensor:
    """Inverts `legal.make` by bisection. If that fails, returns the values scaled to [-1, 1]."""
    found = torch.zeros_like(values)
    for step in range(1, 21):
        found += torch.where(legal.make(found.clone()).double() < values, 2.0**-step, -(2.0**-step))
    hits = (legal.make(found.clone()).double() - values).abs() <= 1e-3 * values.abs()
    return found if hits.double().mean() > 0.5 else (values / reach).clamp(-1, 1)
