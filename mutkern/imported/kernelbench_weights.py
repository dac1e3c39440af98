"""Pairs a solution's weights with those of the problem's model, and gives both other values.

KernelBench builds both models from one seed. Other harnesses copy the weights, so their solutions may
initialise in any way.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

from mutkern.corpus import parameters
from mutkern.private_api import tree_leaves

Named = dict[str, torch.Tensor]


@dataclass
class Pairing:
    """How a solution gets its weights. It is stored as JSON."""

    # The solution's tensor, the model's, and whether their first two axes are swapped.
    copied: list[tuple[str, str, bool]] = field(default_factory=list)
    equal: list[tuple[str, str, bool]] = field(default_factory=list)  # such pairs that need no copy
    varied_in_model: list[str] = field(default_factory=list)
    # The solution's tensor, its initial value, its place in the order of registration or -1, and its size.
    varied: list[tuple[str, float, int, int]] = field(default_factory=list)
    lacking: list[str] = field(default_factory=list)  # varied in the model, and absent from the solution
    is_guessed: bool = False  # neither names nor values nor shapes show which weights belong together
    differs: bool = False  # some weight of the model is not among the solution's
    has_others: bool = False  # the solution has tensors that are not the model's


def tensors_of(model: torch.nn.Module) -> Named:
    """A module's parameters, buffers and plain tensors that hold real numbers, each once."""
    found = dict(model.named_parameters()) | dict(model.named_buffers())
    for prefix, module in model.named_modules():
        found |= {
            f"{prefix}.{n}".lstrip("."): x for n, x in vars(module).items() if isinstance(x, torch.Tensor)
        }
    first = {id(x): name for name, x in reversed(found.items())}
    return {n: x for n, x in found.items() if first[id(x)] == n and x.is_floating_point() and x.numel()}


