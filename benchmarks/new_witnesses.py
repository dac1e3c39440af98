"""Searches only the mutants that have no stored record: new_witnesses.py DEVICE SECONDS CORPUS

After a change of rules this is quicker than `mutkern witness`, which also replays every stored witness. It
saves what it has when the time is up, so rules with few new mutants go first. Run it again to go on.
With the device `cuda`, it tries only the mutants that need offsets beyond 32 bits.
"""

import collections
import contextlib
import signal
import sys
import time
from collections.abc import Sequence

from mutkern.api.common import workers
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import LARGE_OFFSETS
from mutkern.selection import Catalogue
from mutkern.witness.classify import MutantClassifier
from mutkern.witness.state import ProblemState, skipped


class NewOnly(MutantClassifier):
    def search(self, mutants: Sequence[Mutant]) -> None:
        started = time.monotonic()
        mutants = [mutant for mutant in mutants if not mutant.cheat and not skipped(mutant, self._target)]
        new = {mutant for mutant in mutants if not self._of(mutant).store.get(mutant).searches}
        # Duplicates are nearly always edits of the same line, so the other lines need not be compiled.
        lines = {(mutant.original, mutant.file, mutant.line) for mutant in new}
        self._triage([m for m in mutants if (m.original, m.file, m.line) in lines], ())
        due = [mutant for mutant in self._open(mutants) if mutant in new]
        print(f"{len(new)} new, of which {len(due)} are distinct and viable", flush=True)
        counts = collections.Counter(mutant.rule for mutant in due)
        for is_common in (False, True):
            self._search([mutant for mutant in due if (counts[mutant.rule] > len(due) / 4) == is_common])
            statuses = collections.Counter(
                str(self._classifications[m.id].status) for m in due if m.id in self._classifications
            )
            print(f"{dict(statuses)} after {time.monotonic() - started:.0f} s", flush=True)

    def try_large_offsets(self, mutants: Sequence[Mutant]) -> None:
        large = [mutant for mutant in mutants if mutant.needs == LARGE_OFFSETS]
        due = [m for m in large if (searches := self._of(m).store.get(m).searches) and "cuda" not in searches]
        print(collections.Counter(str(found.status) for found in self.run(due)), flush=True)


def main(device: str, seconds: str, corpus: str) -> None:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(int(seconds))
    with workers(device, None if device == "cpu" else 4, None) as (target, pool):
        problems = (catalogue := Catalogue.load(corpus, (), pool=pool)).problems
        states = [ProblemState(loaded, mutants, target, pool) for loaded, mutants in problems]
        with contextlib.suppress(KeyboardInterrupt):
            classifier, every = NewOnly(states, resume=True), [m for _, mutants in problems for m in mutants]
            (classifier.search if device == "cpu" else classifier.try_large_offsets)(every)
        signal.alarm(0)
        for state, (_, mutants) in zip(states, problems, strict=True):
            state.store.save(mutants, catalogue.rules)


if __name__ == "__main__":
    main(*sys.argv[1:])
