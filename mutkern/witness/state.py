"""What the controller knows of one problem's mutants, from its stored witnesses and from searches."""

import collections
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mutkern import cache
from mutkern.corpus.edges import ragged
from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.recipe import SCHEDULES, Recipe
from mutkern.device import Target
from mutkern.files import file_digest
from mutkern.model import Reason, Status, status_of
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import LARGE_OFFSETS, SECOND_STREAM
from mutkern.report.schema import TestWitness
from mutkern.witness.candidates import huge_stride_inputs
from mutkern.witness.context import ProblemContext
from mutkern.witness.judge import Judgement
from mutkern.witness.search import Search
from mutkern.witness.store import Record, Store
from mutkern.words import same_code_as
from mutkern.workers.pool import Pool

_NEEDS_LARGE_OFFSETS = "it needs a GPU: `mutkern witness` has yet to try offsets past 2^31 on one"


@dataclass(frozen=True, slots=True)
class Classification:
    """What the judge says of a variant. Without a `reason`, it counts as a fault or as a control."""

    mutant: Mutant
    reason: Reason | None = None
    detail: str = ""  # a sentence for people
    witness: Recipe | None = None
    judgement: Judgement | None = None
    tried: int = 0  # the most inputs that a search on one device has tried
    changes_bits: bool = False
    duplicate_of: str | None = None
    code: str = ""  # equal for duplicates. It is set only where another shard may have one
    discarded: int = 0  # how many of the inputs `tried` could not tell right from wrong
    variation: TestWitness | None = None  # a library's witness

    @property
    def status(self) -> Status:
        return status_of(self.mutant.benign, self.reason, None)


class ProblemState:
    """One problem on one device. It is given all mutants, since the noise must not depend on a selection."""

    def __init__(self, loaded: LoadedProblem, mutants: Sequence[Mutant], target: Target, pool: Pool) -> None:
        self.loaded, self.mutants, self.pool = loaded, mutants, pool
        digest = cache.digest(loaded.digest, [original.sources for original in loaded.originals])
        calibrators = tuple(mutant.program for mutant in mutants if mutant.calibrates)
        self.context = ProblemContext(loaded.folder, digest, calibrators, target, loaded.attached)
        self.store = Store(loaded)
        self.obstacle = target.lacks(loaded.problem.capability)  # why none of its kernels can run here

    @property
    def digests(self) -> tuple[str, str]:
        """The digests of the problem with its originals, and of its stored witnesses."""
        return self.context.digest, file_digest(self.store.path)

    def skipped(self, mutant: Mutant) -> Classification | None:
        if self.obstacle:
            return Classification(mutant, Reason.NEEDS_GPU, self.obstacle)
        return skipped(mutant, self.context.target)

    def replays(self, mutants: Sequence[Mutant]) -> list[tuple[Mutant, list[Recipe]]]:
        """Pairs each mutant that has inputs to replay with those, in the best order for the workers."""
        inputs = functools.cache(self._inputs_to_replay)  # many mutants have the same witnesses
        pairs = [(m, recipes) for m in mutants if (recipes := inputs(self.store.get(m).witnesses, m.benign))]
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

    def _inputs_to_replay(self, witnesses: tuple[Recipe, ...], is_control: bool) -> list[Recipe]:
        stored = [recipe for recipe in witnesses if not recipe.needs_gpu]
        # Which schedule exposes a race differs between devices, and on a GPU between runs.
        rescheduled = (replace(recipe, schedule=schedule) for recipe in stored for schedule in SCHEDULES)
        # A control's search may have run with another compiler, so it gets one input here too.
        ordinary = [ragged(self.loaded.problem)] if is_control else []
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
            searches.setdefault(self.context.target.device, Search())  # marks this device as having a witness
        self.store.put(mutant, Record(record.sources, witnesses, searches))

    def classified(
        self, mutant: Mutant, witness: Recipe | None = None, judgement: Judgement | None = None
    ) -> Classification:
        record = self.store.get(mutant)
        searches = record.searches.values()
        tried, discarded = max(((search.tried, search.discarded) for search in searches), default=(0, 0))
        changes_bits = any(search.changes_bits for search in searches)
        if judgement is not None and witness is not None:
            severity = max([judgement.severity, *(search.severity for search in searches)])
            judgement = replace(judgement, severity=severity)
            reason = Reason.CONTROL_IS_WRONG if mutant.benign else None
            return Classification(
                mutant, reason, "", witness, judgement, tried, changes_bits, discarded=discarded
            )
        reason, detail = self._why_unproved(mutant, tried, discarded)
        return Classification(
            mutant, reason, detail, tried=tried, changes_bits=changes_bits, discarded=discarded
        )

    def _why_unproved(self, mutant: Mutant, tried: int, discarded: int) -> tuple[Reason | None, str]:
        record = self.store.get(mutant)
        needs = [recipe.needs_gpu for recipe in record.witnesses if recipe.needs_gpu]
        if needs and self.context.target.device != "cuda":
            return Reason.NEEDS_GPU, f"it needs a GPU: its witness has {needs[0]}"
        if record.witnesses:
            return Reason.WITNESS_NOT_REPRODUCED, "its witness does not show it wrong on this device"
        if mutant.needs == LARGE_OFFSETS and "cuda" not in record.searches:
            return Reason.NEEDS_GPU, _NEEDS_LARGE_OFFSETS
        if mutant.benign:
            return None, ""
        if any(search.stray_access for search in record.searches.values()):
            return Reason.STRAY_ACCESS_ONLY, "it goes out of bounds, but no output ever showed it"
        return Reason.NO_WITNESS, f"no witness in {tried} inputs" + f", {discarded} of them discarded" * (
            discarded > 0
        )


def skipped(mutant: Mutant, target: Target) -> Classification | None:
    """Classifies a mutant that is not to be run on this device at all. Returns None for any other."""
    if mutant.needs == SECOND_STREAM and target.device != "cuda":
        return Classification(mutant, Reason.NEEDS_GPU, "it needs a GPU: it launches on a second stream")
    if mutant.silenced:
        return Classification(mutant, Reason.SILENCED, f"silenced by a comment: {mutant.silenced}")
    return None


def same_code(mutant: Mutant, other: Mutant | None) -> Classification:
    """Classifies a mutant that compiles to the same code as another one, or else as the original."""
    if other is None:
        return Classification(mutant, Reason.SAME_AS_ORIGINAL, same_code_as("the original"))
    return Classification(mutant, Reason.SAME_AS_VARIANT, same_code_as(other.id), duplicate_of=other.id)
