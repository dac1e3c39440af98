"""Runs the survivors of a library's tests on variations of those tests."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from mutkern import cache
from mutkern.audit.blame import blame_memory
from mutkern.audit.checker import Trial, Verdict
from mutkern.audit.events import Outcome
from mutkern.audit.subject import Result
from mutkern.audit.trials import Run
from mutkern.model import ChangeKind, Reason, Status
from mutkern.mutate.mutants import Mutant
from mutkern.report import schema
from mutkern.subjects.library.classify import proved_by
from mutkern.subjects.library.recording import CompareAnswers
from mutkern.subjects.library.variations.candidates import Candidates
from mutkern.subjects.library.variations.evidence import Evidence, evidence_of
from mutkern.subjects.library.variations.limits import Limits
from mutkern.subjects.library.variations.model import Variation
from mutkern.subjects.library.variations.patch import PatchWriter
from mutkern.subjects.library.variations.runs import SANITIZED, VariationRuns
from mutkern.subjects.library.variations.starting_cases import families
from mutkern.subjects.library.variations.suspects import suspects
from mutkern.words import count

Found = dict[Mutant, list[Evidence]]
_BATCHES = (1, 4, None)


@dataclass(frozen=True)
class SearchOptions:
    """How far a library's tests are varied."""

    variations: int
    limits: Limits
    writes_patch: bool = True
    identity: str = ""  # a digest of all that a run depends on, apart from its trial


