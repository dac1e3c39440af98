"""The code of an emitted checker. `emit.py` copies the definitions that one needs, and generates the rest.

What this file imports from mutkern is copied too, so a checker needs only torch and the standard library.
Comments and docstrings go into the checker, where the maintainer of a kernel will read them.
"""

import functools
import math
import os
import pkgutil
import unittest
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from mutkern.corpus.calling import as_tuple, call_with, gather_outputs
from mutkern.corpus.patterns import Sampler, Shape, all_highest, position, uniform
from mutkern.witness.measure import ERROR_NAMES, relative_errors, wrongly_non_finite

Function = Callable[..., Any]

# `emit.py` replaces these placeholders.
reference: Function = NotImplemented
signature: Function = NotImplemented
CASES: list[Any] = []
REFILLED = 0
UPDATES: dict[str, str] = {}
STRUCTURES: dict[str, Function] = {}


@dataclass(eq=False)
class Case:
    """One test input, and the errors that are allowed on it."""

    sizes: dict[str, int]
    limits: dict[str, tuple[float, ...]]  # on each output's errors, in the order of ERROR_NAMES
    values: dict[str, Function] = field(default_factory=dict)  # from -1 to 1; uniform if not given
    strides: dict[str, Shape] = field(default_factory=dict)  # contiguous if not given
    misaligned: tuple[str, ...] = ()  # these inputs start one element after an aligned address
    same_draw: tuple[str, ...] = ()  # these inputs get the same random numbers
    padding: float = math.inf  # lies between and around the inputs' elements. max() would ignore NaN
    seed: int = 0
    arguments: dict[str, Any] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # where they differ from the signature's
    output_dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    absent: tuple[str, ...] = ()  # these inputs are None
    omitted: tuple[str, ...] = ()  # these outputs do not exist
    # An infinity or NaN, and the bound from -1 to 1 below which it replaces an input's values.
    non_finite: dict[str, tuple[float, float]] = field(default_factory=dict)
    earlier_calls: int = 0  # so many calls of the reference come first, and hand on the updated inputs


def tables(case: Case) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the signature's inputs and outputs, with the dtypes of a case and without those it lacks."""
    inputs, outputs = signature(**case.sizes)
    return (
        {n: (s, case.dtypes.get(n, dtype), f) for n, (s, dtype, f) in inputs.items() if n not in case.absent},
        {
            n: (s, case.output_dtypes.get(n, t), f)
            for n, (s, t, f) in outputs.items()
            if n not in case.omitted
        },
    )


def call(function: Function, case: Case, tensors: list[torch.Tensor], *first: Any) -> Any:
    inputs = dict.fromkeys(signature(**case.sizes)[0]) | dict(zip(tables(case)[0], tensors, strict=True))
    return call_with(function, inputs, case.arguments, *first)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def mixed(s: Sampler, axes: Shape, period: int = 1) -> torch.Tensor:
    """Gives each slice along these axes, or each run of `period` slices, its own kind of values."""
    u, end = uniform(s), all_highest(s)
    kinds = [u, u / 8, u / 32, u / 512, u / 2**20, 0 * u]
    kinds += [end, -end, u.sign(), u.abs() / 8 - 1, 1 - u.abs() / 128]
    slices = torch.zeros(s.shape, dtype=torch.int64)
    for axis in axes:
        slices = slices * s.shape[axis] + position(s, axis) // period
    return torch.stack(kinds).gather(0, torch.randperm(len(kinds))[slices % len(kinds)][None])[0]


def unit_rows(x: torch.Tensor) -> torch.Tensor:
    x = torch.where(x.any(dim=-1, keepdim=True), x, 1.0)
    return torch.nn.functional.normalize(x, dim=-1, eps=0)


