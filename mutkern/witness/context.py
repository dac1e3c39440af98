"""The jobs that workers do to classify mutants: compile them, replay a witness, and search for one."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from mutkern import cache
from mutkern.compile import triton, versions
from mutkern.corpus.edges import aligned, ragged, usual_choices, with_choices
from mutkern.corpus.loader import PROBLEM_FILE, load_problem
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device import Target, open_device
from mutkern.device.gpu.queues import use_one_queue
from mutkern.errors import Halted, MutkernError
from mutkern.witness import fingerprints, reach
from mutkern.witness.candidates import shared_pool
from mutkern.witness.fingerprints import Fingerprint
from mutkern.witness.judge import Judge, Judgement
from mutkern.witness.no_reference import with_reference
from mutkern.witness.search import Budget, Search, search
from mutkern.workers.pool import Failure, Result

_STAGES = ("corpus", "ptx", "compile", "device", "witness")


def warm_up(target: Target) -> None:
    """Does slow set-up once, before the workers are forked. It must not start CUDA."""
    triton.warm_up(target.arch, is_all_routed=target.device == "cpu")
    cache.code_version(*_STAGES)
    versions()
    if target.device == "cpu":
        from mutkern.device.simulator.machine import compile_scheduler

        compile_scheduler()
    else:
        use_one_queue()


@dataclass(frozen=True)
class ProblemContext:
    """Names a problem and a device, in a form that can be sent to a worker with each job."""

    folder: Path
    digest: str  # of the problem and its originals
    calibrators: tuple[Program, ...]
    target: Target
    attached: tuple[Path, ...] = ()

    @property
    def cache_key(self) -> str:
        """Identifies everything that a result depends on, other than the variant and the input."""
        return _cache_key(self)  # cached by value: each job brings a new copy of its context

    def judge(self) -> Judge:
        return _judge(self)

    def validate_originals(self) -> None:
        """Raises unless the originals agree with the reference on ordinary inputs."""
        judge = self.judge()
        ordinary = [judge.validate_originals(make(judge.problem)) for make in (ragged, aligned)]
        usual = [with_choices(judge.problem, ragged(judge.problem), c) for c in usual_choices(judge.problem)]
        ordinary += [judge.validate_originals(recipe) for recipe in usual[1:]]
        if not any(recipe.is_legal(judge.problem) for recipe in (*usual, aligned(judge.problem))):
            raise MutkernError(f"{self.folder / PROBLEM_FILE}: no sizes were found that `where` allows")
        if not any(ordinary):
            raise MutkernError(
                f"{self.folder / PROBLEM_FILE}: on uniform legal inputs the reference is not finite, "
                "or does not fit the outputs' types. If that is right, declare Tensor(..., non_finite=)"
            )

    def validate_thoroughly(self) -> None:
        """Raises unless the originals agree with the reference on all of the search's standard inputs."""

        def validate() -> None:
            for recipe in shared_pool(self.judge().problem):
                self.judge().case(recipe)

        cache.remember("validated", self.cache_key, validate)

    def probes(self, original: Program) -> tuple[list[Recipe], set[str], set[int]]:
        """Also returns the device functions that were compiled, and a solution's lines that never run."""

        def choose() -> object:
            judge = self.judge()
            with reach.calls_in(original) as called:
                probes, functions = fingerprints.choose_probes(judge.loaded, original, judge.device)
            unreached = reach.unreached_lines(original, called, functions)
            return [probe.to_json() for probe in probes], sorted(functions), unreached

        key = cache.digest(self.cache_key, original.sources)
        stored, functions, unreached = cache.remember("probes", key, choose)
        return [*map(Recipe.from_json, stored)], set(functions), set(unreached)

    def fingerprints(self, programs: Sequence[Program], probe: Recipe) -> list[Fingerprint]:
        keys = {p: cache.digest(self.cache_key, p.sources, probe.to_json()) for p in programs}
        stored = {program: cache.get("fingerprints", keys[program]) for program in programs}
        found = {program: Fingerprint(*json.loads(data)) for program, data in stored.items() if data}
        missing, judge = [program for program in programs if program not in found], self.judge()
        taken = fingerprints.take_fingerprints(judge.problem, missing, probe, judge.device)
        for program, result in zip(missing, taken, strict=True):
            cache.put("fingerprints", keys[program], json.dumps(astuple(result)).encode())
            found[program] = result
        return [found[program] for program in programs]

    def confirm(self, program: Program, recipes: Sequence[Recipe]) -> tuple[Recipe | None, Judgement]:
        """The first of these inputs on which the variant is wrong on this device, if any."""
        judge = self.judge()
        for recipe in recipes:
            runner = judge.runner(program)  # without the state that another input may have left
            key = cache.digest(self.cache_key, program.sources, recipe.to_json())
            stored = cache.remember("judgements", key, lambda: asdict(judge.check(runner, recipe)))  # noqa: B023
            judgement = msgspec.convert(stored, Judgement)
            if recipe.needs_gpu:
                torch.cuda.empty_cache()  # the next worker needs that memory
            if judgement.symptom:
                return recipe, judgement
        return None, Judgement()

    def search(
        self, program: Program, progress: Search, budget: Budget
    ) -> tuple[Search, tuple[Recipe, ...], Judgement]:
        judge = self.judge()
        return search(judge, judge.runner(program), progress, budget)


def contained(original: Program, job: Callable[..., Result], *arguments: Any) -> Result | Failure:
    """Does a job. An error in that of a KernelBench solution must not end the audit of the others."""
    try:
        return job(*arguments)
    except MutkernError as error:
        if isinstance(error, Halted) or not original.is_solution:
            raise
        return Failure(str(error))


@functools.lru_cache(maxsize=2)
def _judge(context: ProblemContext) -> Judge:
    device, loaded = open_device(context.target), load_problem(context.folder, context.attached)
    if obstacle := context.target.lacks(loaded.problem.capability):
        raise MutkernError(f"{loaded.problem.name}: {obstacle}")
    loaded = with_reference(loaded, device)
    return Judge(loaded, context.calibrators, device, context.cache_key)


@functools.lru_cache(maxsize=2)
def _cache_key(context: ProblemContext) -> str:
    settings = {name: value for name, value in os.environ.items() if name.startswith("TRITON_")}
    calibrators = [program.sources for program in context.calibrators]
    tools = (cache.code_version(*_STAGES), versions(), settings, astuple(context.target))
    return cache.digest(*tools, context.digest, calibrators)
