"""The run of a built project's tests on its unchanged code."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace

from mutkern.audit.events import NO_TEST, CannotJudge, KernelLaunched, VariantFailed
from mutkern.checkers.process.events import CudaUsed, NativeKernelUsed
from mutkern.errors import BaselineError
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.tree import line_at
from mutkern.nvcc.functions import Function, functions_of
from mutkern.nvcc.survey import Survey, survey
from mutkern.nvcc.unit import Unit, units_of
from mutkern.subjects.library.baseline import Baseline, require_passing
from mutkern.subjects.library.reach import Test


class NothingCompiled(BaselineError):
    """Neither the build nor the tests have run nvcc, so the mutated files may be NVRTC's."""


class BuiltBaseline(Baseline):
    """Also raises if the build never compiles one of the mutated C++ files."""

    stops_at_jit = False

    def surveys(self) -> list[Survey]:
        """Of the units that have a mutated file."""
        assert self.trial.build is not None
        found = (survey(unit, self.trial.original) for unit in units_of(self.trial.build))
        return [unit for unit in found if unit.places]

    def launching_any(self, kernels: Collection[NativeKernelUsed]) -> list[Test]:
        return [
            t
            for t in self.tests
            if any(k in kernels for k in self.trace.of(NativeKernelUsed, (NO_TEST, *t.scopes)))
        ]

    def _reaches_files(self, test: Test) -> bool:
        return bool(self._seen(test, CudaUsed)) or super()._reaches_files(test)

    def _require_usable(self) -> None:
        if not self.tests:
            require_passing(self.trace, self.failing, self.trial.target.device == "cpu")
        files = [name for name, _ in self.trial.original.sources if not name.endswith(".py")]
        compiled = {place.file for found in self.surveys() for place in found.places}
        if self.collected and len(self.skipped) < len(self.collected):
            for file in (file for file in files if file not in compiled):
                assert self.trial.build is not None
                kind = BaselineError if units_of(self.trial.build) else NothingCompiled
                raise kind(f"nvcc never compiles {file}, in the build or in the tests")
            unused = [file for file in files if not self._using(file)]
            if not self.tests and unused:
                raise BaselineError(f"no test launches a kernel with code from {', '.join(unused)}")
            for file in unused:
                logging.getLogger("mutkern").warning(
                    f"WARNING: no test launches a kernel with code from {file}."
                )
        super()._require_usable()

    def _using(self, file: str) -> list[Test]:
        labels = {function.label for function in functions_of(dict(self.trial.original.sources)[file])}
        return [
            t
            for t in self.tests
            if any(not labels.isdisjoint(used.functions) for used in self._seen(t, CudaUsed))
        ]

    def _require_effect_of(self, file: str, text: str) -> None:
        """A kernel that is made to trap must fail. A helper need not run, but must change the kernel."""
        if file.endswith(".py"):
            return super()._require_effect_of(file, text)
        found = sorted(self._launched_functions(file), key=lambda item: "__global__" not in item[0].signature)
        for function, used in found[:1]:
            edit = (function.body + 1, function.body + 1, "__trap();")
            place = (file, line_at(text, function.body), "cuda")
            forced = Mutant("forced", "", *place, "", "", False, "", self.trial.original, edit)
            test = min(self.launching_any([used]), key=lambda test: test.seconds).name
            events = self.run("Checking that edits take effect", replace(self.trial, mutant=forced), [test])
            codes = {launch.code for launch in events.of(KernelLaunched)}
            is_changed = not codes <= {launch.code for launch in self.trace.of(KernelLaunched)}
            if not is_changed or ("__global__" in function.signature and not events.of(VariantFailed)):
                messages = [e.message for e in events.of(CannotJudge)] + [
                    e.message for e in events.of(VariantFailed)
                ]
                why = "".join(f": {message}" for message in messages[:1])
                raise BaselineError(f"an edit of {function.label} in {file} has no effect on the tests{why}")
        return None

    def _launched_functions(self, file: str) -> Iterator[tuple[Function, NativeKernelUsed]]:
        assert self.trial.build is not None
        functions = functions_of(dict(self.trial.original.sources)[file])
        for used in dict.fromkeys(
            self.trace.of(NativeKernelUsed, [s for test in self.tests for s in test.scopes])
        ):
            found = survey(Unit(self.trial.build, used.unit), self.trial.original)
            labels = found.functions_in(used.name) if any(p.file == file for p in found.places) else ()
            yield from (
                (f, used)
                for f in functions
                if f.label in labels and found.is_marked(f) and found.has(used.name, file, f)
            )

    def has_one_form(self, mutant: Mutant) -> bool:
        """That holds for a launched kernel that is no template, and has no `#if`."""
        text = dict(mutant.original.sources)[mutant.file]
        return mutant.language == "cuda" and any(
            "__global__" in f.signature and f.arguments == "" and not f.mentions & {"endif", "constexpr"}
            for f in functions_of(text)
            if f.holds(*mutant.edit[:2]) and self.reaching(mutant)
        )
