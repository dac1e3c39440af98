"""The functions that a varied test calls while mutkern runs it. They are never part of a patch."""

import bisect
import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mutkern import monkeypatches
from mutkern.audit import arrays
from mutkern.audit.events import Compared, Event, Events
from mutkern.checkers.process.project import Project
from mutkern.private_api import without_torch_modes

# The factors of a tolerance that a comparison is tried with.
_FACTORS = [0.0, *(float(f"{digit}e{power}") for power in range(-6, 4) for digit in (1, 3))]
_RANDOM = ("randn", "randn_like", "rand", "rand_like")
_ENOUGH = 64  # elements, to tell a distribution
_CONSTANTS = (type(None), bool, float)


class TensorMade(Event, frozen=True):
    """A call in a test gave a floating-point tensor that is a random draw, or that is constant."""

    site: int
    factory: str  # "randn" or "rand". It is empty for a constant
    digest: str
    axes: int
    requires_grad: bool


class ModuleMade(Event, frozen=True):
    """A call in a test gave a module with parameters whose elements are all equal."""

    site: int
    constants: tuple[tuple[str, float], ...]


class KeywordsSeen(Event, frozen=True):
    """A call in a test leaves these parameters at their default, or gives them a constant by keyword."""

    site: int
    is_library: bool
    values: tuple[tuple[str, str], ...]


class NormalPassed(Event, frozen=True):
    """A call in a test was given a variable whose values look like those of `randn`, at some scale."""

    site: int
    name: str
    axes: int
    requires_grad: bool


class _State:
    events = Events()
    project: Project | None = None
    is_checking = True


def report_to(events: Events, project: Project) -> None:
    _State.events, _State.project = events, project


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Passes every comparison, for a variation that the test's reference knows nothing of."""
    _State.is_checking = False
    try:
        yield
    finally:
        _State.is_checking = True


def compared(line: int, function: Callable[..., Any], *tolerances: int | str) -> Callable[..., Any]:
    """Wraps a test's comparison, to measure which share of its tolerances it needs.

    `tolerances` are the positions and the keywords of those arguments.
    """

    def compare(*args: Any, **kwargs: Any) -> Any:
        if not _State.is_checking:
            return True
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        limits = {key: given[key] for key in tolerances if type(given[key]) in (int, float)}
        operands = _operands([value for key, value in given.items() if key not in limits])

        def passes(factor: float) -> bool:
            scaled = given | {key: limit * factor for key, limit in limits.items()}
            try:
                result = function(*(scaled[n] for n in range(len(args))), **{k: scaled[k] for k in kwargs})
                return result is None or bool(result)
            except Exception:
                return False

        # A helper that is given no tensors runs the kernels itself, and must not be called again.
        if len(operands) < 2 and function is not less:
            return function(*args, **kwargs)
        step = bisect.bisect_left(_FACTORS, True, key=passes) if limits else None
        needed = None if step is None else (*_FACTORS, math.inf)[step]
        is_passed = passes(1) if needed is None else needed <= 1
        named = tuple((key if isinstance(key, str) else "tolerance", limit) for key, limit in limits.items())
        _State.events.add(Compared(line, is_passed, named, needed, *_distance_and_epsilon(operands)))
        return is_passed or function(*args, **kwargs)

    return compare


def less(error: Any, limit: Any) -> bool:
    return bool(error <= limit)


def _operands(values: list[Any]) -> list[torch.Tensor]:
    with without_torch_modes():
        values = [torch.tensor(v) if isinstance(v, np.ndarray) and v.dtype.kind == "f" else v for v in values]
        return [x.detach() for _, x in arrays.tensors_in(values, "")]


