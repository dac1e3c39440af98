"""Finds the variants of a library that launch the same code as one another in every test."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from mutkern import cache
from mutkern.audit.events import Outcome
from mutkern.audit.subject import Result
from mutkern.audit.trials import Trials
from mutkern.mutate.mutants import Mutant
from mutkern.subjects.library.trial_maker import TrialMaker
from mutkern.witness.fingerprints import host_code
from mutkern.witness.state import same_code
from mutkern.witness.triage import rank_among_duplicates


def without_duplicates(
    results: dict[str, Result], maker: TrialMaker, trials: Trials, elsewhere: Collection[Mutant]
) -> dict[str, Result]:
    """A trial stops at its first failure, so variants are run further only while they may be duplicates.

    Those in a function that has mutants `elsewhere` get a digest of their code, for the merge of the shards.
    """
    reaching = maker.baseline.reaching
    runs = {r.mutant: r.run for r in results.values() if r.run and r.classified.reason is None}
    # For each variant, the tests that it has been through, and the code that it launched in them.
    done = {
        m: {*(maker.trial(m).tests or ())} if run.verdict.outcome is Outcome.ACCEPTED else {run.verdict.test}
        for m, run in runs.items()
    }
    code = {mutant: dict(run.code) for mutant, run in runs.items()}
    shared = {(mutant.file, mutant.function) for mutant in elsewhere}

    def regrouped(groups: Iterable[Sequence[Mutant]], key: Callable[[Mutant], object]) -> list[list[Mutant]]:
        found = collections.defaultdict(list)
        for number, group in enumerate(groups):
            for mutant in group:
                found[number, key(mutant)].append(mutant)
        return [g for g in found.values() if len(g) > 1 or (g[0].file, g[0].function) in shared]

    def digest(mutant: Mutant, tests: Collection[str]) -> str:
        scopes = {scope for test in reaching(mutant) if test.name in tests for scope in test.scopes}
        launches = sorted(
            pair for pair in code[mutant].items() if pair[0].rpartition(" ")[0] in {"", *scopes}
        )
        return cache.digest(mutant.file, mutant.function, host_code(mutant.program), sorted(tests), launches)[
            :24
        ]

    def refined(
        groups: list[list[Mutant]], tests_of: Callable[[list[Mutant]], list[str]]
    ) -> list[list[Mutant]]:
        wanted = {mutant: tests for group in groups for tests in [tests_of(group)] for mutant in group}
        due = {
            m: rest for m, tests in wanted.items() if (rest := tuple(t for t in tests if t not in done[m]))
        }
        extra = [
            maker.trial(m, tests=tests, recording=None, stops_at_failure=False) for m, tests in due.items()
        ]
        for mutant, run in zip(due, trials.run("Looking for duplicates", extra), strict=True):
            done[mutant].update(due[mutant])
            code[mutant] |= {mutant.id: ""} if run.verdict.outcome is Outcome.INVALID else run.code
        return regrouped(groups, lambda m: m.id if m.id in code[m] else digest(m, wanted[m]))

    def commonest_test(group: list[Mutant]) -> list[str]:
        return [
            max(
                (test.name for test in reaching(group[0])),
                key=lambda name: sum(name in done[m] for m in group),
            )
        ]

    groups = refined(
        regrouped([list(runs)], lambda mutant: (digest(mutant, ()), *reaching(mutant))), commonest_test
    )
    results = dict(results)
    for group in refined(groups, lambda group: [test.name for test in reaching(group[0])]):
        first, *others = sorted(group, key=rank_among_duplicates)
        for mutant in group:
            classified = same_code(mutant, first) if mutant in others else results[mutant.id].classified
            kept = (
                digest(mutant, [t.name for t in reaching(mutant)])
                if (mutant.file, mutant.function) in shared
                else ""
            )
            results[mutant.id] = replace(results[mutant.id], classified=replace(classified, code=kept))
    return results
