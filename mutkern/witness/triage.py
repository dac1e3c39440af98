"""Finds the mutants that are not worth running: unviable, equivalent to the original, or duplicates."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.errors import MutkernError
from mutkern.mutate.mutants import Mutant
from mutkern.witness.bench import Bench
from mutkern.witness.fingerprints import Fingerprint
from mutkern.workers.nursery import Failure
from mutkern.workers.pool import Pool

_LARGEST_BATCH = 16


@dataclass(frozen=True)
class SetAside:
    status: str
    reason: str


def triage(pool: Pool, bench: Bench, original: Program, mutants: Sequence[Mutant]) -> dict[str, SetAside]:
    """By id. Specialisations differ in code, so two variants are the same only if no probe parts them."""
    (probes,) = pool.map("Compiling originals", bench.probes, [(original,)])
    if isinstance(probes, Failure):
        raise MutkernError(f"{original.path}: cannot compile it: {probes.reason}")
    # The first of a group stands for it. A correct variant comes before a mutant with the same code.
    ranked = sorted(mutants, key=lambda mutant: (not mutant.calibrates, not mutant.benign))
    groups: list[list[Mutant | None]] = [[None, *ranked]]
    results = {}
    for number, probe in enumerate(probes):
        stage = f"Compiling {original.name}" + (f", specialisation {number + 1}" if number else "")
        programs = [mutant.program if mutant else original for group in groups for mutant in group]
        prints = _fingerprints(pool, stage, bench, programs, probe)
        refined = collections.defaultdict(list)
        for index, group in enumerate(groups):
            for mutant in group:
                found = prints[mutant.program if mutant else original]
                if isinstance(found, Fingerprint) and (number or not found.unviable):
                    refined[index, found.digest].append(mutant)
                    continue
                reason = found.reason if isinstance(found, Failure) else found.unviable
                if mutant is None:
                    raise MutkernError(f"{original.path}: cannot compile it: {reason}")
                results[mutant.id] = SetAside("error" if isinstance(found, Failure) else "unviable", reason)
        groups = [group for group in refined.values() if len(group) > 1]
    for first, *others in groups:
        same = (
            SetAside("duplicate", f"the same code as {first.id}")
            if first
            else SetAside("equivalent", "the same code as the original")
        )
        results |= {mutant.id: same for mutant in others if mutant}
    return results


def _fingerprints(
    pool: Pool, stage: str, bench: Bench, programs: list[Program], probe: Recipe
) -> dict[Program, Fingerprint | Failure]:
    # Neighbours in a batch should want the same headers.
    programs = sorted(
        set(programs), key=lambda p: (*(word in str(p.sources) for word in ("__half", "bfloat16")), p.sources)
    )
    size = max(1, min(_LARGEST_BATCH, len(programs) // (3 * pool.size)))
    batches = [programs[start : start + size] for start in range(0, len(programs), size)]
    results: dict[Program, Fingerprint | Failure] = {}
    while batches:
        outcomes = pool.map(stage, bench.fingerprints, [(batch, probe) for batch in batches])
        failed = []
        for batch, outcome in zip(batches, outcomes, strict=True):
            if not isinstance(outcome, Failure):
                results.update(zip(batch, outcome, strict=True))
            elif len(batch) == 1:
                results[batch[0]] = outcome
            else:  # one of them may have crashed the compiler
                failed += batch
        batches = [[program] for program in failed]
    return results
