"""Chooses the fewest changes to one test function that detect its share of the missed faults."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mutkern.audit.events import Compared
from mutkern.model import ChangeKind
from mutkern.mutate.mutants import Mutant
from mutkern.subjects.library.variations.evidence import Evidence
from mutkern.subjects.library.variations.model import Change, Variation
from mutkern.subjects.library.variations.runs import ROOM, VariationRuns, safe_factor
from mutkern.subjects.library.variations.starting_cases import Family
from mutkern.subjects.library.variations.writer import Call, Plan, by_path, tolerance_cells, write

# In lines of the patch. A row costs a little less than a call, and more with each case that it adds.
_CALL, _ROW, _CASE, _PARAMETER, _FACTOR = 1.5, 1.0, 0.05, 1.0, 0.4
_GUARD = 12.0
_MOST_CASES_A_ROW = 6
_GROUNDWORK = (ChangeKind.CONSTANT, ChangeKind.GRADIENT)


@dataclass(frozen=True)
class Option:
    """A call or a row that could be added, with the faults that it detects."""

    call: Call
    table: tuple[str, ...] | None  # None for a call
    cost: float
    faults: frozenset[Mutant]


@dataclass
class Allowed:
    """What may be done to a test function. A proof that fails takes something away."""

    rows: bool
    tolerance: bool
    all_cases: bool
    banned: set[Variation] = field(default_factory=set)


class FunctionChanges:
    """Changes that apply to all cases are allowed only if the audit runs all cases, and so can prove them."""

    def __init__(
        self,
        family: Family,
        runs: VariationRuns,
        evidence: Mapping[Mutant, Sequence[Evidence]],
        witnesses: Mapping[Mutant, Evidence],
        is_whole: bool,
    ) -> None:
        self._family, self._runs, self.function = family, runs, family.starts[0].function
        self.name, self.allowed = (
            family.starts[0].name.partition("[")[0],
            Allowed(is_whole, is_whole, is_whole),
        )
        self._found: dict[Variation, dict[Mutant, Evidence]] = collections.defaultdict(dict)
        for mutant, own in evidence.items():
            for found in (e for e in own if e.is_detected and e.variation.case.function is self.function):
                self._found[found.variation][mutant] = found
        own = [w for w in witnesses.values() if w.is_detected and w.variation.case.function is self.function]
        self._wanted = {change.argument for witness in own for change in witness.variation.changes}
        self._comparisons: dict[bool, Mapping[str, Sequence[Compared]]] = {}

    def plan(self) -> tuple[Plan, set[Mutant]]:
        """The changes for all cases, and the faults that those detect."""
        extra = self._family.starts[0].extra.values()
        permanent = [
            p for p in extra if p.for_all_cases and p.name in self._wanted and self.allowed.all_cases
        ]
        plan = Plan(self.function, for_all_cases=permanent)
        free = {v: found for v, found in self._found.items() if not self._rest(v, plan) and v.slack == 1}
        plan.tightened = self._tightened(plan, free) if self.allowed.tolerance else None
        factors = {variation: self._factor_of(variation, plan) for variation in free}
        # A case that fails as it is has only drawn luckier numbers.
        free = {v: own for v, own in free.items() if factors[v] < 1 or (v.changes and permanent)}
        return plan, {
            m for v, own in free.items() for m, found in own.items() if found.is_detected_at(factors[v])
        }

    def _rest(self, variation: Variation, plan: Plan) -> tuple[Change, ...]:
        """Its changes, without those for all cases and the groundwork that no witness needs."""
        permanent = {parameter.name for parameter in plan.for_all_cases}
        needed = (c for c in variation.changes if c.kind not in _GROUNDWORK or c.argument in self._wanted)
        return tuple(change for change in needed if change.argument not in permanent)

    def _tightened(self, plan: Plan, free: Mapping[Variation, Mapping[Mutant, Evidence]]) -> Call | None:
        options = []
        for variation, found in free.items():
            is_written = self.function.tolerance_sites or tolerance_cells(variation)
            if is_written and (tighter := [e.tighter for e in found.values() if e.tighter]):
                safe = max(self._runs.safe_factor(variation), self._safe_in_all_cases(variation, plan))
                usable = [factor for factor in tighter if factor * 1.001 >= safe]
                options += [(len(usable), Call(variation, min(usable)))] if usable else []
        return max(options, key=lambda option: option[0])[1] if options else None

    def _safe_in_all_cases(self, variation: Variation, plan: Plan) -> float:
        if (key := bool(plan.for_all_cases)) not in self._comparisons:
            texts = by_path(write([plan], with_probes=True))
            trial = self._runs.edited_trial(None, texts, [case.name for case in self._family.cases])
            self._comparisons[key] = self._runs.on_original("Measuring tolerances", trial).by_scope(Compared)
        cases = (c for c in self._family.cases if self._shares_tolerances(Variation(c), variation))
        comparisons = [found for case in cases for found in self._comparisons[key].get(case.name, ())]
        return safe_factor(comparisons, self.function.may_use_tf32)

    def _shares_tolerances(self, one: Variation, other: Variation) -> bool:
        names = self.function.tolerance_parameters
        return bool(self.function.tolerance_sites) or all(
            one.arguments[n] == other.arguments[n] for n in names
        )

    def _factor_of(self, variation: Variation, plan: Plan) -> float:
        """The factor that its tolerances get without asking."""
        is_shared = plan.tightened and self._shares_tolerances(variation, plan.tightened.variation)
        return plan.tightened.factor if plan.tightened and is_shared else 1.0

    def options(self, plan: Plan) -> Iterator[Option]:
        for variation, found in self._found.items():
            if variation in self.allowed.banned or not self._has_room(variation):
                continue
            short, given = (
                replace(variation, changes=self._rest(variation, plan)),
                self._factor_of(variation, plan),
            )
            slack, fits = (
                variation.slack,
                self._runs.safe_factor(variation) * variation.slack <= given * 1.001,
            )
            extra = len({change.argument for change in short.changes} & variation.case.extra.keys())
            for factor in sorted(
                {given if fits else slack, *(e.tighter * slack for e in found.values() if e.tighter)}
            ):
                faults = frozenset(
                    m for m, evidence in found.items() if evidence.is_detected_at(factor / slack)
                )
                cost = (
                    _CALL
                    + _PARAMETER * extra
                    + _FACTOR * (factor != given)
                    + _GUARD * short.is_guarded
                    + 0.01 * len(short.changes)
                )
                yield Option(Call(short, factor, variation), None, cost, faults)
                for table, cases in self._tables(short) if factor == given else ():
                    yield Option(Call(short, factor, variation), table, _ROW + _CASE * cases, faults)

    def _has_room(self, variation: Variation) -> bool:
        measured = self._runs.measured
        return measured[variation].needed <= max(ROOM, measured[Variation(variation.case)].needed)

    def _tables(self, variation: Variation) -> Iterator[tuple[tuple[str, ...], int]]:
        """The `parametrize` that has all the changed arguments, and the cases that one more row would add."""
        changed, cases = {change.argument for change in variation.changes}, self._family.cases
        for names in self.function.tables if changed and self.allowed.rows else ():
            if changed <= {*names} <= variation.arguments.keys():
                rows = {tuple(case.arguments[name] for name in names) for case in cases}
                if (added := len(cases) // len(rows)) <= _MOST_CASES_A_ROW:
                    yield names, added