def _distance_and_epsilon(operands: list[torch.Tensor]) -> tuple[float | None, float]:
    """The largest relative distance between the two sides, and the epsilon of the coarsest dtype."""
    with without_torch_modes():
        epsilons = (torch.finfo(x.dtype).eps for x in operands if x.is_floating_point())
        distances = []
        for a, b in zip(operands[::2], operands[1::2], strict=False):
            if a.shape == b.shape and a.numel() and not (a.is_complex() or b.is_complex()):
                a, b = (arrays.sample(x).double().nan_to_num(1e300, 2e300, -2e300) for x in (a, b))
                size = max(float(a.abs().max()), float(b.abs().max()), 1e-3)
                distances.append(float((a - b).abs().max()) / size)
        return max(distances, default=None), max(epsilons, default=0.0)


def callee(site: int, function: Any, positional: int, *keywords: str) -> Any:
    """Notes which optional arguments a call in a test could be given."""
    target = function.forward if isinstance(function, torch.nn.Module) else function
    with contextlib.suppress(TypeError, ValueError, OSError):
        later = list(inspect.signature(target).parameters.values())[positional:]
        open_ones = (p for p in later if type(p.default) in _CONSTANTS or p.name in keywords)
        values = tuple((p.name, repr(p.default)) for p in open_ones if p.kind is not p.POSITIONAL_ONLY)
        file = Path(inspect.getfile(inspect.unwrap(target))).resolve()
        _State.events.add(KeywordsSeen(site, bool(_State.project and _State.project.holds(file)), values))
    return function


def result(site: int, call: Callable[[], Any]) -> Any:
    """Makes a call in a test, and notes whether it gives something that could be varied."""
    drawn: list[tuple[str, torch.Tensor]] = []

    def noting(name: str, factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def draw(*args: Any, **kwargs: Any) -> torch.Tensor:
            drawn.append((name.removesuffix("_like"), (tensor := factory(*args, **kwargs)).detach().clone()))
            return tensor

        return draw

    with monkeypatches.torch_members({torch: {name: noting(name, vars(torch)[name]) for name in _RANDOM}}):
        value = call()
    with without_torch_modes():
        if isinstance(value, torch.nn.Module):
            constant = ((n, p.detach()) for n, p in value.named_parameters() if _is_constant(p))
            _State.events.add(ModuleMade(site, tuple((n, float(p.flatten()[0])) for n, p in constant)))
        elif type(value) is torch.Tensor and value.is_floating_point() and value.element_size() > 1:
            same = (name for name, x in drawn if x.shape == value.shape and torch.equal(x.to(value), value))
            if (factory := next(same, "")) or _is_constant(value):
                digest = arrays.digest(value.detach())
                _State.events.add(TensorMade(site, factory, digest, value.dim(), value.requires_grad))
    return value


def argument(site: int, name: str, value: Any) -> Any:
    """Notes an input that may come from a fixture or a helper, where its making cannot be seen."""
    with without_torch_modes():
        if type(value) is torch.Tensor and value.is_floating_point() and _looks_normal(value.detach()):
            _State.events.add(NormalPassed(site, name, value.dim(), value.requires_grad))
    return value


def _looks_normal(tensor: torch.Tensor) -> bool:
    """Probabilities, unit rows, triangles and gates do not, and scaling them might not be legal."""
    if tensor.numel() < _ENOUGH or tensor.element_size() < 2:
        return False
    values, norms = arrays.sample(tensor).double(), tensor.float().norm(dim=-1)
    scaled = values / values.square().mean().sqrt()
    is_spread = norms.numel() == 1 or norms.std() > 0.005 * norms.mean()
    return bool(
        is_spread
        and scaled.mean().abs() < 0.4
        and 2 < scaled.pow(4).mean() < 4.5
        and (scaled == 0).double().mean() < 0.01
    )


def _is_constant(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.is_meta or tensor.numel() < 2 or tensor.element_size() < 2:
        return False
    return bool((tensor == tensor.flatten()[0]).all())


def other_draws(shift: int) -> contextlib.AbstractContextManager[None]:
    """Moves the seeds that a test sets itself. Another device would draw other numbers too."""
    seed = torch.manual_seed
    return monkeypatches.torch_members({torch: {"manual_seed": lambda number: seed(int(number) + shift)}})