class WitnessSearch:
    """Chooses the variations as it is made. `concluded` then runs the survivors on them."""

    def __init__(self, runs: VariationRuns, options: SearchOptions) -> None:
        self._runs, self._identity, self._writes_patch = runs, options.identity, options.writes_patch
        self._families, self._unvaried = families(runs)
        self._candidates = Candidates(self._families, runs, options.limits, options.variations)
        self._unviable: dict[Mutant, str] = {}
        self._evidence: Found = {}
        self._witnesses: dict[Mutant, Evidence] = {}
        self._watched: set[Mutant] = set()

    def concluded(self, results: list[Result]) -> list[Result]:
        survivors = [result for result in results if is_survivor(result)]
        self._confirm({mutant: own[0] for mutant, own in self._search(survivors).items() if own})
        undecided = (r.mutant for r in results if r.status is Status.UNDECIDED and is_survivor(r))
        self._watch([m for m in undecided if m not in self._witnesses and m not in self._unviable])
        return [
            self._settled(result) if is_survivor(result) else self._convicted(result) for result in results
        ]

    def _convicted(self, result: Result) -> Result:
        if result.status is not Status.ACCEPTED or not (worst := self._runs.convicted.get(result.mutant)):
            return result
        return proved_by(result, msgspec.structs.replace(worst, test="a variation of the tests"))

    def describe(self, results: Sequence[Result]) -> schema.Search:
        runs, candidates = self._runs, self._candidates
        plain = (variation for variation in candidates.plain if runs.measured[variation].compares_itself)
        places = {(v.case.function.file.name, runs.measured[v].comparisons[0].line): None for v in plain}
        discards = (runs.measured[variation].discard for variation in candidates.chosen)
        search = schema.Search(
            tried=len(candidates.chosen),
            discarded=dict(sorted(collections.Counter(filter(None, discards)).items())),
            unvaried=self._unvaried,
            self_comparisons=[f"{file}:{line}" for file, line in places],
            encoding=next((f.starts[0].function.file.encoding for f in self._families), "utf-8"),
        )
        search.suspects, search.reproducers = suspects(runs)
        if self._writes_patch:
            writer = PatchWriter(runs, self._families, self._evidence, self._witnesses)
            search.patch, search.no_patch = writer.proved(results)
        else:
            search.no_patch = "only an audit without --shard writes one"
        return search

    def _search(self, survivors: Sequence[Result]) -> Found:
        """A run stops at its first failing test. If that proves nothing, the next run goes on from there."""
        exposing = {result.mutant: self._exposing(result) for result in survivors}
        clean = self._runs.in_bounds(variation for own in exposing.values() for variation in own)
        every = {
            m: dict.fromkeys([*self._candidates.clean, *(v for v in own if v in clean)])
            for m, own in exposing.items()
        }
        left = {mutant: self._runs.reaching(mutant, variations) for mutant, variations in every.items()}
        done: dict[Mutant, list[tuple[list[Variation], Run]]] = {mutant: [] for mutant in left}
        found: Found = {}
        for stops_at_failure in (True, True, False):
            left = {m: own for m, own in left.items() if own and not any(e.fails for e in found.get(m, ()))}
            trials = [
                self._runs.trial(mutant, own, stops_at_failure=stops_at_failure)
                for mutant, own in left.items()
            ]
            for (mutant, own), run in zip([*left.items()], self._cached(trials), strict=True):
                if self._runs.never_ran(mutant, run):
                    self._unviable[mutant], left[mutant] = run.verdict.message, []
                else:
                    done[mutant].append((own, run))
                    left[mutant] = [v for v in own if v.name not in run.cases] if run.cases else []
            found = self._vetted(done)
        return found

    def _exposing(self, result: Result) -> list[Variation]:
        """The case in which a missed fault was most wrong, so that its comparison can be named."""
        differences = result.run.differences if result.run and result.run.exposed else ()
        worst = max(differences, key=lambda difference: difference.severity, default=None)
        cases = (case for family in self._families for case in (*family.starts, *family.cases))
        return [Variation(case) for case in cases if worst and case.name == worst.test][:1]

    def _vetted(self, done: Mapping[Mutant, Sequence[tuple[list[Variation], Run]]]) -> Found:
        """Each mutant's evidence, the best first. The controls run only on the best variations."""

        def ranked() -> Found:
            found = {m: [e for ran in own for e in self._evidence_in(*ran)] for m, own in done.items()}
            return {mutant: sorted(own, key=_is_undetected) for mutant, own in found.items()}

        for size in _BATCHES:
            due = [
                own[:size] for own in ranked().values() if own and own[0].variation not in self._runs.vetted
            ]
            self._runs.usable(
                v for own in due for v in (*_parts_of(own[0].variation), *(e.variation for e in own))
            )
        return {m: [e for e in own if e.variation in self._runs.vetted] for m, own in ranked().items()}

    def _cached(self, trials: Sequence[Trial]) -> list[Run]:
        """Only the search is cached. Its witnesses are run again, so a stale entry cannot make a fault."""
        keys = [cache.digest(self._identity, self._runs.trials.key_of(trial)) for trial in trials]
        stored = {n: data for n, key in enumerate(keys) if (data := cache.get("variations", key))}
        runs = {n: msgspec.msgpack.decode(data, type=Run) for n, data in stored.items()}
        missing = [n for n in range(len(trials)) if n not in runs]
        for index, run in self._runs.trials.stream("Varying the tests", [trials[n] for n in missing]):
            runs[missing[index]] = run
            if run.verdict.outcome is not Outcome.INVALID:
                cache.put("variations", keys[missing[index]], msgspec.msgpack.encode(run))
        return [runs[n] for n in range(len(trials))]

    def _evidence_in(self, variations: Iterable[Variation], run: Run) -> list[Evidence]:
        return [found for variation in variations if (found := evidence_of(variation, run, self._runs))]

    def _confirm(self, first: Mapping[Mutant, Evidence]) -> None:
        """Replays each witness in a new process, beside its changes taken one at a time.

        For a patch, the other mutants' witnesses run too, since one may serve for many.
        """
        parts = {mutant: _parts_of(evidence.variation) for mutant, evidence in first.items()}
        usable = set(self._runs.usable(part for own in parts.values() for part in own))
        shared = [
            evidence.variation for evidence in first.values() if evidence.is_detected and self._writes_patch
        ]
        own = {m: self._runs.reaching(m, [v for v in parts[m] if v in usable]) for m in first}
        others = {m: self._runs.reaching(m, shared) if first[m].is_detected else [] for m in first}
        every = {mutant: [*dict.fromkeys([*own[mutant], *others[mutant]])] for mutant in first}
        trials = [self._runs.trial(mutant, variations) for mutant, variations in every.items()]
        for mutant, run in zip(every, self._runs.trials.run("Confirming witnesses", trials), strict=True):
            self._evidence[mutant] = found = self._evidence_in(every[mutant], run)
            if confirmed := [evidence for evidence in found if evidence.variation in own[mutant]]:
                self._witnesses[mutant] = min(confirmed, key=lambda evidence: evidence.rank)

    def _watch(self, undecided: Sequence[Mutant]) -> None:
        """Runs the variations of sizes and layouts again, with poison and guard bands."""
        kinds = (ChangeKind.SIZE, ChangeKind.LAYOUT)
        shapes = [v for v in self._candidates.clean if v.changes and v.changes[-1].kind in kinds]
        due = {m: self._runs.reaching(m, shapes) for m in undecided if m.family in ("boundary", "arithmetic")}
        options = {"recording": CompareAnswers(self._runs.maker.folder, True), "run_options": SANITIZED}
        for attempt, stage in enumerate(("Watching variations", "Confirming witnesses")):
            due = {mutant: variations for mutant, variations in due.items() if variations}
            trials = [self._runs.trial(m, own, attempt=attempt, **options) for m, own in due.items()]
            runs = dict(zip(due, self._runs.trials.run(stage, trials), strict=True))
            found = {
                m: own[:1] for m, own in self._vetted({m: [(due[m], run)] for m, run in runs.items()}).items()
            }
            due = {mutant: [evidence.variation for evidence in own] for mutant, own in found.items()}
        for mutant, own in found.items():
            for evidence in own:  # what only poison or guard bands show, no ordinary test detects
                self._witnesses[mutant] = replace(evidence, fails=False, tighter=None, nearest=None)
                self._watched.add(mutant)

    def _settled(self, result: Result) -> Result:
        mutant = result.mutant
        if mutant in self._unviable:
            return result.classified_as(Reason.CANNOT_RUN, self._unviable[mutant])
        tried = len(self._runs.reaching(mutant, self._candidates.clean))
        if (witness := self._witnesses.get(mutant)) is None:
            if result.status is not Status.UNDECIDED or not tried:
                return result
            detail = (
                f"{result.classified.detail}, and {count(tried, 'variation')} of the tests showed nothing"
            )
            return result.classified_as(result.classified.reason, detail, tried=tried)
        # No test has run on a mutant that none reaches, and so none has rejected it.
        run = msgspec.structs.replace(result.run or Run(Verdict(Outcome.ACCEPTED)))
        if result.status is Status.UNDECIDED:
            run.differences = witness.differences
            result = result.classified_as(None, witness.judgement.detail, judgement=witness.judgement)
        if self._runs.trials.explain and mutant in self._watched:
            run.cause = blame_memory(witness.judgement.symptom)
        elif self._runs.trials.explain and (witness.is_detected or not run.cause):
            run.cause = witness.diagnosis
        classified = replace(result.classified, variation=witness.describe(self._runs), tried=tried)
        return replace(result, classified=classified, run=run)


def is_survivor(result: Result) -> bool:
    is_open = result.status in (Status.MISSED, Status.UNDECIDED) and not result.rejections
    return is_open and not result.mutant.benign and not result.mutant.races_the_recorder


def _is_undetected(evidence: Evidence) -> tuple[bool, ...]:
    return (
        not evidence.is_detected,
        not evidence.variation.is_checked,
        evidence.variation.is_guarded,
        not evidence.fails,
    )


def _parts_of(variation: Variation) -> list[Variation]:
    """The variation, each of its changes alone, and its case."""
    alone = (replace(variation, changes=(change,), slack=1.0) for change in reversed(variation.changes))
    checked = (part for part in alone if variation.is_checked or part.changes[0] is variation.changes[-1])
    return [*dict.fromkeys([variation, *checked, Variation(variation.case)])]
