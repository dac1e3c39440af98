"""Makes a corpus of the KernelBench solutions that pass `verify`, each at the sizes where it works."""

import logging
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import msgspec

from mutkern import cache
from mutkern.compile import versions
from mutkern.corpus.loader import load_corpus
from mutkern.device import Target
from mutkern.errors import Halted, IncompleteError, MutkernError, describe
from mutkern.files import PathLike
from mutkern.imported import kernelbench
from mutkern.imported.convert import Converted, as_corpus, as_settings, is_kernelbench, write_corpus
from mutkern.imported.declaration import Declaration
from mutkern.imported.kernelbench import Solution, row_for
from mutkern.imported.kernelbench_declare import Fit, convolves
from mutkern.imported.kernelbench_weights import Pairing
from mutkern.imported.settings import Imported, require_known
from mutkern.model import CandidateVerdict, Exclusion
from mutkern.mutate.mutants import make_mutants
from mutkern.report.schema import Unaudited
from mutkern.verification import jobs
from mutkern.verification.batch import judge_all
from mutkern.verification.finding import Finding
from mutkern.verification.task import Benchmark, Rules, Task, read_candidate
from mutkern.witness.candidates import one_size_pool
from mutkern.witness.context import ProblemContext
from mutkern.workers.local import LocalPool
from mutkern.workers.pool import Failure, Pool

_RULES = Rules(keeps_files=False)
_STAGES = ("corpus", "ptx", "compile", "device", "witness", "imported", "verification")
_VALIDATING_INPUTS, _MOST_LISTED = 8, 10


@dataclass
class Screened:
    """How a solution is audited, or else why it is not."""

    why: Exclusion | None = None
    reason: str = ""
    fit: Fit | None = None
    declared: Declaration | None = None
    is_validated: bool = False


def screen(corpus: PathLike | Imported, target: Target, pool: Pool, retries: bool = True) -> Converted:
    """Returns any corpus as a folder of problems. Only KernelBench files need the workers for that.

    With `retries`, a solution that could not be run earlier is tried again, as the machine may have changed.
    """
    if not is_kernelbench(settings := as_settings(corpus)):
        return as_corpus(corpus)
    solutions, rows = kernelbench.read(settings)
    tasks = [task_for(solution, settings, target) for solution in solutions]
    return corpus_of(settings, list(zip(solutions, screen_each(tasks, pool, retries), strict=True)), rows)


def screened_earlier(corpus: PathLike | Imported) -> Converted:
    """Like `screen`, but with the latest result on any device. A solution without one is taken to work."""
    if not is_kernelbench(settings := as_settings(corpus)):
        return as_corpus(corpus)
    solutions, rows = kernelbench.read(settings)
    results = []
    for solution in solutions:
        if (found := _recalled(_key(task_for(solution, settings, Target("cpu", 0, "")), False))) is None:
            try:
                found = Screened(None, "", *kernelbench.assumed_fit(solution, settings))
            except Exception as error:
                found = Screened(Exclusion.NO_PROBLEM, f"{solution.problem}: {describe(error)}")
        results.append((solution, with_default_precision(found)))
    converted = corpus_of(settings, results, rows)
    for row in converted.unaudited:
        logging.getLogger("mutkern").warning(f"{row.file} is left out: {row.reason}.")
    return converted


def task_for(solution: Solution, settings: Imported, target: Target) -> Task:
    name, options = kernelbench.problem_name(solution.problem), replace(settings, path="", solutions=())
    benchmark = Benchmark(name, solution.problem.absolute(), solution.source, options)
    return Task(str(solution.path), read_candidate(solution.path, solution.text), benchmark, _RULES, target)


def screen_each(tasks: Sequence[Task], pool: Pool, retries: bool = True) -> list[Screened]:
    results = [_recalled(_key(task)) for task in tasks]
    results = [
        None if retries and found and found.why is Exclusion.CANNOT_RUN else found for found in results
    ]
    if due := [index for index, found in enumerate(results) if found is None]:
        if isinstance(pool, LocalPool):
            pool.prepare(jobs.warm_up, is_harmless=True)
        for number, finding in judge_all([tasks[index] for index in due], pool):
            results[due[number]] = remember(tasks[due[number]], finding)
        pool.stop_workers()  # they have changed torch's settings, and a checker must find the usual ones
    screened = [found for found in results if found]
    due = [index for index, found in enumerate(screened) if not (found.why or found.is_validated)]
    work = [(tasks[index], screened[index]) for index in due]
    for number, found in pool.stream("Checking originals", _validate, work, _RULES.timeout):
        if isinstance(found, Failure):
            found = Screened(Exclusion.CANNOT_RUN, f"it passed, but cannot be audited: {found.reason}")
        _store(tasks[due[number]], found)
        screened[due[number]] = found
    return screened