@functools.cache
def make_inputs(case: Case, draw: int) -> dict[str, torch.Tensor]:
    """Returns the inputs of a case on the CPU. Each `draw` gives other random values."""
    if not case.earlier_calls:
        return draw_inputs(case, draw)
    state: dict[str, torch.Tensor] = {}
    for earlier in range(case.earlier_calls):
        inputs = draw_inputs(case, draw + 100 + earlier) | state
        results = ((UPDATES.get(name), y) for name, y in answers(case, inputs).items())
        state = {
            n: (y if inputs[n].is_floating_point() else y.round()).to(inputs[n].dtype)
            for n, y in results
            if n
        }
    return draw_inputs(case, draw) | state


def draw_inputs(case: Case, draw: int) -> dict[str, torch.Tensor]:
    inputs, rand = {}, functools.partial(torch.rand, dtype=torch.float64)
    with torch.random.fork_rng(devices=[]):
        for number, (name, (shape, dtype, legal)) in enumerate(tables(case)[0].items(), 1):
            if 0 in shape:
                inputs[name] = torch.zeros(shape, dtype=dtype)
                continue
            stream = 0 if name in case.same_draw else number
            torch.default_generator.manual_seed(1000 * (case.seed + draw) + stream)
            x = legal(amplitudes := case.values.get(name, uniform)(Sampler(shape or (1,), rand)))
            if name in case.non_finite:
                x = x.masked_fill(amplitudes < case.non_finite[name][1], case.non_finite[name][0])
            if name in STRUCTURES:
                x = STRUCTURES[name](x.to(dtype).double() if dtype.is_floating_point else x.round().to(dtype))
            inputs[name] = (x if dtype.is_floating_point else x.round()).to(dtype).reshape(shape)
    return inputs


def widened(inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    return [x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True) for x in inputs.values()]


