"""A library as the subject. It declares no legal inputs, so those of its tests stand in for them."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mutkern import cache
from mutkern.audit.checker import Trial
from mutkern.audit.subject import Result, Subject
from mutkern.audit.trials import Trials
from mutkern.changes import Changes
from mutkern.compile import versions
from mutkern.corpus.program import Program
from mutkern.device import Target
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike
from mutkern.model import VARIATIONS
from mutkern.mutate.gaps import Region
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule_files import load_rules
from mutkern.report.privacy import shown, without_paths
from mutkern.selection import Catalogue
from mutkern.subjects.library.baseline import NeedsNvcc
from mutkern.subjects.library.built.baseline import NothingCompiled
from mutkern.subjects.library.built.compiler import CompilingTrials
from mutkern.subjects.library.built.planner import BuiltPlanner
from mutkern.subjects.library.built.setup import builds_itself, built
from mutkern.subjects.library.planner import LibraryPlanner
from mutkern.subjects.library.precision import precision_named
from mutkern.subjects.library.sources import has_cuda, lines_of_tests, mutants_of, read_sources
from mutkern.subjects.library.variations.limits import Limits
from mutkern.subjects.library.variations.search import SearchOptions
from mutkern.witness.state import Classification, ProblemState, skipped
from mutkern.workers.pool import Pool


class LibrarySubject(Subject):
    """Some files of a library. With a `corpus`, its problems are also searched for witnesses."""

    def __init__(
        self,
        files: Sequence[str],
        rule_folders: Sequence[str],
        corpus: PathLike | None = None,
        precision: str | None = None,
        variations: int = VARIATIONS,
        legal: Mapping[str, str] | None = None,
        writes_patch: bool = True,
        build: str | None = None,
        out: PathLike | None = None,
    ) -> None:
        if build is not None and (corpus is not None or not build.strip()):
            raise MutkernError(
                "--build does not go with --corpus" if build.strip() else "the build command is empty"
            )
        self._build, self.mutates_host_code = build, build is not None
        self._left_out = [Path(out).resolve()] if out else []
        self.program, self._corpus = read_sources(files), corpus
        self._precision = precision_named(precision) if precision else None
        self.root, self.rules = self.program.folder, {rule.name: rule for rule in load_rules(rule_folders)}
        self.mutants = mutants_of(
            self.program, list(self.rules.values()), self._precision, self.mutates_host_code
        )
        self.programs = [self.program]
        names = [name for name, _ in self.program.sources]
        self.name, paths = ", ".join(names), tuple(self.root / name for name in names)
        self._problems = [] if corpus is None else Catalogue.load(corpus, rule_folders, paths).problems
        self.settings = {"corpus": corpus and Path(corpus).resolve().name, "mutate": names}
        self.words = [word for path in paths for word in ("--mutate", shown(path))]
        self.words += ["--corpus", shown(corpus)] if corpus else []
        if build:
            self.settings["build"] = without_paths(build)
            self.words += ["--build", without_paths(build)]
        if precision:
            self.settings["precision"] = precision
            self.words += ["--precision", precision]
        self._search = SearchOptions(variations, limits := Limits(legal or {}), writes_patch)
        if variations != VARIATIONS:
            self.settings["variations"] = variations
            self.words += ["--variations", str(variations)]
        if legal:
            self.settings["legal"] = limits.limits
            self.words += [word for pair in limits.limits.items() for word in ("--legal", "=".join(pair))]

    def start(self, chosen: Sequence[Mutant], target: Target, pool: Pool) -> str:
        self._target = target
        self._states = [ProblemState(loaded, mutants, target, pool) for loaded, mutants in self._problems]
        problems = [state.digests for state in self._states]
        built = [self.settings["build"]] if self._build else []
        return cache.digest(self.program.sources, self.settings.get("precision"), problems, *built)[:16]

    def planner(self, trials: Trials, likely: Sequence[Mutant]) -> LibraryPlanner:
        controls = {m: self.rules[m.rule].calibrates for m in self.mutants if m.benign}
        identity = cache.digest(
            cache.code_version("."), versions(), repr(self._target), self.settings.get("precision")
        )
        search = replace(self._search, identity=identity)
        trial = Trial(self.program, self._target, trials.seed)
        rest = (likely, self._states, self._precision, controls, search)

        def as_built(command: str | None, is_built_by_checker: bool = False) -> LibraryPlanner:
            trials.pool.progress("Building", 0, 1)
            build, files = built(self.program, self.mutants, command, self._target, self._left_out)
            trials.pool.progress("Building", 1, 1)
            trials.log.depend_on(sorted({*files} - self.program.library.keys()), trials.name)
            own = replace(trial, build=replace(build, is_built_by_checker=is_built_by_checker))
            own_search = replace(search, identity=cache.digest(identity, build.folder.name))
            return BuiltPlanner(CompilingTrials(**vars(trials)), own, *rest[:-1], own_search)

        if self._build:
            return as_built(self._build)
        if builds_itself(trials.checker, self.program):
            with contextlib.suppress(NothingCompiled):  # make may only start tests that use CuPy
                return as_built(None, is_built_by_checker=True)
        try:
            return LibraryPlanner(trials, trial, *rest)
        except NeedsNvcc:
            return as_built(None)
        except MutkernError as error:
            if self._target.device == "cpu" or self._corpus or not has_cuda(self.program):
                raise
            # NVRTC cannot follow every extension that builds itself.
            try:
                return as_built(None)
            except NothingCompiled:
                raise error from None

    def classify(self, mutants: Sequence[Mutant], elsewhere: Sequence[Mutant]) -> list[Classification]:
        return [skipped(mutant, self._target) or Classification(mutant) for mutant in mutants]

    def gaps(self, programs: Iterable[Program]) -> list[Region]:
        tests = {self.root / f: lines_of_tests(text) for f, text in self.program.sources if f.endswith(".py")}
        return [gap for gap in super().gaps(self.programs) if gap.line not in tests.get(gap.path, ())]

    def changed(
        self, changes: Changes, chosen: list[Mutant], global_files: set[Path]
    ) -> tuple[list[Mutant], Path | None]:
        files = global_files | set(changes.edited_in([Path(self._corpus)] if self._corpus else []))
        culprit = changes.first_among(files - {self.root / name for name, _ in self.program.sources})
        return chosen if culprit else changes.touching(chosen), culprit


def describe_replay(result: Result) -> Json:
    """Gives the keys of a corpus's replay, with a row for the worst call of each function's output."""
    differences = result.run.differences if result.run else ()
    worst = {(d.function, d.output): d for d in sorted(differences, key=lambda d: d.severity)}
    outputs = [
        dict(zip(("index", "expected", "actual"), d.worst or (None, None, None), strict=True))
        | {"name": f"{d.output or 'the call'} of {d.function}", "test": d.test, "symptom": d.symptom}
        | {"error": None if d.symptom else d.severity, "noise": max(d.floors, default=None)}
        for d in reversed(worst.values())
    ]
    judgement = result.classified.judgement
    return {"detail": judgement.detail if judgement else "", "inputs": [], "outputs": outputs}