def remember(task: Task, finding: Finding) -> Screened:
    """Keeps a result of `verify` for a later audit."""
    result, fitted = finding.result, finding.fitted
    if result.verdict is CandidateVerdict.UNKNOWN:
        found = Screened(Exclusion.CANNOT_RUN, result.detail)
    elif result.verdict is CandidateVerdict.WRONG:
        found = Screened(Exclusion.WRONG, f"it is wrong: {result.detail}")
    elif fitted is None:
        found = Screened(
            Exclusion.TOO_LARGE, "it works only at its stated size, which is too large to search"
        )
    else:
        found = Screened(fit=fitted.fit, declared=fitted.declared)
    is_usual = replace(task.rules, timeout=_RULES.timeout, keeps_files=False) == _RULES
    is_usual &= found.why is not Exclusion.CANNOT_RUN or task.rules.timeout >= _RULES.timeout
    if isinstance(task.problem, Benchmark) and is_usual:
        _store(task, found)
    return found


def _key(task: Task, with_device: bool = True) -> str:
    benchmark = task.problem
    assert isinstance(benchmark, Benchmark)
    device = (astuple(task.target), versions()) if with_device else ()
    given = (task.program.sources, benchmark.name, benchmark.source, repr(benchmark.settings))
    return cache.digest(given, device, cache.code_version(*_STAGES))


def _store(task: Task, found: Screened) -> None:
    for with_device in (True, False):
        cache.put("screened", _key(task, with_device), msgspec.json.encode(found))


def _recalled(key: str) -> Screened | None:
    if (data := cache.get("screened", key)) is None:
        return None
    found = Screened(**(fields := msgspec.json.decode(data)))
    if found.why:
        return Screened(Exclusion(found.why), found.reason)
    fit = Fit(**fields["fit"] | {"pairing": Pairing(**fields["fit"]["pairing"])})
    return replace(found, fit=fit, declared=Declaration(**fields["declared"]))


def _validate(task: Task, found: Screened) -> Screened | Failure:
    """A worker's job. An audit's judge needs inputs on which the solution's own error is small."""
    benchmark = task.problem
    assert isinstance(benchmark, Benchmark)
    found = with_default_precision(found)
    solution = Solution(task.program.path, task.program.name, task.text, benchmark.path, benchmark.source)
    root = corpus_of(replace(benchmark.settings, path=benchmark.path), [(solution, found)], []).root
    try:
        (loaded,) = load_corpus(root)
        make_mutants(loaded, ())  # it may be too large or too deeply nested for that
        judge = ProblemContext(loaded.folder, cache.digest(str(root)), (), task.target).judge()
        inputs = one_size_pool(judge.problem, loaded.originals[0])[:_VALIDATING_INPUTS]
        if any(map(judge.case, inputs)):
            return replace(found, is_validated=True)
    except MutkernError as error:
        if isinstance(error, Halted):
            raise
        return Failure(re.sub(rf"{re.escape(str(root))}/(_[\w-]+/\.\./)?", "", str(error)))
    return Screened(Exclusion.NOT_VALIDATED, "it passed, but no input could tell its mutants from it")


def with_default_precision(found: Screened) -> Screened:
    """`verify` keeps torch's convolutions out of TF32. Under a checker they use it, as by default."""
    if found.declared is None or found.is_validated or not convolves(found.declared.origin):
        return found
    return replace(found, declared=replace(found.declared, tf32=True))


def corpus_of(
    settings: Imported, results: Sequence[tuple[Solution, Screened]], rows: Sequence[Unaudited]
) -> Converted:
    rows = [*rows, *(row_for(s.path, s.name, found.why, found.reason) for s, found in results if found.why)]
    fitted = [
        (_with_others(s), found.fit, found.declared) for s, found in results if found.fit and found.declared
    ]
    if not fitted:
        lines = [f"{row.file}: {row.reason}" for row in rows[:_MOST_LISTED]]
        lines += [f"and {len(rows) - len(lines)} more"] * (len(rows) > len(lines))
        is_unjudged = all(row.reason_code in (Exclusion.NOT_VALIDATED, Exclusion.TOO_LARGE) for row in rows)
        raise (IncompleteError if is_unjudged else MutkernError)(
            "\n".join(["no solution can be audited.", *lines])
        )
    declared = kernelbench.declarations(fitted, settings)
    require_known(replace(settings, sizes={}), (), (name for problem in declared for name in problem.inputs))
    return replace(write_corpus(settings, declared), unaudited=rows)


def _with_others(solution: Solution) -> Solution:
    """Adds the CUDA files in or below its folder that it names."""
    _, *others = read_candidate(solution.path, solution.text).sources
    inside = (file for file in others if not (Path(file[0]).is_absolute() or ".." in Path(file[0]).parts))
    return replace(solution, others=tuple(inside))
