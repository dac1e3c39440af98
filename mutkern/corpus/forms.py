"""The forms of a problem. A form has one option for each choice, which leaves a problem of plain tensors.

Whatever builds, judges or compares tensors works on a form, and so need not know about choices.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, TypeAlias

import torch

from mutkern.corpus.calling import as_tuple, call_with, gather_outputs
from mutkern.corpus.choices import ABSENT, GIVEN, Choices, dtype_choice, is_set, label_of, option_of
from mutkern.corpus.domain import Tensor
from mutkern.corpus.problem import Problem

# What a kernel returns: for each item the number of an output, or None.
Returned: TypeAlias = int | tuple[int | None, ...] | None


@dataclass(frozen=True, kw_only=True)
class Form(Problem):
    """It has only the tensors that are present. Its reference and `compare_by` take just those."""

    declared: Problem
    chosen: Choices
    options: Mapping[str, Any]  # the value of each choice

    def __post_init__(self) -> None:
        pass  # the declaration has been checked

    @property
    def is_plain(self) -> bool:
        """Whether a kernel takes just these tensors, and returns all outputs."""
        return not (self.declared.choices or self.updated)

    def form(self, choices: Choices = ()) -> Form:
        return self

    def allows(self, dims: Mapping[str, int]) -> bool:
        return self.declared.allows_with(dims, self.chosen)

    def call(self, function: Callable[..., Any], tensors: Sequence[Any], *first: Any) -> Any:
        """Calls a function that has the declared signature."""
        inputs = dict.fromkeys(self.declared.inputs) | dict(zip(self.inputs, tensors, strict=True))
        return call_with(function, inputs, {n: self.options[n] for n in self.declared.arguments}, *first)

    def in_full(self, tensors: Sequence[Any]) -> list[Any]:
        """Returns all that a kernel takes, in order: the tensors or None, and then the arguments."""
        given = dict(zip(self.inputs, tensors, strict=True))
        return [*map(given.get, self.declared.inputs), *(self.options[n] for n in self.declared.arguments)]

    def outputs_of(self, tensors: Sequence[torch.Tensor], result: Any) -> tuple[Any, ...]:
        """Returns the outputs, given a kernel's result and its inputs after the call."""
        if self.is_plain:
            return as_tuple(result)
        given = dict(zip(self.inputs, tensors, strict=True))
        return gather_outputs(result, [given.get(spec.updates) for spec in self.outputs.values()])

    def returned_by(self, tensors: Sequence[torch.Tensor], result: Any) -> Returned:
        """Tells which outputs a correct kernel returned, so that a stand-in for it can do the same."""
        outputs = self.outputs_of(tensors, result)

        def number(y: Any) -> int | None:
            same = (i for i, own in enumerate(outputs) if own is y)
            views = (i for i, own in enumerate(outputs) if y is not None and own.data_ptr() == y.data_ptr())
            return next(itertools.chain(same, views), None)

        return tuple(map(number, result)) if isinstance(result, tuple | list) else number(result)

    def answer(self, tensors: Sequence[torch.Tensor], outputs: Sequence[Any], returned: Returned) -> Any:
        """Writes outputs into the inputs that they update, and gives the result that a kernel would."""
        given = dict(zip(self.inputs, tensors, strict=True))
        pairs = zip(self.outputs.values(), outputs, strict=True)
        own = [given[spec.updates].copy_(y) if spec.updates else y for spec, y in pairs]
        if isinstance(returned, tuple):
            return tuple(None if i is None else own[i] for i in returned)
        return None if returned is None else own[returned]

    def as_function(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a function from this form's tensors to its outputs, which leaves the tensors unchanged."""
        if self.is_plain:
            return kernel

        def function(*tensors: torch.Tensor) -> Any:
            pairs = zip(self.inputs, tensors, strict=True)
            own = [_with_same_strides(x) if name in self.updated else x for name, x in pairs]
            outputs = self.outputs_of(own, self.call(kernel, own))
            return outputs[0] if len(outputs) == 1 else outputs

        return function


def _with_same_strides(x: torch.Tensor) -> torch.Tensor:
    return x.clone() if x.is_contiguous() else x.new_empty_strided(x.shape, x.stride()).copy_(x)


def make_form(problem: Problem, choices: Choices) -> Form:
    labels = {name: next(iter(options)) for name, options in problem.choices.items()} | dict(choices)
    options = {name: option_of(name, problem.choices[name], label) for name, label in labels.items()}
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    for name, spec in problem.inputs.items():
        if is_set(options.get(name, True)) and _is_due(spec, options, inputs):
            dtype = options.get(dtype_choice(name)) or _dtype(spec, options, inputs)
            inputs[name] = replace(spec, dtype=dtype, dtypes=(), dtype_of="", optional=False, when="")

    def bound(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda output, *tensors: form.call(function, tensors, output)

    for name, spec in problem.outputs.items():
        if _is_due(spec, options, inputs) and (not spec.updates or spec.updates in inputs):
            compare_by = bound(spec.compare_by) if spec.compare_by and labels else spec.compare_by
            dtype = _dtype(spec, options, inputs)
            outputs[name] = replace(spec, dtype=dtype, dtype_of="", when="", compare_by=compare_by)
    form = Form(
        name=problem.name,
        dims=problem.dims,
        inputs=MappingProxyType(inputs),
        outputs=MappingProxyType(outputs),
        reference=problem.reference,
        implementations=problem.implementations,
        precision=problem.precision,
        max_work=problem.max_work,
        max_calls=problem.max_calls,
        capability=problem.capability,
        declared=problem,
        chosen=tuple(sorted(labels.items())),
        options=MappingProxyType(options),
    )
    if labels and problem.reference is not None:
        # A stand-in for the reference runs a kernel, and has to know the dtypes.
        own = getattr(problem.reference, "for_form", None)
        object.__setattr__(form, "reference", own(form) if own else functools.partial(_reference, form))
    return form


def _is_due(spec: Tensor, options: Mapping[str, Any], inputs: Mapping[str, Tensor]) -> bool:
    return not spec.when or spec.when in inputs or is_set(options.get(spec.when))


def _dtype(spec: Tensor, options: Mapping[str, Any], inputs: Mapping[str, Tensor]) -> torch.dtype:
    source = spec.updates or spec.dtype_of
    if source in inputs:
        return inputs[source].dtype
    dtype: torch.dtype = options[source] if source else spec.dtype
    return dtype


def _reference(form: Form, *tensors: torch.Tensor) -> Any:
    assert form.declared.reference is not None
    results = as_tuple(form.call(form.declared.reference, tensors))
    if len(results) == len(form.declared.outputs):
        results = tuple(y for n, y in zip(form.declared.outputs, results, strict=True) if n in form.outputs)
    results = tuple(y for y in results if y is not None)
    return results[0] if len(results) == 1 else results


def form_of_call(problem: Problem, dtypes: Mapping[str, torch.dtype], labels: Mapping[str, str]) -> Form:
    """Returns the form of a call, from the dtypes of the inputs that it gave and its arguments' labels.

    Raises TypeError if it has none. A number that was passed for a scalar input may have any dtype here.
    """
    choices = {name: _listed(name, problem.choices[name], labels[name]) for name in problem.arguments}
    for name, spec in problem.inputs.items():
        if spec.optional:
            choices[name] = GIVEN if name in dtypes else ABSENT
        if spec.dtypes and name in dtypes:
            if dtypes[name] not in spec.dtypes:
                raise TypeError(f"{name} must be {' or '.join(map(str, spec.dtypes))}, not {dtypes[name]}")
            choices[dtype_choice(name)] = label_of(dtypes[name])
    form = problem.form(tuple(choices.items()))
    if missing := [name for name in form.inputs if name not in dtypes]:
        raise TypeError(f"{missing[0]} must be a torch, NumPy or CuPy array, not None")
    return form


def _listed(name: str, options: Mapping[str, Any], label: str) -> str:
    """Returns the label of an equal option, such as True for 1, if there is one."""
    value = option_of(name, options, label)
    return label if label in options else next((own for own, x in options.items() if x == value), label)
