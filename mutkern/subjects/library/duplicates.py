"""Finds the variants of a library that launch the same code as one another in every test."""

import collections
from collections.abc import Collection, Sequence
from dataclasses import replace

from mutkern import cache
from mutkern.audit.events import NO_TEST, Outcome
from mutkern.audit.subject import Result
from mutkern.audit.trials import Trials
from mutkern.mutate.mutants import Mutant
from mutkern.subjects.library.reach import Test
from mutkern.subjects.library.trial_maker import TrialMaker
from mutkern.witness.fingerprints import host_code
from mutkern.witness.state import Classification, same_code
from mutkern.witness.triage import rank_among_duplicates


class DuplicateFinder:
    """A trial stops at its first failure, so variants are run further only while they may be duplicates.

    Those in a function that has mutants `elsewhere` get a digest of their code, for the merge of the shards.
    """

    def __init__(self, maker: TrialMaker, trials: Trials, elsewhere: Collection[Mutant]) -> None:
        self._maker, self._trials, self._reaching = maker, trials, maker.baseline.reaching
        self._shared = {(mutant.file, mutant.function) for mutant in elsewhere}
        # For each variant, the tests that it has been through, and the code that it launched in them.
        self._done: dict[Mutant, set[str | None]] = {}
        self._code: dict[Mutant, dict[str, str]] = {}

    def marked(self, results: list[Result]) -> list[Result]:
        """Returns the results with the duplicates set aside."""
        for mutant, run in ((r.mutant, r.run) for r in results if r.run and r.classified.reason is None):
            passed = self._reaching(mutant) if run.verdict.outcome is Outcome.ACCEPTED else []
            self._done[mutant] = {run.verdict.test, *(test.name for test in passed)}
            self._code[mutant] = dict(run.code)
        groups = self._refined([(list(self._code), [])])
        # One test tells most of them apart, and the one that most have been through costs the least.
        groups = self._refined([(group, [self._commonest_test(group)]) for group in groups])
        changed: dict[Mutant, Classification] = {}
        for group in self._refined([(group, self._reaching(group[0])) for group in groups]):
            first, *others = sorted(group, key=rank_among_duplicates)
            code = self._digest(first, self._reaching(first)) if self._is_shared(first) else ""
            changed |= {m: replace(same_code(m, first), code=code) for m in others}
            changed[first] = replace(next(r.classified for r in results if r.mutant == first), code=code)
        return [
            replace(result, classified=changed.get(result.mutant, result.classified)) for result in results
        ]

    def _refined(self, groups: Sequence[tuple[list[Mutant], list[Test]]]) -> list[list[Mutant]]:
        """Splits each group by the code that its members launch in the given tests."""
        pairs = [(mutant, tests) for group, tests in groups for mutant in group]
        lacking = {m: tuple(t.name for t in tests if t.name not in self._done[m]) for m, tests in pairs}
        due = {mutant: names for mutant, names in lacking.items() if names}
        trials = [self._maker.trial(m, tests=due[m], recording=None, stops_at_failure=False) for m in due]
        for mutant, run in zip(due, self._trials.run("Looking for duplicates", trials), strict=True):
            self._done[mutant].update(due[mutant])
            # A variant whose code is unknown is given some that no other has.
            self._code[mutant] |= {NO_TEST: mutant.id} if run.verdict.outcome is Outcome.INVALID else run.code
        found = collections.defaultdict(list)
        for mutant, tests in pairs:
            found[self._digest(mutant, tests)].append(mutant)
        return [group for group in found.values() if len(group) > 1 or self._is_shared(group[0])]

    def _digest(self, mutant: Mutant, tests: list[Test]) -> str:
        scopes = sorted({NO_TEST, *(scope for test in tests for scope in test.scopes)})
        launches = sorted(item for item in self._code[mutant].items() if item[0].rpartition(" ")[0] in scopes)
        place = (mutant.file, mutant.function, [test.name for test in self._reaching(mutant)])
        return cache.digest(place, host_code(mutant.program), scopes, launches)[:24]

    def _commonest_test(self, group: list[Mutant]) -> Test:
        return max(self._reaching(group[0]), key=lambda test: sum(test.name in self._done[m] for m in group))

    def _is_shared(self, mutant: Mutant) -> bool:
        return (mutant.file, mutant.function) in self._shared
