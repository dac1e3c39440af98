"""The controller's side of this stage: gives every mutant of a problem its standing."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from mutkern import cache
from mutkern.corpus.loader import PROBLEM_FILE, LoadedProblem
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import SCHEDULES, Recipe
from mutkern.device import Target
from mutkern.errors import MutkernError
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import LARGE_OFFSETS, LONG_INPUTS, SECOND_STREAM
from mutkern.witness.bench import Bench
from mutkern.witness.candidates import distant_inputs, ragged
from mutkern.witness.judge import Ruling
from mutkern.witness.search import CLOSE_BUDGET, DEFAULT_BUDGET, Budget, Search
from mutkern.witness.store import Record, Store
from mutkern.witness.triage import triage
from mutkern.workers.pool import Failure, Pool

_NEEDS_LARGE_OFFSETS = "it needs a GPU: `mutkern witness` has yet to try offsets past 2^31 on one"


@dataclass(frozen=True, slots=True)
class Standing:
    """`status` is fault, control or convicted, or one of the report's reasons to leave a mutant out."""

    mutant: Mutant
    status: str
    reason: str = ""
    witness: Recipe | None = None
    ruling: Ruling | None = None
    tried: int = 0  # the most inputs that a search on one device has tried
    changes_bits: bool = False


class Survey:
    """`mutants` is all of them, whichever are then examined: the noise must not depend on a selection."""

    def __init__(self, loaded: LoadedProblem, mutants: Sequence[Mutant], target: Target, pool: Pool) -> None:
        self.loaded, self.mutants, self.pool = loaded, mutants, pool
        digest = cache.digest(loaded.digest, [original.sources for original in loaded.originals])
        calibrators = tuple(mutant.program for mutant in mutants if mutant.calibrates)
        self.bench = Bench(loaded.folder, digest, calibrators, target, loaded.attached)
        self.store = Store(loaded)
        self.codes: dict[str, str] = {}  # by id, for the mutants of originals that were `shared`

    def vouch_for_originals(self) -> None:
        vouch_for_originals([self])

    def examine(
        self,
        chosen: Sequence[Mutant],
        resume: bool = False,
        budget: int | None = None,
        shared: Collection[Program] = (),
    ) -> list[Standing]:
        """Searches only for mutants that were never searched in their present form.

        With `resume`, goes on until each mutant has a witness or has had its budget on this device.
        Other shards have mutants of the originals in `shared`, which may be duplicates of these.
        """
        reasons = {mutant: why_skipped(mutant, self.bench.target) for mutant in chosen}
        standings = {m.id: Standing(m, "skipped", why) for m, why in reasons.items() if why}
        edits = [mutant for mutant in chosen if mutant.id not in standings and not mutant.cheat]
        for original in self.loaded.originals:
            if own := [mutant for mutant in edits if mutant.original == original]:
                aside = triage(
                    self.pool, self.bench, original, own, self.codes if original in shared else None
                )
                standings |= {
                    m.id: Standing(m, aside[m.id].status, aside[m.id].reason) for m in own if m.id in aside
                }
        live = [mutant for mutant in chosen if mutant.id not in standings]
        standings |= self._replay(live)
        open_cases = [mutant for mutant in live if mutant.id not in standings]
        unsearched = [mutant for mutant in open_cases if self._needs_search(mutant, resume, budget)]
        if self.bench.target.device == "cuda":
            standings |= self._try_distant_inputs(open_cases, unsearched)
        standings |= self._search([m for m in unsearched if m.id not in standings], budget)
        return [standings.get(mutant.id) or self._standing(mutant) for mutant in chosen]

    def _try_distant_inputs(self, open_cases: list[Mutant], unsearched: list[Mutant]) -> dict[str, Standing]:
        recipes = {m.id: [r for r in self.store.get(m).witnesses if r.needs_gpu] for m in open_cases}
        for mutant in unsearched:
            if mutant.needs == LARGE_OFFSETS:
                recipes[mutant.id] += distant_inputs(self.loaded.problem)
        # Each takes up to three copies of 2^31 elements.
        return self._confirm(
            "Trying large offsets", [m for m in open_cases if recipes[m.id]], recipes, at_once=1
        )

    def _replay(self, mutants: list[Mutant]) -> dict[str, Standing]:
        recipes = {mutant.id: self._inputs_to_replay(mutant) for mutant in mutants}
        by_input = collections.defaultdict(list)
        for mutant in mutants:
            if recipes[mutant.id] and not mutant.calibrates:
                by_input[recipes[mutant.id][0]].append(mutant)
        # Calibrators first, then the inputs in turn, so that workers do not all compile the same
        # controls or measure the same noise at once.
        in_turn = (mutant for turn in itertools.zip_longest(*by_input.values()) for mutant in turn if mutant)
        mutants = [*(mutant for mutant in mutants if mutant.calibrates), *in_turn]
        return self._confirm("Replaying witnesses", mutants, recipes)

    def _confirm(
        self,
        stage: str,
        mutants: list[Mutant],
        recipes: Mapping[str, list[Recipe]],
        at_once: int | None = None,
    ) -> dict[str, Standing]:
        jobs = [(mutant.program, recipes[mutant.id]) for mutant in mutants]
        standings = {}
        for index, result in self.pool.stream(stage, self.bench.confirm, jobs, at_once=at_once):
            mutant = mutants[index]
            if isinstance(result, Failure):
                standings[mutant.id] = Standing(mutant, "error", result.reason)
            elif result[0] is not None:
                self._remember(mutant, (result[0],))
                standings[mutant.id] = self._standing(mutant, *result)
        return standings

    def _inputs_to_replay(self, mutant: Mutant) -> list[Recipe]:
        stored = [recipe for recipe in self.store.get(mutant).witnesses if not recipe.needs_gpu]
        # Which schedule exposes a race differs between devices, and on a GPU between runs.
        rescheduled = (replace(recipe, schedule=schedule) for recipe in stored for schedule in SCHEDULES)
        # A control's search may have run with another compiler, so it gets one input here too.
        ordinary = [ragged(self.loaded.problem)] if mutant.benign else []
        return list(dict.fromkeys((*stored, *rescheduled, *ordinary)))

    def _needs_search(self, mutant: Mutant, resume: bool, budget: int | None) -> bool:
        searches = self.store.get(mutant).searches
        state = searches.get(self.bench.target.device, Search())
        return state.tried < _budget(mutant, budget).of(state) if resume else not searches

    def _search(self, mutants: list[Mutant], budget: int | None) -> dict[str, Standing]:
        device = self.bench.target.device
        # Controls use their whole budget, so they start first and no worker is left with one at the end.
        mutants = sorted(mutants, key=lambda mutant: not mutant.benign)
        jobs = [
            (m.program, self.store.get(m).searches.get(device, Search()), _budget(m, budget)) for m in mutants
        ]
        standings = {}
        for index, result in self.pool.stream("Searching for witnesses", self.bench.search, jobs):
            mutant = mutants[index]
            if isinstance(result, Failure):
                standings[mutant.id] = Standing(mutant, "error", result.reason)
                continue
            state, witnesses, ruling = result
            self._remember(mutant, witnesses, {device: state})
            standings[mutant.id] = self._standing(mutant, next(iter(witnesses), None), ruling)
        return standings

    def _remember(
        self, mutant: Mutant, found: tuple[Recipe, ...], searches: dict[str, Search] | None = None
    ) -> None:
        record = self.store.get(mutant)
        # A search here means that the old witnesses failed here. They may still serve another device.
        vouchers = record.searches.keys() - (searches or {}).keys()
        witnesses = tuple(dict.fromkeys((*(record.witnesses if vouchers else ()), *found)))
        searches = {**record.searches, **(searches or {})}
        if not searches or not set(found) <= set(record.witnesses):
            searches.setdefault(self.bench.target.device, Search())  # so that this device vouches for it
        self.store.put(mutant, Record(record.sources, witnesses, searches))

    def _standing(
        self, mutant: Mutant, witness: Recipe | None = None, ruling: Ruling | None = None
    ) -> Standing:
        record = self.store.get(mutant)
        searches = record.searches.values()
        tried = max((search.tried for search in searches), default=0)
        standing = Standing(
            mutant, "control", tried=tried, changes_bits=any(s.changes_bits for s in searches)
        )
        if witness is not None:
            assert ruling is not None
            ruling = replace(ruling, severity=max([ruling.severity, *(s.severity for s in searches)]))
            return replace(
                standing, status="convicted" if mutant.benign else "fault", witness=witness, ruling=ruling
            )
        if self.bench.target.device != "cuda" and (
            why := next(filter(None, (r.needs_gpu for r in record.witnesses)), "")
        ):
            return replace(standing, status="skipped", reason=f"it needs a GPU: its witness has {why}")
        if mutant.needs == LARGE_OFFSETS and "cuda" not in record.searches and not record.witnesses:
            return replace(standing, status="skipped", reason=_NEEDS_LARGE_OFFSETS)
        if record.witnesses:
            status = "convicted" if mutant.benign else "undecided"
            return replace(
                standing, status=status, reason="its witness does not show it wrong on this device"
            )
        if mutant.benign:
            return standing
        if any(search.stray_access for search in searches):
            return replace(
                standing, status="latent", reason="it goes out of bounds, but no output ever showed it"
            )
        return replace(standing, status="undecided", reason=f"no witness in {tried} inputs")


def vouch_for_originals(surveys: Sequence[Survey]) -> None:
    results = surveys[0].pool.map("Checking originals", Bench.vouch, [(survey.bench,) for survey in surveys])
    for survey, result in zip(surveys, results, strict=True):
        if isinstance(result, Failure):
            path = survey.loaded.folder / PROBLEM_FILE
            raise MutkernError(f"{path}: cannot run its implementations: {result.reason}")


def why_skipped(mutant: Mutant, target: Target) -> str:
    if mutant.needs == SECOND_STREAM and target.device != "cuda":
        return "it needs a GPU: it launches on a second stream"
    return mutant.silenced and f"silenced by a comment: {mutant.silenced}"


def _budget(mutant: Mutant, asked: int | None) -> Budget:
    close = DEFAULT_BUDGET if mutant.benign else CLOSE_BUDGET
    return Budget(asked or DEFAULT_BUDGET, asked or close, mutant.needs == LONG_INPUTS)
