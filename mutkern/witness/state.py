"""The controller's side of this stage: what is known of one problem's mutants."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mutkern import cache
from mutkern.corpus.edges import ragged
from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.recipe import SCHEDULES, Recipe
from mutkern.device import Target
from mutkern.files import file_digest
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import LARGE_OFFSETS, SECOND_STREAM
from mutkern.witness.candidates import huge_stride_inputs
from mutkern.witness.context import ProblemContext
from mutkern.witness.judge import Judgement
from mutkern.witness.search import Search
from mutkern.witness.store import Record, Store
from mutkern.workers.pool import Pool

_NEEDS_LARGE_OFFSETS = "it needs a GPU: `mutkern witness` has yet to try offsets past 2^31 on one"


@dataclass(frozen=True, slots=True)
class Classification:
    """`status` is fault, control or convicted, or one of the report's reasons to leave a mutant out."""

    mutant: Mutant
    status: str
    reason: str = ""
    witness: Recipe | None = None
    judgement: Judgement | None = None
    tried: int = 0  # the most inputs that a search on one device has tried
    changes_bits: bool = False


class ProblemState:
    """`mutants` is all of them, whichever are then examined: the noise must not depend on a selection."""

    def __init__(self, loaded: LoadedProblem, mutants: Sequence[Mutant], target: Target, pool: Pool) -> None:
        self.loaded, self.mutants, self.pool = loaded, mutants, pool
        digest = cache.digest(loaded.digest, [original.sources for original in loaded.originals])
        calibrators = tuple(mutant.program for mutant in mutants if mutant.calibrates)
        self.context = ProblemContext(loaded.folder, digest, calibrators, target, loaded.attached)
        self.store = Store(loaded)

    @property
    def digests(self) -> tuple[str, str]:
        """Of the problem with its originals, and of its stored witnesses."""
        return self.context.digest, file_digest(self.store.path)

    def replays(self, mutants: Sequence[Mutant]) -> list[tuple[Mutant, list[Recipe]]]:
        """Each mutant that has inputs to replay, with those."""
        pairs = [(mutant, recipes) for mutant in mutants if (recipes := self._inputs_to_replay(mutant))]
        by_input = collections.defaultdict(list)
        for mutant, recipes in pairs:
            if not mutant.calibrates:
                by_input[recipes[0]].append((mutant, recipes))
        # Calibrators first, then the inputs in turn, so that workers do not all compile the same
        # controls or measure the same noise at once.
        in_turn = (pair for turn in itertools.zip_longest(*by_input.values()) for pair in turn if pair)
        return [*(pair for pair in pairs if pair[0].calibrates), *in_turn]

    def huge_stride_inputs(self, mutant: Mutant, is_unsearched: bool) -> list[Recipe]:
        stored = [recipe for recipe in self.store.get(mutant).witnesses if recipe.needs_gpu]
        is_due = is_unsearched and mutant.needs == LARGE_OFFSETS
        return [*stored, *(huge_stride_inputs(self.loaded.problem) if is_due else ())]

    def _inputs_to_replay(self, mutant: Mutant) -> list[Recipe]:
        stored = [recipe for recipe in self.store.get(mutant).witnesses if not recipe.needs_gpu]
        # Which schedule exposes a race differs between devices, and on a GPU between runs.
        rescheduled = (replace(recipe, schedule=schedule) for recipe in stored for schedule in SCHEDULES)
        # A control's search may have run with another compiler, so it gets one input here too.
        ordinary = [ragged(self.loaded.problem)] if mutant.benign else []
        return list(dict.fromkeys((*stored, *rescheduled, *ordinary)))

    def search_state(self, mutant: Mutant) -> Search:
        return self.store.get(mutant).searches.get(self.context.target.device, Search())

    def remember(
        self, mutant: Mutant, found: tuple[Recipe, ...], searches: dict[str, Search] | None = None
    ) -> None:
        record = self.store.get(mutant)
        # A search here means that the old witnesses failed here. They may still serve another device.
        devices_with_witness = record.searches.keys() - (searches or {}).keys()
        witnesses = tuple(dict.fromkeys((*(record.witnesses if devices_with_witness else ()), *found)))
        searches = {**record.searches, **(searches or {})}
        if not searches or not set(found) <= set(record.witnesses):
            searches.setdefault(self.context.target.device, Search())  # so that this device vouches for it
        self.store.put(mutant, Record(record.sources, witnesses, searches))

    def classified(
        self, mutant: Mutant, witness: Recipe | None = None, judgement: Judgement | None = None
    ) -> Classification:
        record = self.store.get(mutant)
        searches = record.searches.values()
        tried = max((search.tried for search in searches), default=0)
        classified = Classification(
            mutant, "control", tried=tried, changes_bits=any(s.changes_bits for s in searches)
        )
        if witness is not None:
            assert judgement is not None
            judgement = replace(
                judgement, severity=max([judgement.severity, *(s.severity for s in searches)])
            )
            return replace(
                classified,
                status="convicted" if mutant.benign else "fault",
                witness=witness,
                judgement=judgement,
            )
        if self.context.target.device != "cuda" and (
            why := next(filter(None, (r.needs_gpu for r in record.witnesses)), "")
        ):
            return replace(classified, status="skipped", reason=f"it needs a GPU: its witness has {why}")
        if mutant.needs == LARGE_OFFSETS and "cuda" not in record.searches and not record.witnesses:
            return replace(classified, status="skipped", reason=_NEEDS_LARGE_OFFSETS)
        if record.witnesses:
            status = "convicted" if mutant.benign else "undecided"
            return replace(
                classified, status=status, reason="its witness does not show it wrong on this device"
            )
        if mutant.benign:
            return classified
        if any(search.stray_access for search in searches):
            return replace(
                classified, status="latent", reason="it goes out of bounds, but no output ever showed it"
            )
        return replace(classified, status="undecided", reason=f"no witness in {tried} inputs")


def why_skipped(mutant: Mutant, target: Target) -> str:
    if mutant.needs == SECOND_STREAM and target.device != "cuda":
        return "it needs a GPU: it launches on a second stream"
    return mutant.silenced and f"silenced by a comment: {mutant.silenced}"
