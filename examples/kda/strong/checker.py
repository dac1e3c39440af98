"""Checks a kernel for kda against a float64 reference.

    kernel(q, k, v, g, beta, initial_state) -> o, final_state

Call `check(kernel)`, or run `KERNEL=package.module:function pytest checker.py`.
Made by `mutkern suite`. Each limit is 4 to 32 times the rounding noise of correct kernels.
"""

import enum
import functools
import inspect
import math
import os
import pkgutil
import unittest
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Shape = tuple[int, ...]
ValueMap = Callable[[torch.Tensor], torch.Tensor]
Function = Callable[..., Any]


def reference(q, k, v, g, beta, initial_state):
    decay, state, outputs = g.exp(), initial_state, []
    for t in range(q.shape[1]):
        key = k[:, t, :, :, None]
        state = decay[:, t, :, :, None] * state
        update = beta[:, t, :, None] * (v[:, t] - (key * state).sum(-2))
        state = state + key * update[:, :, None, :]
        outputs.append((q[:, t, :, :, None] * state).sum(-2))
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5, state


def signature(B: int, T: int, H: int, K: int, V: int) -> tuple[dict, dict]:
    """Returns the shapes and dtypes, the inputs' legal values, and the outputs' compare_by."""
    inputs = {
        "q": ((B, T, H, K), torch.float32, unit_rows),
        "k": ((B, T, H, K), torch.float32, unit_rows),
        "v": ((B, T, H, V), torch.float32, between(-100, 100)),
        "g": ((B, T, H, K), torch.float32, between(-5, 0)),
        "beta": ((B, T, H), torch.float32, between(0, 1)),
        "initial_state": ((B, H, K, V), torch.float32, between(-100, 100)),
    }
    outputs = {"o": ((B, T, H, V), torch.float32, None), "final_state": ((B, H, K, V), torch.float32, None)}
    return inputs, outputs


# The input that holds each output that is written in place.
UPDATES = {}
STRUCTURES = {}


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


