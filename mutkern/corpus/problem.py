"""How a user declares a problem."""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch

from mutkern.corpus.calling import call_with
from mutkern.corpus.choices import ABSENT, GIVEN, Choices, Options, can_be_option, dtype_choice, label_of
from mutkern.corpus.domain import Dim, Tensor
from mutkern.corpus.recipe import Recipe
from mutkern.corpus.relations import legalised
from mutkern.errors import MutkernError

if TYPE_CHECKING:
    from mutkern.corpus.forms import Form

_ARITHMETIC = ("float16", "bfloat16", "float32", "float64")
_MOST_FORMS = 256  # each is compiled, to tell whether a mutant is equivalent


@dataclass(frozen=True)
class Precision:
    """The least precise arithmetic that counts as correct.

    `approximate` allows instructions that are good to a few ulp, such as `ex2.approx`.
    """

    arithmetic: str = "float32"
    _: KW_ONLY
    approximate: bool = True
    tf32: bool = False

    def __post_init__(self) -> None:
        if self.arithmetic not in _ARITHMETIC:
            raise MutkernError(f"arithmetic must be one of {', '.join(_ARITHMETIC)}; got {self.arithmetic!r}")

    @property
    def epsilon(self) -> float:
        """The relative error that one operation may make."""
        return max(torch.finfo(getattr(torch, self.arithmetic)).eps, 2.0**-10 if self.tf32 else 0.0)


@dataclass(frozen=True, init=False)
class Implementation:
    """A Python file that defines `kernel`, followed by the CUDA sources and headers that it launches.

    The further files may instead belong to a library that the first one imports, and may be Python files.

    `tunable` maps a constant or keyword argument in these files to other values with which the
    implementation is still correct, such as other tile sizes. Each becomes a control.
    """

    files: tuple[str, ...]
    tunable: Mapping[str, tuple[int, ...]]

    def __init__(
        self, launch_code: str, *sources: str, tunable: Mapping[str, Sequence[int]] | None = None
    ) -> None:
        files = (launch_code, *sources)
        if not all(isinstance(name, str) for name in files) or not launch_code.endswith(".py"):
            raise MutkernError(f"an implementation is a .py file, then the files that it uses; got {files}")
        for name, values in (tunable or {}).items():
            if not isinstance(values, Sequence) or not all(isinstance(value, int) for value in values):
                raise MutkernError(f"tunable {name} needs a tuple of integers; got {values!r}")
        object.__setattr__(self, "files", files)
        object.__setattr__(self, "tunable", {name: tuple(values) for name, values in (tunable or {}).items()})


