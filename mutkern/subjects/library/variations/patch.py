"""Makes tests.patch, and proves that it applies, passes on correct code and detects what it claims."""

import ast
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from mutkern import cache, cover
from mutkern.audit.checker import Task
from mutkern.audit.events import Outcome, TestsCollected
from mutkern.audit.subject import Result
from mutkern.audit.trials import CaseRun, cases_of
from mutkern.model import Status
from mutkern.mutate.mutants import Mutant
from mutkern.report import schema
from mutkern.subjects.library.variations.evidence import Evidence
from mutkern.subjects.library.variations.runs import SEEDS, VariationRuns
from mutkern.subjects.library.variations.selection import FunctionChanges
from mutkern.subjects.library.variations.source import TestFile
from mutkern.subjects.library.variations.starting_cases import Family
from mutkern.subjects.library.variations.writer import Plan, by_path, write
from mutkern.words import count, listed

NEW_TEST = "edge_cases"  # ends the name of each new test
_ATTEMPTS = 6


class PatchWriter:
    """The patch's claims come from its own proof, and not from the search."""

    def __init__(
        self,
        runs: VariationRuns,
        families: Sequence[Family],
        evidence: Mapping[Mutant, Sequence[Evidence]],
        witnesses: Mapping[Mutant, Evidence],
    ) -> None:
        self._runs, self._selected = runs, [test.name for test in runs.maker.baseline.tests]
        self._faults = [mutant for mutant, witness in witnesses.items() if witness.is_detected]
        files = {family.starts[0].function.file for family in families}
        self._known = self._collect({file.path: file.text for file in files}) if self._faults else []
        self._functions = [FunctionChanges(f, runs, evidence, witnesses, self._is_whole(f)) for f in families]

    def _collect(self, texts: Mapping[Path, str]) -> list[str]:
        trial = self._runs.edited_trial(None, texts, (), task=Task.COLLECT)
        events = self._runs.trials.events("Collecting tests", [trial], may_fail=True)
        return [test for found in events.of(TestsCollected) for test in found.tests]

    def _is_whole(self, family: Family) -> bool:
        known = _cases_named(family.cases[0].name.partition("[")[0], self._known)
        return {*known} <= {*(case.name for case in family.cases), *self._runs.maker.baseline.skipped}

    def proved(self, results: Sequence[Result]) -> tuple[schema.Patch | None, str | None]:
        """Returns the patch, or else the reason why there is none."""
        if not any(result.status is Status.MISSED for result in results):
            return None, None
        if not shutil.which("git"):
            return None, "git is needed to try it"
        for _ in range(_ATTEMPTS):
            if not (plans := self._plans()):
                return (
                    None,
                    "no change to the tests that passes on the correct variants detects a missed fault",
                )
            texts = write(plans.values(), with_probes=False)
            diff = "".join(file.diff(text) for file, text in texts.items())
            if (applied := _applied(diff, list(texts))) is None:
                return None, "it does not apply, since a file of tests is outside this folder or has changed"
            tests = self._changed_tests(plans, applied)
            if failures := self._failures(applied, tests, plans):
                for changes, plan in plans.items():
                    _restrict(changes, plan, failures, applied[plan.function.file.path])
                continue
            detects, loses = self._verdicts(applied, tests, plans, results)
            if not detects:
                return None, "the patched tests detected no more faults"
            signs = [line[0] for line in diff.splitlines() if not line.startswith(("+++ b/", "--- a/"))]
            patch = schema.Patch(
                diff=diff,
                changes=[sentence for plan in plans.values() for sentence in _sentences(plan)],
                lines=signs.count("+") + signs.count("-"),
                tests=tests,
                detects=detects,
                loses=loses,
                seeds=SEEDS,
                controls=len(self._runs.controls),
            )
            return patch, None
        return None, f"the correct variants failed on each of {_ATTEMPTS} patches"

    def _plans(self) -> dict[FunctionChanges, Plan]:
        plans, left = {}, list(self._faults)
        for changes in self._functions:
            plans[changes], detected = changes.plan()
            left = [mutant for mutant in left if mutant not in detected]
        options = [(changes, option) for changes, plan in plans.items() for option in changes.options(plan)]
        rows = [
            frozenset(n for n, (_, option) in enumerate(options) if mutant in option.faults)
            for mutant in left
        ]
        for column in cover.solve(rows, [option.cost for _, option in options]).columns:
            changes, option = options[column]
            if option.table:
                plans[changes].rows.append((option.table, option.call))
            else:
                plans[changes].tests.setdefault(self._new_name(changes), []).append(option.call)
        return {c: p for c, p in plans.items() if p.tests or p.rows or p.tightened or p.for_all_cases}

    def _new_name(self, changes: FunctionChanges) -> str:
        name, text = f"{changes.function.node.name}_{NEW_TEST}", changes.function.file.text
        return next(n for n in (name, *(f"{name}_{k}" for k in range(2, 99))) if f"def {n}(" not in text)

    def _changed_tests(self, plans: Mapping[FunctionChanges, Plan], texts: Mapping[Path, str]) -> list[str]:
        """The cases that are new or do something new. The new ones come first."""
        collected, known = self._collect(texts), set(self._known)
        changed = [c.name for c, plan in plans.items() if plan.for_all_cases or plan.tightened]
        old = (test for name in changed for test in _cases_named(name, collected))
        return [*dict.fromkeys([*(test for test in collected if test not in known), *old])]

    def _failures(
        self, texts: Mapping[Path, str], tests: Sequence[str], plans: Mapping[FunctionChanges, Plan]
    ) -> dict[str, CaseRun | None]:
        """The tests that the unchanged code or a control does not pass, with some seed."""
        runs, seed = self._runs, self._runs.trials.seed
        if not tests:
            return dict.fromkeys(changes.name for changes in plans)
        # A test that has only gained parameters should do what it did, which one run shows.
        same = [
            t
            for c, p in plans.items()
            if not (p.rows or p.tightened)
            for t in _cases_named(c.name, self._selected)
        ]
        seeds = [{"seed": seed + n, "other_draws": n, "stops_at_failure": False} for n in range(SEEDS)]
        for number, options in enumerate(seeds):
            own = [*dict.fromkeys([*tests, *([] if number else same)])]
            events = runs.on_original("Proving the patch", runs.edited_trial(None, texts, own, **options))
            if failures := _failed(own, cases_of(events)):
                return failures
        trials = [runs.edited_trial(c, texts, tests, **options) for c in runs.controls for options in seeds]
        found = runs.trials.run("Proving the patch on the controls", trials)
        ran = (
            run
            for t, run in zip(trials, found, strict=True)
            if not (t.mutant and runs.never_ran(t.mutant, run))
        )
        return {test: case for run in ran for test, case in _failed(tests, run.cases).items()}

    def _verdicts(
        self,
        texts: Mapping[Path, str],
        tests: Sequence[str],
        plans: Mapping[FunctionChanges, Plan],
        results: Sequence[Result],
    ) -> tuple[list[str], list[str]]:
        """The faults that only the patched tests detect, and those that other values now hide."""
        redrawn = {changes.name for changes, plan in plans.items() if plan.for_all_cases}
        detected = (r for r in results if r.status is Status.DETECTED and r.run)
        at_risk = [
            r.mutant for r in detected if r.run and (r.run.verdict.test or "").partition("[")[0] in redrawn
        ]
        changed = {test.partition("[")[0] for test in tests}
        rest = [test for test in self._selected if test.partition("[")[0] not in changed]
        trials = [self._runs.edited_trial(mutant, texts, tests) for mutant in self._faults]
        trials += [self._runs.edited_trial(mutant, texts, [*tests[::-1], *rest]) for mutant in at_risk]
        runs = self._runs.trials.run("Proving the patch on the faults", trials)
        pairs = zip([*self._faults, *at_risk], runs, strict=True)
        rejected = {mutant for mutant, run in pairs if run.verdict.outcome is Outcome.REJECTED}
        return [m.id for m in self._faults if m in rejected], [m.id for m in at_risk if m not in rejected]