def answers(case: Case, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the reference's outputs. It may leave out those that do not exist."""
    results, every = as_tuple(call(reference, case, widened(inputs))), signature(**case.sizes)[1]
    if len(results) == len(every):
        return {name: y for name, y in zip(every, results, strict=True) if name not in case.omitted}
    return dict(zip(tables(case)[1], (y for y in results if y is not None), strict=True))


@functools.cache
def expected(case: Case, draw: int) -> tuple[torch.Tensor, ...]:
    return tuple(answers(case, make_inputs(case, draw)).values())


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    return not (a.view(torch.uint8) != b.view(torch.uint8)).any()


class GuardedMemory(torch.overrides.TorchFunctionMode):
    """Puts each tensor that torch allocates between guard bands, and poisons uninitialised ones."""

    BAND = 4096
    UNSET = ("empty", "empty_like", "empty_strided", "new_empty")
    SET = ("zeros", "zeros_like", "new_zeros", "full", "full_like", "clone", "contiguous")

    def __init__(self) -> None:
        super().__init__()
        self.bands: list[tuple[torch.Tensor, torch.Tensor]] = []

    def place(self, like: torch.Tensor, strides: Shape, filler: float, shift: int = 0) -> torch.Tensor:
        """Returns a new tensor between guard bands. It and the bands are filled with `filler`."""
        span = shift + 1 + sum((size - 1) * stride for size, stride in zip(like.shape, strides, strict=True))
        span = max(span, 0)  # a tensor may be empty
        if like.dtype == torch.bool:
            filler = True
        elif not like.is_floating_point():
            filler = torch.iinfo(like.dtype).max - 4
        elif like.itemsize == 1:  # most 8-bit formats have no infinity
            filler = math.nan
        memory = like.new_full((span + 2 * self.BAND,), filler)
        self.bands += [(band, band.clone()) for band in (memory[: self.BAND], memory[-self.BAND :])]
        return memory.as_strided(like.shape, strides, self.BAND + shift)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name not in self.UNSET + self.SET or torch.compiler.is_compiling() or "out" in (kwargs or {}):
            return result
        if type(result) is not torch.Tensor or result.is_sparse or result.requires_grad or not result.numel():
            return result
        if result.is_complex() or any(result is x for x in args):
            return result
        placed = self.place(result, result.stride(), math.inf if name == "contiguous" else math.nan)
        return placed if name in self.UNSET else placed.copy_(result)


def measure(
    kernel: Function, case: Case, draws: list[int], device: str
) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Calls the kernel once for each draw, in the same tensors, and yields each output's name and errors."""
    memory, tensors, outputs = GuardedMemory(), {}, tables(case)[1]
    for name, x in make_inputs(case, draws[0]).items():
        strides = case.strides.get(name, x.contiguous().stride())
        tensors[name] = memory.place(x.to(device), strides, case.padding, name in case.misaligned)
    whole = {name: x.new_empty(0).set_(x.untyped_storage()) for name, x in tensors.items()}
    for number, draw in enumerate(draws):
        inputs = make_inputs(case, draw)
        staged = {name: x.to(device) for name, x in inputs.items()}
        if number == 2 and device.startswith("cuda"):
            # This delays the refill, so a kernel that does not wait for this stream reads old values.
            torch.full((4096, 4096), 0.0, device=device).matrix_power(8)
        for name, x in tensors.items():
            x.copy_(staged[name])
        before = {name: x.clone() for name, x in whole.items()}
        with memory:
            result = call(kernel, case, [*tensors.values()])
        results = gather_outputs(result, [tensors.get(UPDATES.get(name, "")) for name in outputs])
        require(len(results) == len(outputs), f"it must return {', '.join(outputs)}")
        require(all(type(y) is torch.Tensor for y in results), "it must return plain tensors")
        results = tuple(y.detach().to("cpu", copy=True) for y in results)
        for name in tensors.keys() & UPDATES.values():  # what lies between its elements must not change
            x = tensors[name]
            before[name].as_strided(x.shape, x.stride(), x.storage_offset()).copy_(x)
        for name, x in whole.items():
            require(same_bytes(x, before[name]), f"it writes to or around {name}")
        require(all(same_bytes(*pair) for pair in memory.bands), "it writes outside its tensors")
        for name, y, wanted in zip(outputs, results, expected(case, draw), strict=True):
            shape, dtype, compare_by = outputs[name]
            require((y.shape, y.dtype) == (shape, dtype), f"{name} must be {dtype} of shape {shape}")
            require(not wrongly_non_finite(y, wanted).any(), f"{name} is not finite, or partly unwritten")
            if compare_by:
                y, wanted = (
                    call(compare_by, case, widened(inputs), z).double() for z in (y, wanted.to(dtype))
                )
            yield name, relative_errors(y, wanted.double(), dtype, forgive_rounding=not compare_by)


def check_case(kernel: Function, case: Case, draws: list[int], device: str) -> None:
    for name, found in measure(kernel, case, draws, device):
        for kind, error, limit in zip(ERROR_NAMES, found, case.limits[name], strict=False):
            require(error <= limit, f"{name} at {case.sizes}: {kind} error {error:.1e}, limit {limit:.1e}")


def check(kernel: Function, device: str | None = None) -> None:
    """Raises AssertionError unless the kernel is correct. The inputs are on the GPU if there is one."""
    device = str(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    for case in CASES:
        check_case(kernel, case, [0], device)
    # This detects a kernel that replays old answers, stops working after a few calls, or has a race.
    check_case(kernel, CASES[REFILLED], [1, 0] * 4, device)


def check_schedules(kernel: Function, device: str) -> None:
    """Delays warps to expose races. It does nothing unless mutkern is installed."""
    try:
        from mutkern import with_schedule
    except ImportError:
        return
    for case in CASES:
        for schedule in ("forward", "reverse", "shuffled"):
            check_case(with_schedule(kernel, schedule), case, [0], device)


def test_kernel() -> None:
    if "KERNEL" not in os.environ:
        raise unittest.SkipTest("set KERNEL to package.module:function")
    check(pkgutil.resolve_name(os.environ["KERNEL"]))
