"""One input, the answer that a protocol would expect for it, and the comparison of the two."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mutkern import Problem, Tensor
from mutkern.testing import each_form
from mutkern.witness.measure import wrongly_non_finite
from mutkern.witness.reference import is_answer

Kernel = Callable[..., Any]
Agrees = Callable[[torch.Tensor, torch.Tensor], bool]

_MAX_DRAWS = 20


def in_each_form(check: Callable[[Kernel, Problem], None]) -> Callable[[Kernel, Problem], None]:
    """A protocol's task fixes its dtypes and arguments, so each form of a problem is a task of its own."""

    def check_all(kernel: Kernel, problem: Problem) -> None:
        for task in each_form(kernel, problem):
            check(*task)

    return check_all


class NoAnswer(Exception):
    """The reference is not finite on this input, so the problem does not say what is right."""


class Trial:
    """One input, and the outputs that the reference gives for it."""

    def __init__(self, problem: Problem, inputs: list[torch.Tensor], dtype: torch.dtype = torch.float32):
        """Computes the reference in `dtype`, or in float64 if it cannot be, and rounds it to the outputs'."""
        self.problem, self.inputs = problem, inputs
        self._float64_inputs = _cast(inputs, torch.float64)
        if any(spec.dtype == torch.float64 for spec in problem.outputs.values()):
            dtype = torch.float64
        try:
            self.expected = self._reference(dtype)
        except (RuntimeError, NoAnswer):
            self.expected = self._reference(torch.float64)

    @classmethod
    def drawn(
        cls, problem: Problem, draw: Callable[[], list[torch.Tensor]], dtype: torch.dtype = torch.float32
    ) -> "Trial":
        """Samples inputs until the reference is finite on them. It may not be, for example on a near-tie."""
        for _ in range(_MAX_DRAWS):
            try:
                return cls(problem, draw(), dtype)
            except NoAnswer:
                continue
        raise NoAnswer(f"the reference of {problem.name} is not finite on {_MAX_DRAWS} draws in a row")

    def _reference(self, dtype: torch.dtype) -> list[torch.Tensor]:
        assert self.problem.reference is not None, "an audit supplies a stand-in"
        results = as_tuple(self.problem.reference(*_cast(self._float64_inputs, dtype)))
        rounded = []
        for spec, y in zip(self.problem.outputs.values(), results, strict=True):
            rounded.append((y.round() if spec.quantised else y).to(spec.dtype))
            overflows = (y.isfinite() & ~rounded[-1].double().isfinite()).any()
            if overflows or not is_answer(spec, y, self.inputs):
                raise NoAnswer
        return rounded

    def judge(self, result: Any, agrees: Agrees, *, first_only: bool = False) -> None:
        """Fails an assertion unless every output agrees with the expected one."""
        outputs, specs = as_tuple(result), self.problem.outputs
        require(len(outputs) == len(specs), f"it must return {', '.join(specs)}")
        for (name, spec), output, expected in zip(specs.items(), outputs, self.expected, strict=True):
            pair = self._comparable(spec, output, expected)
            is_empty = output.shape == expected.shape and not output.numel()
            require(is_empty or agrees(*pair), f"{name} differs from the reference")
            if first_only:
                return

    def _comparable(self, spec: Tensor, output: torch.Tensor, expected: torch.Tensor) -> list[torch.Tensor]:
        """Prepares two tensors for comparison. A wrong shape or dtype is kept for the protocol to find."""
        pair = [output, expected]
        if spec.compare_by and output.shape == expected.shape:
            try:
                scores = [spec.compare_by(y.to(spec.dtype), *self._float64_inputs) for y in pair]
            except ValueError as error:
                raise AssertionError(str(error)) from None
            pair = [y.to(torch.float32, memory_format=torch.contiguous_format, copy=True) for y in scores]
            return [pair[0] if output.dtype == spec.dtype else pair[0].double(), pair[1]]
        elif output.shape == expected.shape and not (finite := expected.double().isfinite()).all():
            # Several protocols reject whatever is not finite, and so could not accept a correct kernel here.
            same = ~finite & ~wrongly_non_finite(output, expected.double())
            pair = [torch.where(same, torch.zeros_like(y), y) for y in pair]
        # torch has almost no arithmetic on 8-bit floats.
        return [y.float() if y.is_floating_point() and y.itemsize == 1 else y for y in pair]


class NanFilled(torch.overrides.TorchFunctionMode):
    """Puts NaN into the floating-point tensors that are allocated without values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.empty_like, torch.Tensor.new_empty) and result.is_floating_point():
            result.detach().fill_(torch.nan)
        return result


def require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def clones(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x.clone() for x in inputs]


def _cast(inputs: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    return [x.to(dtype if x.is_floating_point() else x.dtype, copy=True) for x in inputs]