@dataclass(frozen=True, kw_only=True)
class Problem:
    """An operator. `reference` and each `kernel` take `inputs` and return `outputs`, in order.

    The reference gets floating-point inputs as float64, on the CPU. If it is None, the first implementation
    is used as the reference. The witness search keeps the product of all dimensions at or below `max_work`.

    `arguments` gives the legal values of each parameter that is no tensor. `where` takes some dimensions,
    arguments and optional inputs by name, and tells whether they are legal together. An operator that keeps
    state may be called `max_calls` times in a row, each time on the state that the last call left.

    `capability`, such as 90, says that the implementations run only on a GPU of exactly that architecture.
    """

    name: str
    dims: Mapping[str, Dim]
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    reference: Callable[..., Any] | None
    implementations: Sequence[Implementation]
    precision: Precision = Precision()
    max_work: int = 2**22
    arguments: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    where: Callable[..., Any] | None = None
    max_calls: int = 1
    capability: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.replace("-", "_").isidentifier():
            raise MutkernError(f"a problem's name takes letters, digits, - and _; got {self.name!r}")
        for part, kind in (("dims", Dim), ("inputs", Tensor), ("outputs", Tensor)):
            table = getattr(self, part)
            if not (isinstance(table, Mapping) and _holds_only(table.values(), kind)):
                raise MutkernError(f"{part} must be a dict from names to {kind.__name__}(...), and not empty")
            if bad := [name for name in table if not (isinstance(name, str) and name.isidentifier())]:
                raise MutkernError(f"{part}: {bad[0]!r} is not a valid name")
            # A checker is handed the problem, and must not be able to change it for the next one.
            object.__setattr__(self, part, MappingProxyType(dict(table)))
        for name, tensor in (*self.inputs.items(), *self.outputs.items()):
            if unknown := [dim for dim in tensor.dims if dim not in self.dims]:
                raise MutkernError(f"the shape of {name} uses {unknown[0]}, which is not among the dims")
        if unbounded := [name for name, tensor in self.inputs.items() if tensor.values is None]:
            raise MutkernError(f"the input {unbounded[0]} needs legal values, such as Range(-1, 1)")
        if unused := [dim for dim in self.dims if not any(dim in t.dims for t in self.inputs.values())]:
            raise MutkernError(f"no input's shape uses the dimension {unused[0]}")
        listed = self.implementations
        if not (isinstance(listed, Sequence) and _holds_only(listed, Implementation)):
            raise MutkernError("implementations must be a list of Implementation(...), and not empty")
        if len({implementation.files[0] for implementation in listed}) < len(listed):
            raise MutkernError("each implementation needs launch code of its own")
        if not isinstance(self.precision, Precision):
            raise MutkernError(f"precision must be Precision(...); got {self.precision!r}")
        if not isinstance(self.max_calls, int) or self.max_calls < 1:
            raise MutkernError(f"max_calls must be a positive integer; got {self.max_calls!r}")
        if self.capability is not None and not (isinstance(self.capability, int) and self.capability >= 80):
            raise MutkernError(f"capability must be a number such as 90, for sm_90; got {self.capability!r}")
        object.__setattr__(self, "implementations", tuple(listed))
        _check_arguments(self)
        object.__setattr__(self, "arguments", MappingProxyType({n: (*v,) for n, v in self.arguments.items()}))
        _check_links(self)
        _check_functions(self)
        if (count := math.prod(map(len, self.choices.values()))) > _MOST_FORMS:
            raise MutkernError(f"the choices have {count} combinations, and the limit is {_MOST_FORMS}")
        if not all(self.form(choices).outputs for choices in self.combinations):
            raise MutkernError("at least one output must exist whatever the choices are")
        # So that a tensor's `dtype` is that of the default form.
        for part in ("inputs", "outputs"):
            usual, table = getattr(self.form(), part), dict(getattr(self, part))
            table |= {
                n: replace(table[n], dtype=t.dtype) for n, t in usual.items() if t.dtype != table[n].dtype
            }
            object.__setattr__(self, part, MappingProxyType(table))

    @functools.cached_property
    def choices(self) -> Mapping[str, Options]:
        """The options of each argument, of each optional input, and of each input with several dtypes."""
        listed = {dtype_choice(name): spec.dtypes for name, spec in self.inputs.items() if spec.dtypes}
        found = {
            name: {label_of(x): x for x in values} for name, values in (listed | dict(self.arguments)).items()
        }
        found |= {name: {GIVEN: True, ABSENT: False} for name, spec in self.inputs.items() if spec.optional}
        return MappingProxyType({name: MappingProxyType(options) for name, options in found.items()})

    @functools.cached_property
    def combinations(self) -> tuple[Choices, ...]:
        """Every way to choose: the defaults, then those that differ from them in one choice, and so on."""
        picks = itertools.product(*(enumerate(options) for options in self.choices.values()))
        ordered = sorted(picks, key=lambda pick: sum(index > 0 for index, _ in pick))
        return tuple(tuple(sorted(zip(self.choices, (x for _, x in pick), strict=True))) for pick in ordered)

    @property
    def updated(self) -> list[str]:
        """The inputs that a kernel writes to."""
        return [spec.updates for spec in self.outputs.values() if spec.updates]

    @functools.cached_property
    def _forms(self) -> dict[Choices, Form]:
        return {}

    def form(self, choices: Choices = ()) -> Form:
        """Returns the plain problem that these choices leave. Any other choice takes its first option."""
        from mutkern.corpus.forms import make_form

        if choices not in self._forms:
            self._forms[choices] = make_form(self, choices)
        return self._forms[choices]

    def allows(self, dims: Mapping[str, int]) -> bool:
        """Tells whether `where` allows these sizes. Each choice takes its first option."""
        return self.allows_with(dims, ())

    def allows_with(self, dims: Mapping[str, int], choices: Choices) -> bool:
        if self.where is None:
            return True
        known = {**dims, **self.form(choices).options}
        try:
            return bool(self.where(**{name: known[name] for name in _parameters(self.where)}))
        except ZeroDivisionError:  # as in H % G == 0, where G may be 0
            return False
        except Exception as error:
            raise MutkernError(f"{self.name}: where fails with {dict(dims)}: {error!r}") from None

    def sample(self, seed: int = 0, **dims: Any) -> list[Any]:
        """Returns uniformly random legal inputs, followed by the arguments if there are any.

        A dimension that is not given is a little over one tile. An argument may be given too, and so may
        None for an optional input, and a dtype for an input that has several.
        """
        sizes = {name: size for name, size in dims.items() if name in self.dims}
        others = ((dtype_choice(n) if n in self.inputs and x is not None else n, x) for n, x in dims.items())
        choices = tuple((name, label_of(x)) for name, x in others if name not in sizes)
        recipe = Recipe(tuple((ragged_dims(self) | sizes).items()), seed=seed, choices=choices)
        if all(label in self.choices.get(name, ()) for name, label in choices):
            recipe = legalised(self, recipe, *sizes)
        if not (recipe.is_legal(self) and sizes.items() <= set(recipe.dims)):
            raise MutkernError(f"{dims} is outside the legal domain of {self.name}")
        form = self.form(recipe.choices)
        return recipe.build(self) if form is self else form.in_full(recipe.build(self))


