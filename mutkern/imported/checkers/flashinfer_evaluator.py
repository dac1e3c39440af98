"""FlashInfer-Bench's own evaluator for the definition, with its default settings, on each workload.

Only its correctness check runs: nothing is timed.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mutkern import MutkernError, Problem
from mutkern.device.interop.fake_cuda import real_or_fake_cuda
from mutkern.imported.flashinfer_runtime import Reference

try:
    from flashinfer_bench.bench.config import BenchmarkConfig
    from flashinfer_bench.bench.evaluators import resolve_evaluator
    from flashinfer_bench.compile import Runnable, RunnableMetadata
    from flashinfer_bench.data import Definition, Workload
except ImportError as error:
    raise MutkernError(
        f"this checker needs flashinfer-bench installed, with what it imports: {error}"
    ) from None

DEVICE = "cuda:0"


def _default_settings(definition: Any) -> Any:
    if not hasattr(BenchmarkConfig, "default"):  # release 0.1.2 has one set of defaults for all definitions
        return BenchmarkConfig(profile_baseline=False)
    return BenchmarkConfig.default(profile_baseline=False).resolve_eval_config(definition)


def check(kernel: Callable[..., Any], problem: Problem) -> tuple[bool, str]:
    if not isinstance(origin := problem.reference, Reference):
        raise MutkernError(
            "this checker takes only FlashInfer-Bench definitions; for others, use `flashinfer_bench`"
        )
    definition = Definition.model_validate(origin.definition)
    evaluator = resolve_evaluator(definition)
    settings = _default_settings(definition)
    about = RunnableMetadata(
        build_type="python",
        definition_name=definition.name,
        solution_name="variant",
        destination_passing_style=False,
    )
    with real_or_fake_cuda():
        for workload in map(Workload.model_validate, origin.workloads):
            baseline = evaluator.build_baseline(definition, workload, settings, DEVICE, Path(origin.root))
            _, failure = evaluator.check_correctness(
                definition, Runnable(kernel, about), baseline.inputs, baseline.outputs, settings, "", DEVICE
            )
            if failure is not None:
                return False, f"{failure.status.value} on the workload {workload.uuid}"
    return True, ""
