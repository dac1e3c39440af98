"""Compiles variants without running them, and names each by its compiled code."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mutkern import cache
from mutkern.compile import nvrtc
from mutkern.compile.kernel import CompileError, Kernel
from mutkern.corpus.problem import Problem
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device.arguments import bind
from mutkern.device.base import Device, Dim3, Manner, cannot_judge
from mutkern.device.runner import Runner
from mutkern.errors import describe
from mutkern.ptx.extract import fingerprint
from mutkern.witness.candidates import aligned, shared_pool


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    unviable: str = ""  # why it does not compile or cannot be called


class _DryRun(Runner):
    """Notes what would be launched. CUDA kernels are left to be compiled together with others."""

    def __init__(self, program: Program, device: Device) -> None:
        super().__init__(program, device)
        self.launched: list[Kernel | nvrtc.Unit] = []

    def launch_cuda(
        self, unit: nvrtc.Unit, grid: Dim3, block: Dim3, shared: int, args: Sequence[Any]
    ) -> None:
        self.launched.append(unit)

    def launch_compiled(
        self, kernel: Kernel, grid: Dim3, block: Dim3, shared: int, args: Sequence[Any]
    ) -> None:
        self.launched.append(kernel)
        bind(kernel, grid, block, shared, args)

    def attempt(self, problem: Problem, recipe: Recipe) -> Exception | None:
        try:
            self(recipe.build(problem), Manner())
        except Exception as error:
            if cannot_judge(error):
                raise
            return error
        return None


def choose_probes(problem: Problem, original: Program, device: Device) -> list[Recipe]:
    """A few inputs that reach every specialisation of the original that the whole pool does."""
    run, seen, probes = _DryRun(original, device), set[Kernel | nvrtc.Unit](), list[Recipe]()
    for recipe in shared_pool(problem):
        run.launched.clear()
        run.attempt(problem, recipe)
        if not probes or not seen.issuperset(run.launched):
            probes.append(recipe)
        seen.update(run.launched)
    return probes


def take_fingerprints(
    problem: Problem, programs: Sequence[Program], probe: Recipe, device: Device
) -> list[Fingerprint]:
    """Equal for two programs only if their launch code is the same and launches the same compiled code."""
    runs = [_DryRun(program, device) for program in programs]
    errors = [run.attempt(problem, probe) for run in runs]
    units = [item for run in runs for item in run.launched if isinstance(item, nvrtc.Unit)]
    compiled = dict(zip(units, nvrtc.compile_batch(units), strict=True))
    results = []
    for run, error in zip(runs, errors, strict=True):
        built = [compiled[item] if isinstance(item, nvrtc.Unit) else item for item in run.launched]
        error = next((item for item in built if isinstance(item, CompileError)), error)
        code = [
            (fingerprint(kernel.ptx), str(kernel.parameters))
            for kernel in built
            if isinstance(kernel, Kernel)
        ]
        # Launch code that raises only on odd sizes is a fault like any other.
        viable = error is None or (
            not isinstance(error, CompileError) and run.attempt(problem, aligned(problem)) is None
        )
        complaint = "" if error is None else describe(error)
        results.append(
            Fingerprint(cache.digest(_host_code(run.program), code, complaint), "" if viable else complaint)
        )
    return results


def _host_code(program: Program) -> str:
    """The launch code's syntax, without the bodies of Triton functions."""
    text = program.sources[0][1]
    with contextlib.suppress(SyntaxError):
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and any(map(_is_jit, node.decorator_list)):
                node.body = []
        return ast.dump(tree)
    return text


def _is_jit(decorator: ast.expr) -> bool:
    return ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator) in (
        "jit",
        "triton.jit",
    )