@functools.lru_cache(maxsize=64)
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _check_arguments(problem: Problem) -> None:
    if not isinstance(problem.arguments, Mapping):
        raise MutkernError('arguments must be a dict, such as {"causal": (False, True)}')
    for name, values in problem.arguments.items():
        if not (isinstance(name, str) and name.isidentifier()) or name in (*problem.inputs, *problem.dims):
            raise MutkernError(
                f"arguments: {name!r} is not a valid name, or is that of an input or dimension"
            )
        is_listed = isinstance(values, tuple | list | range | enum.EnumType) and len(values) > 0
        if not (is_listed and all(map(can_be_option, values))):
            raise MutkernError(
                f"the argument {name} needs a tuple of its legal values, which may be None, booleans, "
                f"numbers, strings, tuples of those, dtypes or members of an enum; got {values!r}"
            )


def _check_links(problem: Problem) -> None:
    """Checks the names by which a tensor refers to an argument, or to an input that comes before it."""
    earlier: dict[str, Tensor] = {}
    arguments = problem.arguments
    for is_input, table in ((True, problem.inputs), (False, problem.outputs)):
        for name, spec in table.items():
            for part in ("updates",) if is_input else ("dtypes", "optional", "structure"):
                if getattr(spec, part):
                    raise MutkernError(f"{name}: only an {'output' if is_input else 'input'} takes {part}")
            sources = [n for n, t in earlier.items() if not (t.optional or t.when)]
            sources += [
                n for n, values in arguments.items() if all(isinstance(x, torch.dtype) for x in values)
            ]
            if spec.dtype_of and spec.dtype_of not in sources:
                raise MutkernError(
                    f"{name}: dtype_of must name a dtype argument, or an earlier input that is never None"
                )
            if spec.when and spec.when not in (*arguments, *(n for n, t in earlier.items() if t.optional)):
                raise MutkernError(f"{name}: when must name an argument or an earlier optional input")
            if spec.when and spec.optional:
                raise MutkernError(f"{name}: an input takes either optional or when, and not both")
            if spec.updates and (spec.updates not in earlier or earlier[spec.updates].axes != spec.axes):
                raise MutkernError(f"{name}: updates must name an input of the same shape")
            earlier |= {name: spec} if is_input else {}
    if len(set(problem.updated)) < len(problem.updated):
        raise MutkernError("two outputs cannot update the same input")


def _check_functions(problem: Problem) -> None:
    try:
        if problem.reference is not None:
            signature = inspect.signature(problem.reference)

            def stand_in(*args: Any, **kwargs: Any) -> None:
                signature.bind(*args, **kwargs)

            vars(stand_in)["__signature__"] = signature
            call_with(stand_in, problem.inputs, problem.arguments)
    except TypeError:
        names = ", ".join((*problem.inputs, *problem.arguments))
        raise MutkernError(f"reference must be a function of {names}") from None
    known = [*problem.dims, *filter(str.isidentifier, problem.choices)]
    if problem.where is not None and not (
        callable(problem.where) and {*_parameters(problem.where)} <= {*known}
    ):
        raise MutkernError(f"where must be a function whose parameters are among {', '.join(known)}")


def _holds_only(items: Collection[object], kind: type) -> bool:
    return len(items) > 0 and all(isinstance(item, kind) for item in items)


def ragged_dims(problem: Problem) -> dict[str, int]:
    """Returns small sizes that are just past the edge of a tile, and that differ where that is cheap."""
    dims = problem.dims.items()
    return {
        name: dim.nearest(dim.tile + 3 + 2 * i if dim.tile else 2 + i // 2 % 2)
        for i, (name, dim) in enumerate(dims)
    }
