"""Chooses the test cases that variations start from, and looks at what their bodies make."""

import collections
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mutkern.audit.events import Outcome
from mutkern.audit.trials import cases_of
from mutkern.checkers.process.events import CaseSeen, CudaUsed, LineRun, TritonUsed
from mutkern.subjects.library.variations.function import TestFunction, is_tolerance
from mutkern.subjects.library.variations.model import Case
from mutkern.subjects.library.variations.parameters import ParameterFinder
from mutkern.subjects.library.variations.runs import VariationRuns
from mutkern.subjects.library.variations.source import TestFile
from mutkern.subjects.library.variations.writer import by_path, write_inspected

_MOST_STARTS, _MOST_FUNCTIONS = 6, 12
LOW_PRECISION = re.compile(r"float16|half|float8|\b(b?f|fp)16\b")


@dataclass(frozen=True)
class Family:
    """The cases of one test function. The first of `starts` is the one that is varied most."""

    cases: Sequence[Case]
    starts: Sequence[Case]


def families(runs: VariationRuns) -> tuple[list[Family], dict[str, str]]:
    """Also returns, for each test function that cannot be varied, the reason."""
    baseline, read = runs.maker.baseline, functools.cache(TestFile)
    by_function, unvaried = collections.defaultdict(list), {}
    for test in baseline.tests:
        by_function[test.name.partition("[")[0]].append(test.name)
    found = []
    for name, tests in by_function.items():
        seen = {test: event for test in tests for event in baseline.trace.of(CaseSeen, [test])}
        written = {t: dict(e.arguments) for t, e in seen.items() if None not in dict(e.arguments).values()}
        first = next(iter(seen.values()), None)
        if not first or not (function := TestFunction.find(read(first.path), first)):
            unvaried[name] = "its body is not written out below a `def` in its file"
        elif first.path in {path.resolve() for path in baseline.trial.original.library}:
            unvaried[name] = "it is in a mutated file"
        elif not written:
            unvaried[name] = "its parameters cannot be written as Python"
        elif "raises" in function.body or function.node.args.kwonlyargs:
            unvaried[name] = (
                "it expects an error" if "raises" in function.body else "it has keyword-only parameters"
            )
        else:
            cases = [Case(t, function, {k: str(v) for k, v in own.items()}) for t, own in written.items()]
            found.append(Family(cases, _starts(cases, runs)))
    found.sort(key=lambda family: -_code_run(family.starts[0], runs))
    unvaried |= {
        f.cases[0].name.partition("[")[0]: "other tests run more code" for f in found[_MOST_FUNCTIONS:]
    }
    return _inspected(found[:_MOST_FUNCTIONS], runs), unvaried


def _code_run(case: Case, runs: VariationRuns) -> int:
    trace = runs.maker.baseline.trace
    return len({event for kind in (LineRun, TritonUsed, CudaUsed) for event in trace.of(kind, [case.name])})


def _starts(cases: Sequence[Case], runs: VariationRuns) -> list[Case]:
    """The cheapest precise case that runs the most code, and then those with other flags, dtypes or ranks."""

    def features(case: Case) -> set[tuple[str, str]]:
        own = ((name, text) for name, text in case.arguments.items() if not is_tolerance(name))
        return {(name, re.sub(r"(?<![\w.-])[1-9]\d*(?![\w.])", "n", text)) for name, text in own}

    def promise(case: Case) -> tuple[object, ...]:
        text, cost = " ".join(case.arguments.values()), runs.maker.costs.get(case.name, 0)
        return bool(LOW_PRECISION.search(text)), -_code_run(case, runs), cost, -text.count("True")

    ordered = sorted(cases, key=promise)
    chosen, known = ordered[:1], features(ordered[0])
    while (
        len(chosen) < _MOST_STARTS
        and features(best := max(ordered, key=lambda c: len(features(c) - known))) - known
    ):
        chosen.append(best)
        known |= features(best)
    return chosen


def _inspected(found: Sequence[Family], runs: VariationRuns) -> list[Family]:
    if not found:
        return []
    texts = by_path(write_inspected(dict.fromkeys(family.starts[0].function for family in found)))
    trial = runs.edited_trial(None, texts, [family.starts[0].name for family in found])
    events = runs.on_original("Reading the tests", trial)
    ended, sources = cases_of(events), "\n".join(text for _, text in trial.original.sources)
    inspected = []
    for family in found:
        case = family.starts[0]
        is_read = case.name in ended and ended[case.name].outcome is Outcome.ACCEPTED
        finder = ParameterFinder(case.function, events, case.name, sources)
        extra = {parameter.name: parameter for parameter in finder.parameters()} if is_read else {}
        inspected.append(replace(family, starts=[replace(start, extra=extra) for start in family.starts]))
    return inspected
