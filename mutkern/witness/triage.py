"""Finds the mutants that are not worth running: unviable, equivalent to the original, or duplicates."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from mutkern import cache
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.errors import MutkernError
from mutkern.mutate.mutants import Mutant
from mutkern.witness.bench import Bench
from mutkern.witness.fingerprints import Fingerprint
from mutkern.words import same_code_as
from mutkern.workers.pool import Failure, Pool

_LARGEST_BATCH = 16


@dataclass(frozen=True)
class SetAside:
    status: str
    reason: str


_EQUIVALENT = SetAside("equivalent", same_code_as("the original"))


def triage(
    pool: Pool,
    bench: Bench,
    original: Program,
    mutants: Sequence[Mutant],
    codes: dict[str, str] | None = None,
) -> dict[str, SetAside]:
    """By id. Specialisations differ in code, so two variants are the same only if no probe parts them.

    Given `codes`, it takes every probe of every mutant, and leaves there what is equal for duplicates.
    """
    (probes,) = pool.map("Compiling originals", bench.probes, [(original,)])
    if isinstance(probes, Failure):
        raise MutkernError(f"{original.path}: cannot compile it: {probes.reason}")
    # The first of a group stands for it. A correct variant comes before a mutant with the same code.
    ranked = sorted(mutants, key=lambda mutant: (not mutant.calibrates, not mutant.benign))
    groups: dict[str, list[Mutant | None]] = {f"{mutants[0].problem} {original.name}": [None, *ranked]}
    results = {}
    for number, probe in enumerate(probes):
        stage = f"Compiling {original.name}" + (f", specialisation {number + 1}" if number else "")
        programs = {m: m.program if m else original for group in groups.values() for m in group}
        prints = _fingerprints(pool, stage, bench, list(programs.values()), probe)
        refined = collections.defaultdict(list)
        for code, group in groups.items():
            for mutant in group:
                found = prints[programs[mutant]]
                if isinstance(found, Fingerprint) and (number or not found.unviable):
                    refined[cache.digest(code, found.digest)[:24]].append(mutant)
                    continue
                reason = found.reason if isinstance(found, Failure) else found.unviable
                if mutant is None:
                    raise MutkernError(f"{original.path}: cannot compile it: {reason}")
                results[mutant.id] = SetAside("error" if isinstance(found, Failure) else "unviable", reason)
        groups = {code: group for code, group in refined.items() if len(group) > 1 or codes is not None}
    for code, (first, *others) in groups.items():
        same = SetAside("duplicate", same_code_as(first.id)) if first else _EQUIVALENT
        results |= {mutant.id: same for mutant in others if mutant}
        if first and codes is not None:
            codes |= {mutant.id: code for mutant in (first, *others) if mutant}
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