CASES = [
    # T and K short of one tile; V very long; every tensor with many kinds of value; every tensor not
    # contiguous. Catches 437 injected faults, such as similar-name, drop-offset and drop-factor.
    Case(
        sizes={"B": 2, "T": 33, "H": 3, "K": 17, "V": 128},
        values={
            "q": lambda s: mixed(s, axes=(0, 2)),
            "k": lambda s: mixed(s, axes=(0, 2)),
            "v": lambda s: mixed(s, axes=(0, 2)),
            "g": lambda s: mixed(s, axes=(0, 2)),
            "beta": lambda s: mixed(s, axes=(0, 2)),
            "initial_state": lambda s: mixed(s, axes=(0, 1)),
        },
        strides={
            "q": (2, 5, 166, 499),
            "k": (3, 8, 266, 800),
            "v": (2, 7, 234, 705),
            "g": (3, 10, 334, 1006),
            "beta": (2, 9, 302),
            "initial_state": (3, 12, 42, 720),
        },
        limits={"o": (2.1e-05, 2.1e-05), "final_state": (2.1e-05, 2.1e-05)},
    ),
    # B and H at the least size; every tensor with many kinds of value; every tensor not contiguous. Catches
    # 32 injected faults that the inputs above miss, such as inclusive-bound, drop-offset and double-step.
    Case(
        sizes={"B": 1, "T": 128, "H": 1, "K": 64, "V": 64},
        values={
            "q": lambda s: mixed(s, axes=(1,), period=11),
            "k": lambda s: mixed(s, axes=(1,), period=11),
            "v": lambda s: mixed(s, axes=(1,), period=11),
            "g": lambda s: mixed(s, axes=(1,), period=11),
            "beta": lambda s: mixed(s, axes=(1,), period=11),
            "initial_state": lambda s: mixed(s, axes=(2,), period=5),
        },
        strides={
            "q": (2, 3, 385, 386),
            "k": (3, 5, 642, 644),
            "v": (2, 5, 643, 646),
            "g": (3, 7, 900, 904),
            "beta": (2, 7, 901),
            "initial_state": (3, 9, 15, 966),
        },
        limits={"o": (0.00011, 0.00011), "final_state": (0.00035, 0.00033)},
    ),
    # T, K and V past the edge of a tile; every tensor small. Catches 32 injected faults that the inputs above
    # miss, such as remainder-dropped, inclusive-bound and local-index-in-guard.
    Case(
        sizes={"B": 2, "T": 69, "H": 3, "K": 33, "V": 43},
        values={
            "q": lambda s: uniform(s) * 2**-5,
            "k": lambda s: uniform(s) * 2**-5,
            "v": lambda s: uniform(s) * 2**-5,
            "g": lambda s: uniform(s) * 2**-5,
            "beta": lambda s: uniform(s) * 2**-5,
            "initial_state": lambda s: uniform(s) * 2**-5,
        },
        limits={"o": (1.2e-05, 1.2e-05), "final_state": (1.2e-05, 1.2e-05)},
    ),
    # B very long; T and K past the edge of a tile; V short of one tile; every tensor tiny; every tensor not
    # contiguous. Catches 5 injected faults that the inputs above miss, such as similar-name.
    Case(
        sizes={"B": 4, "T": 69, "H": 3, "K": 41, "V": 17},
        values={
            "q": lambda s: uniform(s) * 2**-22,
            "k": lambda s: uniform(s) * 2**-22,
            "v": lambda s: uniform(s) * 2**-22,
            "g": lambda s: uniform(s) * 2**-22,
            "beta": lambda s: uniform(s) * 2**-22,
            "initial_state": lambda s: uniform(s) * 2**-22,
        },
        strides={
            "q": (2, 9, 622, 1867),
            "k": (3, 14, 968, 2906),
            "v": (2, 11, 762, 2289),
            "g": (3, 16, 1108, 3328),
            "beta": (2, 13, 902),
            "initial_state": (3, 18, 60, 2466),
        },
        limits={"o": (3.9e-06, 3.9e-06), "final_state": (3.9e-06, 8.4e-06)},
    ),
    # B, H, K and V at the least size; T very long; every tensor with many kinds of value; every tensor not
    # contiguous. Catches 5 injected faults that the inputs above miss, such as half-operand, prefix-only and
    # half-exp.
    Case(
        sizes={"B": 1, "T": 8189, "H": 1, "K": 16, "V": 16},
        values={
            "q": lambda s: mixed(s, axes=(1,), period=744),
            "k": lambda s: mixed(s, axes=(1,), period=744),
            "v": lambda s: mixed(s, axes=(1,), period=744),
            "g": lambda s: mixed(s, axes=(1,), period=744),
            "beta": lambda s: mixed(s, axes=(1,), period=744),
            "initial_state": lambda s: mixed(s, axes=(2,)),
        },
        strides={
            "q": (2, 3, 24568, 24569),
            "k": (3, 5, 40947, 40949),
            "v": (2, 5, 40948, 40951),
            "g": (3, 7, 57327, 57331),
            "beta": (2, 7, 57328),
            "initial_state": (3, 9, 15, 246),
        },
        limits={"o": (1.1e-05, 4.8e-05), "final_state": (0.00013, 0.00016)},
    ),
    # T at the least size; H, K and V very long; every tensor with many kinds of value. Catches 8 injected
    # faults that the inputs above miss, such as tile-size-for-count, remainder-dropped and short-bound.
    Case(
        sizes={"B": 2, "T": 1, "H": 96, "K": 128, "V": 128},
        values={
            "q": lambda s: mixed(s, axes=(0, 2)),
            "k": lambda s: mixed(s, axes=(0, 2)),
            "v": lambda s: mixed(s, axes=(0, 2)),
            "g": lambda s: mixed(s, axes=(0, 2)),
            "beta": lambda s: mixed(s, axes=(0, 2)),
            "initial_state": lambda s: mixed(s, axes=(0, 1)),
        },
        limits={"o": (5.6e-05, 6e-05), "final_state": (3.1e-05, 3.1e-05)},
    ),
]
REFILLED = 0  # the case that is run again with new values


@dataclass
class Sampler:
    """The shape of a tensor to fill, and a source of float64 random numbers from 0 up to 1."""

    shape: Shape
    rand: Callable[[Shape], torch.Tensor]


def uniform(s: Sampler) -> torch.Tensor:
    return 2 * s.rand(s.shape) - 1


