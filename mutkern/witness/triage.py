"""Finds the mutants that are not worth running: unviable, equivalent to the original, or duplicates."""

import collections
from collections.abc import Collection, Mapping, Sequence

from mutkern import cache
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.errors import MutkernError
from mutkern.model import Reason
from mutkern.mutate.mutants import Mutant
from mutkern.witness.context import ProblemContext, contained
from mutkern.witness.fingerprints import Fingerprint
from mutkern.witness.state import Classification, same_code
from mutkern.workers.pool import Failure, Pool

_LARGEST_BATCH = 16
_Batch = list[Mutant | None]  # None is the original


class Triage:
    """Groups one original's mutants by their compiled code.

    The code depends on the input, so each mutant is compiled for several inputs, the probes, until it differs
    from all others. With `keeps_codes` it is compiled for all of them, to find duplicates in other shards.
    """

    def __init__(self, context: ProblemContext, mutants: Sequence[Mutant], keeps_codes: bool) -> None:
        self.context, self.original, self._keeps_codes = context, mutants[0].original, keeps_codes
        ranked: list[Mutant | None] = [None, *sorted(mutants, key=rank_among_duplicates)]
        self._groups = {f"{mutants[0].problem} {self.original.name}": ranked}
        self._failed: dict[str, Classification] = {}
        self.uncompiled: set[Mutant] = set()

    def keep_only(self, functions: Collection[str], unreached_lines: Collection[int]) -> None:
        """Leaves out the mutants of other device functions. Equal code would say nothing about those."""
        ((code, group),) = self._groups.items()
        self.uncompiled = {
            m for m in group if m and m.language != "python" and m.function not in {"", *functions}
        }
        if self.original.is_solution:
            own = (m for m in group if m and m.file == self.original.own_file)
            self.uncompiled = {m for m in self.uncompiled if m.language == "cuda"}
            self.uncompiled |= {m for m in own if m.line in unreached_lines}
            why = "the solution never launches or calls this function"
            self._failed |= {m.id: Classification(m, Reason.UNREACHED, why) for m in self.uncompiled}
        self._groups = {code: [mutant for mutant in group if mutant not in self.uncompiled]}

    def give_up(self, reason: str) -> None:
        """The original cannot be compiled. That ends the audit, unless it is a KernelBench solution."""
        if not self.original.is_solution:
            raise MutkernError(f"{self.original.path}: cannot compile it: {reason}")
        why = f"cannot compile {self.original.title}: {reason}"
        mutants = (mutant for group in self._groups.values() for mutant in group if mutant)
        self._failed |= {mutant.id: Classification(mutant, Reason.NOT_JUDGED, why) for mutant in mutants}
        self._groups = {}

    def batches(self, size: int) -> list[_Batch]:
        """Splits up the variants that no probe has yet told from all others."""
        variants = [mutant for group in self._groups.values() for mutant in group]
        # Neighbours in a batch should want the same headers.
        variants.sort(key=lambda m: [word in (m.edit[2] if m else "") for word in ("__half", "bfloat16")])
        return [variants[start : start + size] for start in range(0, len(variants), size)]

    def refine(self, prints: Mapping[Mutant | None, Fingerprint | Failure], is_first: bool) -> None:
        refined = collections.defaultdict(list)
        for code, group in self._groups.items():
            for mutant in group:
                found = prints[mutant]
                if isinstance(found, Fingerprint) and not (is_first and found.unviable):
                    refined[cache.digest(code, found.digest)[:24]].append(mutant)
                    continue
                reason = found.reason if isinstance(found, Failure) else found.unviable
                if mutant is None:
                    self.give_up(reason)
                    return
                why = Reason.NOT_JUDGED if isinstance(found, Failure) else Reason.CANNOT_RUN
                self._failed[mutant.id] = Classification(mutant, why, reason)
        self._groups = {code: group for code, group in refined.items() if len(group) > 1 or self._keeps_codes}

    @property
    def set_aside(self) -> dict[str, Classification]:
        results = dict(self._failed)
        for first, *others in self._groups.values():
            results |= {mutant.id: same_code(mutant, first) for mutant in others if mutant}
        return results

    @property
    def codes(self) -> dict[str, str]:
        """For each id, a digest that duplicates share."""
        groups = self._groups.items() if self._keeps_codes else ()
        return {mutant.id: code for code, group in groups if group[0] for mutant in group if mutant}


def rank_among_duplicates(mutant: Mutant) -> tuple[bool, bool, int]:
    """The lowest rank stands for a group of duplicates: code that a control compiles to is correct.

    A newer rule comes last, so that stored witnesses keep their mutants.
    """
    return not mutant.calibrates, not mutant.benign, mutant.edition


def compile_all(pool: Pool, triages: Sequence[Triage]) -> None:
    probes = {}
    found = pool.map("Compiling originals", _probes, [(t.context, t.original) for t in triages])
    for triage, own in zip(triages, found, strict=True):
        if isinstance(own, Failure):
            triage.give_up(own.reason)
        else:
            probes[triage], functions, unreached_lines = own
            triage.keep_only(functions, unreached_lines)
    for number in range(max(map(len, probes.values()), default=0)):
        stage = "Compiling" + (f", specialisation {number + 1}" if number else "")
        due = {triage: own[number] for triage, own in probes.items() if number < len(own)}
        for triage, prints in _fingerprints(pool, stage, due).items():
            triage.refine(prints, number == 0)


def _fingerprints(
    pool: Pool, stage: str, probes: Mapping[Triage, Recipe]
) -> dict[Triage, dict[Mutant | None, Fingerprint | Failure]]:
    count = sum(len(triage.batches(1)) for triage in probes)
    size = max(1, min(_LARGEST_BATCH, count // (3 * pool.size)))
    batches = [(triage, batch) for triage in probes for batch in triage.batches(size)]
    results: dict[Triage, dict[Mutant | None, Fingerprint | Failure]] = {triage: {} for triage in probes}
    while batches:
        jobs = [(triage.context, triage.original, batch, probes[triage]) for triage, batch in batches]
        failed = []
        for (triage, batch), outcome in zip(batches, pool.map(stage, _compile, jobs), strict=True):
            if not isinstance(outcome, Failure):
                results[triage].update(zip(batch, outcome, strict=True))
            elif len(batch) == 1:
                results[triage][batch[0]] = outcome
            else:  # one of them may have crashed the compiler
                failed += [(triage, [variant]) for variant in batch]
        batches = failed
    return results


def _probes(context: ProblemContext, original: Program) -> tuple[list[Recipe], set[str], set[int]] | Failure:
    return contained(original, context.probes, original)


def _compile(
    context: ProblemContext, original: Program, batch: _Batch, probe: Recipe
) -> list[Fingerprint] | Failure:
    programs = [mutant.program if mutant else original for mutant in batch]
    return contained(original, context.fingerprints, programs, probe)
