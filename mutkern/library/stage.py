"""Everything that surrounds the user's code in a trial: the mutated text, the device, and the instruments."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
import types
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch.overrides import _get_current_function_mode_stack
from triton import knobs
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from mutkern import cache
from mutkern.audit.isolation import reseed
from mutkern.audit.used_files import UsedFiles
from mutkern.compile import autotune, nvrtc, triton
from mutkern.compile.kernel import Kernel
from mutkern.corpus.overlay import overlaid
from mutkern.device import Target, open_device
from mutkern.device.base import Device, Dim3, KernelCrash, KernelHang, cannot_judge
from mutkern.device.fresh_memory import FreshMemory, beneath_other_modes
from mutkern.device.gpu.driver import has_started
from mutkern.device.interop.fake_cuda import CudaOnCpu
from mutkern.device.interop.intercept import intercept_launches
from mutkern.device.runner import Runner
from mutkern.errors import describe
from mutkern.files import write_atomically
from mutkern.library.calls import Call, Calls
from mutkern.library.import_cache import bytecode_folder, cached_imports
from mutkern.library.journal import Journal
from mutkern.library.plan import Plan
from mutkern.library.signatures import signature_of
from mutkern.library.tracer import Tracer
from mutkern.mutate.cuda_parts import functions_used
from mutkern.patching import patched
from mutkern.ptx.extract import fingerprint

# An edit that leaves the library unable to run at all is no fault that a test could take credit for.
_BROKEN_CODE = (NameError, AttributeError, TypeError, SyntaxError, OutOfResources)
_EPSILONS = {r"\.bf16": 2.0**-7, r"\.f16|\.tf32": 2.0**-10, r"\.f32": 2.0**-23}
_CACHES = ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


class Stage(Runner):
    """On a GPU, kernels that use nothing from a mutated file are left to Triton itself."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.program, cast(Device, _OpenedOnUse(plan.target)))
        plan.journal.parent.mkdir(parents=True, exist_ok=True)
        self.plan, self.journal = plan, Journal(plan.journal)
        on_line = (lambda *place: self.journal.note("line", place)) if plan.task == "survey" else None
        has_python = any(path.suffix == ".py" for path in plan.project.names)
        self._tracer = Tracer(
            plan.project, self, on_line, only_mutated_files=plan.task == "describe" and has_python
        )
        self._calls = Calls(plan, self.journal)
        self._current: Call | None = None
        self._launches = collections.Counter[str]()
        self._in_call = contextlib.ExitStack()
        self._files = {path.resolve(): name for path, name in plan.project.names.items()}

    @contextlib.contextmanager
    def set_up(self) -> Iterator[None]:
        """For the rest of the process: not everything is undone."""
        _keep_out_of_users_files(self.plan)
        run = JITFunction.run
        with (
            cached_imports(),
            self._noting_files(),
            self.calling(self.plan.run_options),
            self.routing_triton() if self.device.is_simulated else contextlib.nullcontext(),
            autotune.frozen(self.plan.choices, self._note_choice, self._is_timed),
            patched(JITFunction, run=lambda *args, **kwargs: self._run_triton(run, *args, **kwargs)),
            overlaid(self.program.library, lambda path: self.journal.note("read", self._files.get(path))),
            FreshMemory(self.plan.run_options.fill),
            intercept_launches(self.program, self),
            # Otherwise a backward pass runs in a thread that is not traced.
            torch.autograd.set_multithreading_enabled(False),
            self._tracer.tracing(self.plan.task != "collect"),
        ):
            self.enter(self.journal.scope)
            yield

    @contextlib.contextmanager
    def _noting_files(self) -> Iterator[None]:
        """A mutant's trials use the files that the original's did, and are spared the cost."""
        used, is_wanted = UsedFiles(Path.cwd()), self.plan.task == "survey" or self.plan.routes_all
        with used.watching() if is_wanted else contextlib.nullcontext():
            yield
        for path in used.paths:
            if path not in self._files:
                self.journal.note("uses", str(path))

    def enter(self, scope: str) -> None:
        """A scope starts from the same random state, whatever ran before it."""
        self.journal.scope = scope
        reseed(self.plan.seed + zlib.crc32(scope.encode()))

    def is_spent(self) -> bool:
        """After a fault on a GPU, every later test would fail."""
        return not self.device.is_simulated and has_started() and self.device.is_broken()

    def begin(self, arguments: dict[str, Any]) -> None:
        # torch turns modes off inside backward() and custom operators.
        if not any(isinstance(mode, FreshMemory) for mode in _get_current_function_mode_stack()):  # type: ignore[no-untyped-call]
            pretence = [CudaOnCpu()] if self.device.is_simulated else []
            self._in_call.enter_context(
                beneath_other_modes(FreshMemory(self.plan.run_options.fill), *pretence)
            )
        if self.plan.task in ("record", "compare", "spoil", "describe"):
            with self._unobtrusively():
                self._current = Call.begin(arguments, self.plan)
                if self.plan.task == "describe" and self._tracer.entry:
                    self._finish_signature = signature_of(self._tracer.entry, self._current)

    def reach(self, name: str) -> None:
        self.journal.note("reached", True)
        if self._current is not None:
            self._current.name = self._current.name or name

    def end(self, result: Any, error: BaseException | None) -> None:
        call, self._current = self._current, None
        if error is not None:
            self.note_failure(error)
        if call is not None and call.name and not self.is_spent():
            with self._unobtrusively():
                if self.plan.task != "describe":
                    self._calls.end(call, result, error)
                elif error is None and self._tracer.entry and call.epsilon:
                    self.journal.note("signature", self._finish_signature(result))
        self._in_call.close()

    @contextlib.contextmanager
    def _unobtrusively(self) -> Iterator[None]:
        """An error here must not reach the test, which would take it for the kernel's."""
        try:
            with torch._C.DisableTorchFunction(), torch.no_grad(), self._tracer.tracing(False):
                yield
        except Exception as error:
            if not self.is_spent():
                self.journal.note("failure", ["error", f"cannot record a call: {describe(error)}"])

    def note_failure(self, error: BaseException) -> None:
        complaint = triton.compile_error(error)
        if cannot_judge(error):
            how = "error"
        elif isinstance(error, KernelCrash | KernelHang):
            how = "crash" if isinstance(error, KernelCrash) else "hang"
        elif complaint or isinstance(error, _BROKEN_CODE) or "PassManager::run failed" in str(error):
            how = "unviable"
        else:
            how = "exception"
        message = describe(complaint or error)
        if how in ("error", "hang") or (self.journal.scope, message) not in self.plan.provoked:
            self.journal.note("failure", [how, message])

    def _run_triton(self, run: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        def launch() -> Any:
            used = self._functions_used(function)
            for place in used:
                self.journal.note("function", place)
            if used:
                self.reach(function.fn.__name__)
            is_ours = self.device.is_simulated or self.plan.routes_all
            is_native = not is_ours and (not used or self.plan.task == "survey")
            with (
                contextlib.nullcontext() if is_native else self.routing_triton(),
                self._tracer.tracing(self.plan.task == "survey"),
            ):
                compiled = run(function, *args, **kwargs)
            if is_native and self._current is not None and compiled is not None:
                self._current.epsilon = max(self._current.epsilon, _epsilon(compiled.asm.get("ptx", "")))
            return compiled

        return self._tracer.call(launch, dict(zip(function.arg_names, args, strict=False)) | kwargs)

    @functools.cache  # noqa: B019, since a stage lasts as long as its process
    def _functions_used(self, kernel: Any) -> list[tuple[str, str]]:
        """Those of mutated files, by a kernel and its helpers."""
        found = [kernel]
        for function in found:
            names = {name for code in _with_nested(function.fn.__code__) for name in code.co_names}
            values = [function.fn.__globals__.get(name) for name in names]
            values += [cell.cell_contents for cell in function.fn.__closure__ or ()]
            values += [vars(m).get(n) for m in values if isinstance(m, types.ModuleType) for n in names]
            for value in values:
                value = getattr(value, "value", value) if type(value).__name__ == "constexpr" else value
                if isinstance(value, JITFunction) and not any(value is known for known in found):
                    found.append(value)
        files = ((self._files.get(Path(f.fn.__code__.co_filename).resolve()), f.fn.__name__) for f in found)
        return [(file, name) for file, name in files if file]

    def _is_timed(self, tuner: Any) -> bool:
        kernel = tuner.fn
        while not isinstance(kernel, JITFunction):
            kernel = kernel.fn
        return (
            self.plan.task == "survey" and not self.device.is_simulated and bool(self._functions_used(kernel))
        )

    def _note_choice(self, *choice: str) -> None:
        self.journal.note("choice", choice)

    def launch_cuda(
        self, unit: nvrtc.Unit, grid: Dim3, block: Dim3, shared: int, args: Sequence[Any]
    ) -> None:
        text = "\n".join((*(header for _, header in unit.headers), unit.source))
        if self.plan.task == "survey":
            self.journal.note("cuda", sorted(functions_used(text, unit.name)))
            is_whole = any(unit.source in source for _, source in self.program.sources)
            if is_whole and not re.search(r"template|#\s*if", text) and "-D" not in "".join(unit.options):
                self.journal.note("unspecialised", unit.name)

        def launch() -> None:
            self.reach(unit.name)
            Runner.launch_cuda(self, unit, grid, block, shared, args)

        self._tracer.call(launch, {f"argument {n}": getattr(a, "value", a) for n, a in enumerate(args, 1)})

    def launch_compiled(
        self, kernel: Kernel, grid: Dim3, block: Dim3, shared: int, args: Sequence[Any]
    ) -> None:
        self._launches[self.journal.scope] += 1
        number = self._launches[self.journal.scope]
        run_options, limits = self.plan.run_options, self.plan.step_limits
        limit = limits.get(self.journal.scope, max(limits.values(), default=run_options.step_limit))
        self.journal.note("code", f"{self.journal.scope} {number} {_fingerprint(kernel.ptx)}")
        with self.calling(replace(run_options, seed=run_options.seed + number, step_limit=limit)) as trace:
            try:
                super().launch_compiled(kernel, grid, block, shared, args)
            except BaseException as error:
                self.note_failure(error)  # now: the library may swallow it
                raise
        if (
            self.plan.task == "record"
            and not (kept := self.plan.folder / "ptx" / _fingerprint(kernel.ptx)).exists()
        ):
            write_atomically(kept, kernel.ptx.encode())
        if self.plan.task in ("record", "run"):
            self.journal.note("work", [trace.steps, trace.cost, number])
        if self._current is not None:
            self._current.epsilon = max(self._current.epsilon, _epsilon(kernel.ptx))
            self._current.stray_write |= trace.stray_write


class _OpenedOnUse:
    """A harness may fork before its first launch, which CUDA forbids once it has started."""

    def __init__(self, target: Target) -> None:
        self._target, self.arch, self.is_simulated = target, target.arch, target.device == "cpu"

    def __getattr__(self, name: str) -> Any:
        return getattr(open_device(self._target), name)


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


_fingerprint = functools.cache(fingerprint)


@functools.cache
def _epsilon(ptx: str) -> float:
    return next((epsilon for types, epsilon in _EPSILONS.items() if re.search(types, ptx)), 2.0**-52)


def _keep_out_of_users_files(plan: Plan) -> None:
    for name in _CACHES:
        os.environ[name] = str(cache.place("tools", name.removesuffix("_DIR").lower()))
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(plan.journal.parent / "hypothesis")
    os.environ["PYTHONPYCACHEPREFIX"] = bytecode_folder()
    # Code that torch compiles launches its kernels past Triton's front end. The interpreter hides faults.
    os.environ["TORCHDYNAMO_DISABLE"] = os.environ["TORCH_COMPILE_DISABLE"] = "1"
    knobs.runtime.interpret = False