def between(low: float, high: float) -> ValueMap:
    """Maps 0 to the value nearest zero, and -1 and 1 to the ends. If all have one sign, to the far end."""
    least = min(max(0, low), high)
    up, down = high - least, low - least
    return lambda x: (least + torch.where(x >= 0, x * (up or down), -x * (down or up))).clamp(low, high)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def call_with(
    function: Callable[..., Any], inputs: Mapping[str, Any], arguments: Mapping[str, Any], *first: Any
) -> Any:
    """Passes `arguments` by keyword. The inputs go by position, unless the function has their names too."""
    if not arguments:
        return function(*first, *inputs.values())
    keywords, scope = dict(arguments), getattr(inspect.unwrap(function), "__globals__", {})
    for name, value in arguments.items():
        # A module that was loaded twice has two copies of each enum, whose members are not equal.
        if isinstance(value, enum.Enum) and isinstance(own := scope.get(type(value).__name__), enum.EnumType):
            keywords[name] = own[value.name]
    try:
        has_names = inspect.signature(function).parameters.keys() >= inputs.keys()
    except ValueError:  # a function of a C++ extension has no signature
        has_names = False
    if has_names:
        return function(*first, **inputs, **keywords)
    return function(*first, *inputs.values(), **keywords)


def gather_outputs(result: Any, updated: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
    """Returns the outputs of a call. `updated` has for each output the input that holds it, or None.

    A kernel may return the inputs that it has updated or leave them out, and None for an absent output.
    """
    returned = [y for y in as_tuple(result) if y is not None]
    if len(returned) == len(updated):
        return tuple(y if x is None else x for x, y in zip(updated, returned, strict=True))
    places = {x.data_ptr() for x in updated if x is not None and x.numel()}
    new = [y for y in returned if not any(y is x for x in updated)]
    new = [y for y in new if not (isinstance(y, torch.Tensor) and y.data_ptr() in places)]
    if len(new) != sum(x is None for x in updated):
        return ()
    return tuple(new.pop(0) if x is None else x for x in updated)


def all_highest(s: Sampler) -> torch.Tensor:
    return torch.ones(s.shape, dtype=torch.float64, device="cpu")


def position(s: Sampler, axis: int, phase: int = 0) -> torch.Tensor:
    """Returns each element's index along an axis, plus `phase`, in a shape that broadcasts."""
    return (torch.arange(s.shape[axis], device="cpu") + phase).view(-1, *[1] * (len(s.shape) - 1 - axis))


ERROR_NAMES = ("norm", "largest", "bias")


def relative_errors(
    output: torch.Tensor, wanted: torch.Tensor, dtype: torch.dtype, forgive_rounding: bool
) -> tuple[float, float, float]:
    """Returns the norm, the largest element and the bias of the error, each relative to `wanted`.

    `wanted` is in float64, and `dtype` is the type that the kernel returns. With `forgive_rounding`, the
    first two count only the part of each element's error that rounding to `dtype` does not explain.
    """
    actual, least = output.double(), 1.0
    if not wanted.numel():
        return 0.0, 0.0, 0.0
    if not (finite := wanted.isfinite()).all():
        if wrongly_non_finite(actual, wanted).any():
            return math.inf, math.inf, math.inf
        actual, wanted = actual.where(finite, 0.0), wanted.where(finite, 0.0)
    if output.is_floating_point():
        # A correct kernel may flush values below this size to zero.
        working = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32)
        least = max(working.tiny / working.eps**2, torch.finfo(output.dtype).tiny)
    largest = max(float(wanted.abs().max()), least)
    difference, unit = (actual - wanted) / largest, wanted / largest
    norm = max(float(unit.norm()), least / largest * unit.numel() ** 0.5)
    excess = difference.abs()
    if forgive_rounding:
        rounding = spacing(dtype, torch.minimum(actual.abs(), wanted.abs())) / 2
        excess = (excess - rounding / largest).clamp(min=0)
    return float(excess.norm()) / norm, float(excess.max()), abs(float((difference * unit).sum())) / norm**2


def wrongly_non_finite(output: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Flags the elements where one of the two is NaN or infinite, and the other is not the same."""
    actual = output.double()
    return ~((actual.isfinite() & wanted.isfinite()) | (actual == wanted) | (actual.isnan() & wanted.isnan()))


def spacing(dtype: torch.dtype, sizes: torch.Tensor) -> torch.Tensor:
    """Returns the distance between neighbouring values of `dtype` at these magnitudes, in float64."""
    if not dtype.is_floating_point:
        return torch.ones_like(sizes, dtype=torch.float64)
    power_of_two = (sizes.double().view(torch.int64) & 0x7FF << 52).view(torch.float64)
    return power_of_two.clamp(min=torch.finfo(dtype).tiny) * torch.finfo(dtype).eps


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


def test_kernel() -> None:
    if "KERNEL" not in os.environ:
        raise unittest.SkipTest("set KERNEL to package.module:function")
    check(pkgutil.resolve_name(os.environ["KERNEL"]))