@contextlib.contextmanager
def registrations(on_each: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """A context that reports each parameter and buffer as a module registers it."""

    def hook(module: object, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None:
            on_each(tensor)

    with (
        modules.register_module_parameter_registration_hook(hook),
        modules.register_module_buffer_registration_hook(hook),
    ):
        yield


def _constant(x: torch.Tensor) -> float | None:
    low, high = map(float, x.detach().aminmax())
    return low if low == high else None


def _arranged(x: torch.Tensor, is_swapped: bool) -> torch.Tensor:
    return (x.transpose(0, 1) if is_swapped else x).flatten()


def _is_same(theirs: torch.Tensor, ours: torch.Tensor) -> bool:
    """Whether a solution's tensor holds the model's values, perhaps transposed or in another dtype."""
    if theirs.numel() != ours.numel() or float(theirs.flatten()[0]) != float(
        ours.flatten()[0].to(theirs.dtype)
    ):
        return False
    is_transposed = ours.ndim > 1 and ours.shape != theirs.shape == ours.transpose(0, 1).shape
    forms = (
        _arranged(ours, is_swapped) for is_swapped in (False, True)[is_transposed : min(ours.ndim, 2) or 1]
    )
    return any(torch.equal(theirs.flatten(), form.to(theirs)) for form in forms)


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size > 1)


class _Pairs:
    """Takes pairs out of the tensors of a model and of a solution, from the most certain to the least."""

    def __init__(self, model: torch.nn.Module, solution: torch.nn.Module) -> None:
        self.ours, self.theirs = tensors_of(model), tensors_of(solution)
        self.initial = {n: c for n, x in model.named_parameters() if (c := _constant(x)) is not None}
        self.counterparts = collections.defaultdict[str, list[str]](list)
        self.pairing, self._all_ours, self._solution = Pairing(), dict(self.ours), solution

    def take(self, theirs: str, ours: str, is_swapped: bool = False) -> None:
        if not _is_same(x := self.theirs.pop(theirs), y := self._all_ours[ours]):
            self.pairing.copied.append((theirs, ours, is_swapped))
        else:
            self.pairing.equal.append((theirs, ours, not torch.equal(x.flatten(), y.flatten().to(x))))
        self.ours.pop(ours, None)
        self.counterparts[ours].append(theirs)

    def by_name(self, copies: bool) -> None:
        for name in [name for name in self.theirs if name in self.ours]:
            theirs, ours = self.theirs[name], self.ours[name]
            if _is_same(theirs, ours) or (copies and _squeezed(theirs.shape) == _squeezed(ours.shape)):
                self.take(name, name)

    def by_value(self) -> None:
        for name, x in list(self.ours.items()):
            if _constant(x) is None or "running" in name:
                alike = (n for n in self.theirs if ("running" in n) == ("running" in name))
                if twin := next((n for n in alike if _is_same(self.theirs[n], x)), None):
                    self.take(twin, name)
        # Constants cannot be told apart, and need not be: equal ones get equal values.
        for name in [name for name in self.initial if name in self.ours]:
            x = self._all_ours[name]
            same = [n for n, y in self.theirs.items() if "running" not in n and _is_same(y, x)]
            learnable = [n for n in same if isinstance(self.theirs[n], torch.nn.Parameter)]
            if found := sorted(
                learnable or same, key=lambda n: n.rpartition(".")[2] != name.rpartition(".")[2]
            ):
                self.take(found[0], name)

    def by_shape(self) -> None:
        keys: list[tuple[Callable[[torch.Tensor], object], Callable[[torch.Tensor], object]]] = [
            (lambda x: x.shape, lambda x: x.shape),
            (lambda x: _squeezed(x.shape), lambda x: _squeezed(x.shape)),
            (lambda x: x.shape, lambda x: x.transpose(0, 1).shape if x.ndim > 1 else None),
            (torch.numel, torch.numel),
        ]
        for rank, (their_key, our_key) in enumerate(keys):
            for key in dict.fromkeys(map(their_key, _learnable(self.theirs).values())):
                theirs = [n for n, x in _learnable(self.theirs).items() if their_key(x) == key]
                ours = [n for n, x in _learnable(self.ours).items() if our_key(x) == key]
                for pair in zip(theirs, ours, strict=False):
                    self.pairing.is_guessed |= rank >= 2 or max(len(theirs), len(ours)) > 1
                    self.take(*pair, is_swapped=rank == 2)
        self.pairing.is_guessed |= bool(_learnable(self.theirs) and _learnable(self.ours))

    def transpose_squares(self) -> None:
        """A solution that stores one matrix transposed does so with the square ones too.

        A layer of torch keeps its own layout, unless the solution has transposed a layer of that class.
        """
        pairing = self.pairing
        transposing = {
            self._owner(a) for a, b, swap in pairing.copied if swap and self._all_ours[b].ndim == 2
        }

        def is_transposed(theirs: str, ours: str) -> bool:
            owner, shape = self._owner(theirs), self._all_ours[ours].shape
            is_layer = owner.__module__.startswith("torch.nn.") and "container" not in owner.__module__
            return len(shape) == 2 and shape[0] == shape[1] and (owner in transposing or not is_layer)

        if transposing:
            # The same seed may have given it the same numbers, in the other order.
            alike = [(a, b, swap) for a, b, swap in pairing.equal if is_transposed(a, b) and not swap]
            pairing.copied = [(a, b, swap or is_transposed(a, b)) for a, b, swap in (*pairing.copied, *alike)]
            pairing.equal = [pair for pair in pairing.equal if pair not in alike]

    def _owner(self, theirs: str) -> type[torch.nn.Module]:
        return type(self._solution.get_submodule(theirs.rpartition(".")[0]))


def _learnable(named: Named) -> Named:
    return {name: x for name, x in named.items() if isinstance(x, torch.nn.Parameter)}


def pair(
    model: torch.nn.Module, solution: torch.nn.Module, order: list[torch.Tensor], copies: bool
) -> Pairing:
    """Pairs two modules that were built from one seed. `order` has the solution's tensors as registered."""
    pairs, own = _Pairs(model, solution), tensors_of(solution)
    pairs.by_name(copies)
    pairs.by_value()
    if copies:
        pairs.by_shape()
        pairs.transpose_squares()
    places, pairing = {id(x): place for place, x in enumerate(order)}, pairs.pairing
    pairing.differs, pairing.has_others = bool(_learnable(pairs.ours)), bool(pairs.theirs)
    for name, initial in pairs.initial.items():
        count = model.get_parameter(name).numel()
        if found := pairs.counterparts[name]:
            pairing.varied += [(theirs, initial, places.get(id(own[theirs]), -1), count) for theirs in found]
        # It may have become a Python number, or have gone into a tensor that was not recognised.
        elif count == 1 or any(x.numel() >= count and "running" not in n for n, x in pairs.theirs.items()):
            continue
        else:
            pairing.lacking.append(name)
        pairing.varied_in_model.append(name)
    return pairing


def copy_weights(model: torch.nn.Module, solution: torch.nn.Module, copied: Sequence[Sequence[Any]]) -> None:
    ours, theirs = tensors_of(model), tensors_of(solution)
    for their_name, our_name, is_swapped in copied:
        if (x := theirs.get(their_name)) is not None and x.numel() == ours[our_name].numel():
            values = _arranged(ours[our_name], is_swapped).view(x.shape).to(x)
            if not torch.equal(x, values):  # one that is expanded cannot be written to
                x.detach().copy_(values)


def vary(named: Named, initial: Mapping[str, float], kind: str) -> None:
    for name, value in initial.items():
        if name in named:
            named[name].detach().copy_(parameters.values(kind, value, named[name].shape))


def vary_model(model: torch.nn.Module, names: Sequence[str], kind: str) -> None:
    named: Named = {name: model.get_parameter(name) for name in names}
    vary(named, {name: float(x.detach().flatten()[0]) for name, x in named.items()}, kind)


class _BeforeEachRead(TorchFunctionMode):
    """Gives parameters their values while a module is built, as it may derive other tensors from them."""

    def __init__(self, initial_by_place: Mapping[int, float], kind: str) -> None:
        super().__init__()
        self._by_place, self._kind = initial_by_place, kind
        self._order, self._initial = list[torch.Tensor](), dict[int, float]()

    def note(self, tensor: torch.Tensor) -> None:
        if len(self._order) in self._by_place:
            self._initial[id(tensor)] = self._by_place[len(self._order)]
        self._order.append(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tree_leaves((args, kwargs)):
            if id(x) in self._initial:
                x.detach().copy_(parameters.values(self._kind, self._initial[id(x)], x.shape))
        return func(*args, **(kwargs or {}))


def build_varied(build: Callable[[], torch.nn.Module], pairing: Pairing, kind: str) -> torch.nn.Module:
    """Builds a solution as if its constant parameters started with the values of this kind."""
    mode = _BeforeEachRead({place: value for _, value, place, _ in pairing.varied}, kind)
    with registrations(mode.note), mode:
        return build()
