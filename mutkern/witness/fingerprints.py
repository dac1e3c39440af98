"""Compiles variants without running them, and names each by its compiled code."""

import ast
import collections
import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mutkern import cache
from mutkern.compile import nvrtc
from mutkern.compile.kernel import NO_ATTRIBUTES, Attributes, CompileError, Kernel
from mutkern.corpus.edges import aligned, ragged, with_choices
from mutkern.corpus.loader import LoadedProblem
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device.arguments import bind
from mutkern.device.base import Device, Dim3, RunOptions, cannot_judge
from mutkern.device.runner import Runner
from mutkern.errors import describe
from mutkern.mutate.cuda_parts import functions_used
from mutkern.mutate.embedded import is_cuda
from mutkern.ptx.extract import fingerprint, reachable
from mutkern.witness.candidates import one_size_pool, shared_pool

_ONE_SIZE_PROBES = 8  # only launch code that looks at the values could tell these inputs apart


@dataclass(frozen=True)
class Fingerprint:
    """Identifies the code that a variant runs on one input."""

    digest: str
    unviable: str = ""  # why it does not compile or cannot be called


class _DryRun(Runner):
    """Compiles and checks arguments, but runs nothing. Given `deferred`, CUDA kernels only go there."""

    def __init__(self, program: Program, device: Device, problem: Problem) -> None:
        super().__init__(program, device)
        self.problem = problem
        self.launched: list[Kernel] = []
        self.deferred: list[nvrtc.Unit] | None = None
        self.units: set[nvrtc.Unit] = set()  # of every attempt
        self.is_dry = True

    def launch_cuda(
        self,
        unit: nvrtc.Unit,
        grid: Dim3,
        block: Dim3,
        shared: int,
        args: Sequence[Any],
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> None:
        self.units.add(unit)
        if self.deferred is None:
            super().launch_cuda(unit, grid, block, shared, args, attributes)
        else:
            self.deferred.append(unit)

    def launch_compiled(
        self,
        kernel: Kernel,
        grid: Dim3,
        block: Dim3,
        shared: int,
        args: Sequence[Any],
        attributes: Attributes = NO_ATTRIBUTES,
    ) -> None:
        self.launched.append(kernel)
        (bind if self.is_dry else super().launch_compiled)(kernel, grid, block, shared, args, attributes)

    def attempt(self, recipe: Recipe, deferred: list[nvrtc.Unit] | None = None) -> Exception | None:
        self.launched, self.deferred = [], deferred
        if not recipe.is_legal(self.problem):
            return None
        try:
            self(recipe.build(self.problem), RunOptions(), self.problem.form(recipe.choices))
        except Exception as error:
            if cannot_judge(error):
                raise
            return error
        return None


def choose_probes(loaded: LoadedProblem, original: Program, device: Device) -> tuple[list[Recipe], set[str]]:
    """Picks a few inputs that together reach every specialisation of the original's kernels.

    Also names the functions that those kernels contain. No kernel runs here, so a launch that depends on an
    earlier kernel's result may be missing. A KernelBench solution does run on the first input.
    """
    problem = loaded.problem
    pool = (
        one_size_pool(problem, original)[:_ONE_SIZE_PROBES] if loaded.has_one_size else shared_pool(problem)
    )
    run, seen, probes = _DryRun(original, device, problem), set[Kernel](), list[Recipe]()
    every_form = (with_choices(problem, ragged(problem), choices) for choices in problem.combinations[1:])
    for recipe in (*pool, *every_form):
        run.is_dry = bool(probes) or not original.is_solution
        run.attempt(recipe)
        if not probes or not seen.issuperset(run.launched):
            probes.append(recipe)
        seen.update(run.launched)
    functions = _triton_functions(original, {kernel.name for kernel in seen})
    for unit in run.units:
        functions |= functions_used("\n".join((*dict(unit.headers).values(), unit.source)), unit.name)
    return probes, functions


def _triton_functions(program: Program, kernels: set[str]) -> set[str]:
    """The kernels, and every name that they mention directly or through other functions."""
    mentions = collections.defaultdict[str, set[str]](set)
    for tree in (ast.parse(text) for name, text in program.sources if name.endswith(".py")):
        for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
            mentions[function.name].update(re.findall(r"\w+", ast.unparse(function)))
        for alias in (node for node in tree.body if isinstance(node, ast.Assign)):
            mentions[ast.unparse(alias.targets[0])].update(
                node.id for node in ast.walk(alias.value) if isinstance(node, ast.Name)
            )
    return set(reachable(kernels, mentions))


def take_fingerprints(
    problem: Problem, programs: Sequence[Program], probe: Recipe, device: Device
) -> list[Fingerprint]:
    """Compiles each program. Two get one digest only if their launch code and compiled code are equal."""
    runs, units = [_DryRun(program, device, problem) for program in programs], list[nvrtc.Unit]()
    for run in runs:
        if len(run.program.sources) > 1 and not run.program.is_external:  # it calls launch()
            run.attempt(probe, units)
    nvrtc.compile_batch(units)  # into the cache, where the runs below find them
    return [_fingerprint(run, probe) for run in runs]


def _fingerprint(run: _DryRun, probe: Recipe) -> Fingerprint:
    error = run.attempt(probe)
    code = [(fingerprint(kernel.ptx), str(kernel.parameters)) for kernel in run.launched]
    complaint = "" if error is None else describe(error)
    # Launch code that raises only on odd sizes, or only with some choices, is a fault like any other.
    others = (with_choices(run.problem, aligned(run.problem), c) for c in run.problem.combinations)
    legal = (recipe for recipe in others if recipe.is_legal(run.problem))
    unviable = error is not None and (isinstance(error, CompileError) or all(map(run.attempt, legal)))
    return Fingerprint(cache.digest(host_code(run.program), code, complaint), complaint if unviable else "")


def host_code(program: Program) -> str:
    """The syntax of the launch code, which is equal for two programs that differ only in their kernels."""
    return "\n".join(_without_kernels(text) for name, text in program.sources if name.endswith(".py"))


def _without_kernels(text: str) -> str:
    """The syntax, without the bodies of Triton functions and without CUDA in strings."""
    with contextlib.suppress(SyntaxError):
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and any(map(is_jit, node.decorator_list)):
                node.body = []
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and is_cuda(node.value):
                node.value = ""
        return ast.dump(tree)
    return text


def is_jit(decorator: ast.expr) -> bool:
    name = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator)
    return name in ("jit", "triton.jit", "gluon.jit")  # under any other jit, a body may run on the host