def _cases_named(function: str, tests: Sequence[str]) -> list[str]:
    return [test for test in tests if test.partition("[")[0] == function]


def _failed(tests: Sequence[str], cases: Mapping[str, CaseRun]) -> dict[str, CaseRun | None]:
    return {t: cases.get(t) for t in tests if t not in cases or cases[t].outcome is Outcome.REJECTED}


def _applied(diff: str, files: Sequence[TestFile]) -> dict[Path, str] | None:
    """Applies the patch to copies of the files, and returns their texts."""
    if any(file.name.startswith("../") for file in files):
        return None
    with cache.scratch() as folder:
        for file in files:
            (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file.path, folder / file.name)
        data = diff.encode(files[0].encoding, errors="replace")
        if subprocess.run(
            ["git", "apply"], input=data, cwd=folder, capture_output=True, check=False
        ).returncode:
            return None
        return by_path({file: file.plain((folder / file.name).read_bytes()) for file in files})


def _restrict(
    changes: FunctionChanges, plan: Plan, failures: Mapping[str, CaseRun | None], text: str
) -> None:
    """Rules out the likeliest reason for each failure in one test function."""
    allowed = changes.allowed
    if _cases_named(changes.name, [*failures]):
        if plan.rows:
            allowed.rows = False
        elif plan.tightened:
            allowed.tolerance = False
        elif plan.for_all_cases:
            allowed.all_cases = False
        else:
            allowed.banned |= {
                call.found_as for calls in plan.tests.values() for call in calls if call.found_as
            }
    for name, calls in plan.tests.items():
        node = next(n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.FunctionDef) and n.name == name)
        for test in _cases_named(f"{changes.name.rpartition('::')[0]}::{name}", [*failures]):
            line = case.line if (case := failures[test]) else 0
            pairs = zip(calls, node.body, strict=True)
            failed = [call for call, at in pairs if at.lineno <= line <= (at.end_lineno or 0)] or calls
            allowed.banned |= {call.found_as for call in failed if call.found_as}


def _sentences(plan: Plan) -> list[str]:
    name, sentences = plan.function.node.name, []
    for parameter in plan.for_all_cases:
        what = (
            f"compares the gradient of {parameter.label}"
            if parameter.repeats
            else f"draws {parameter.label} at random"
        )
        sentences.append(f"{name} {what}.")
    if plan.tightened:
        sentences.append(
            f"{name} gets tolerances that are {round(1 / plan.tightened.factor):,} times tighter."
        )
    if plan.rows:
        tables = listed([*dict.fromkeys(", ".join(table) for table, _ in plan.rows)])
        sentences.append(f"{name} gets {count(len(plan.rows), 'more row')} for {tables}.")
    return [
        *sentences,
        *(f"{new} calls {name} with {count(len(c), 'other input')}." for new, c in plan.tests.items()),
    ]
