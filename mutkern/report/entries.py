"""Turns the engine's results into the entries of a report."""

import functools
import os
import platform
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

import mutkern
from mutkern.audit.checker import Verdict
from mutkern.audit.events import Outcome
from mutkern.audit.subject import Original, Result
from mutkern.audit.trials import Run
from mutkern.compile import versions
from mutkern.corpus.program import Program
from mutkern.corpus.recipe import Recipe
from mutkern.device import Target
from mutkern.model import UNPROVED, Exclusion, Status
from mutkern.mutate.gaps import Region
from mutkern.mutate.mutants import Mutant
from mutkern.report import schema
from mutkern.report.odds import odds
from mutkern.report.privacy import without_paths
from mutkern.witness.state import Classification

_NO_RUN = Run(Verdict(Outcome.SKIPPED))


def environment(target: Target) -> schema.Environment:
    driver = {"cuda_driver": target.driver} if target.driver else {}
    return schema.Environment(
        device="cpu" if target.device == "cpu" else "cuda",
        simulated=target.device == "cpu",
        hardware=target.hardware,
        architecture=f"sm_{target.capability or target.arch}",
        versions={
            "mutkern": mutkern.__version__,
            "python": platform.python_version(),
            **versions(),
            **driver,
        },
    )


def describe_mutant(mutant: Mutant, root: Path) -> schema.Variant:
    fields: dict[str, Any] = {name: getattr(mutant, name) for name in schema.Variant.__struct_fields__}
    fields["file"] = _file(mutant.original.folder, mutant.file, root)
    return schema.Variant(**fields)


def describe_classification(classified: Classification, root: Path) -> schema.Entry:
    judgement = classified.judgement
    entry = schema.Entry(
        **structs.asdict(describe_mutant(classified.mutant, root)),
        status=classified.status,
        reason=without_paths(classified.detail, root) or None,
        reason_code=classified.reason,
        duplicate_of=classified.duplicate_of,
        witness=_witness(classified.witness) if classified.witness else None,
        severity=judgement.severity if judgement else None,
        symptom=judgement.symptom if judgement else None,
        inputs_tried=classified.tried,
        inputs_discarded=classified.discarded or msgspec.UNSET,
        variation=classified.variation or msgspec.UNSET,
    )
    if classified.mutant.benign:
        entry.held_out, entry.changes_bits = not classified.mutant.calibrates, classified.changes_bits
    return entry


def describe_result(result: Result, root: Path, has_tests: bool = False) -> schema.Entry:
    entry = describe_classification(result.classified, root)
    run = result.run if result.run and not result.classified.reason else _NO_RUN
    entry.status, entry.how, entry.error = result.status, run.verdict.how, run.error
    entry.reason = entry.reason or without_paths(run.verdict.message, root) or None
    is_repeated = result.runs > 1 and result.classified.reason in (None, *UNPROVED)
    entry.repeats = odds(result.rejections, result.runs) if is_repeated else None
    if has_tests:
        entry.test = run.verdict.test
        entry.tests_run = result.run.verdict.tests_run if result.run and not entry.duplicate_of else 0
    if not result.mutant.benign:
        entry.exposed, entry.cause, entry.explanation = run.exposed, None, None
    if found := run.cause:
        entry.cause = found.cause
        entry.explanation = schema.Explanation(
            aspect=found.aspect,
            subject=found.subject or None,
            needs=found.needs,
            also=list(found.also),
            remedy=found.remedy,
        )
    return entry


def describe_originals(originals: Iterable[Original], root: Path) -> Iterator[schema.Original]:
    """A library is one program. It gets an entry for each file, as its mutants are grouped by file."""
    for original in originals:
        runs, program = list(original.runs.values()), original.program
        rejections = sum(run.verdict.outcome is Outcome.REJECTED for run in runs)
        inputs = {repr([(name, seen.tensors) for name, seen in run.coverage.items()]) for run in runs}
        status = Status.ACCEPTED if original.accepted_seeds else Status.SKIPPED
        for name in [program.own_file] if original.problem else dict(program.sources):
            yield schema.Original(
                problem=original.problem.name if original.problem else Path(name).stem,
                file=_file(program.folder, name, root),
                status=Status.FALSE_KILL if rejections == len(runs) else status,
                runs=len(runs),
                rejections=rejections,
                inputs_vary=len(inputs) > 1,
                error=runs[0].error,
            )


def describe_failures(originals: Iterable[Original], root: Path) -> Iterator[schema.Unaudited]:
    for original in originals:
        if verdict := original.failure:
            reason = f"the checker gave no verdict on it: {without_paths(verdict.message, root)}"
            yield schema.Unaudited(
                file=original.program.title, reason_code=Exclusion.NO_VERDICT, reason=reason
            )


def describe_regions(regions: Iterable[Region], root: Path) -> list[schema.Gap]:
    fields = (dict(vars(region)) for region in regions)
    return [schema.Gap(file=os.path.relpath(own.pop("path"), root), **own) for own in fields]


def describe_sources(originals: Iterable[Program], root: Path) -> dict[str, str]:
    return {_file(o.folder, name, root): text for o in originals for name, text in o.sources[o.is_solution :]}


@functools.lru_cache(maxsize=4096)
def _witness(recipe: Recipe) -> schema.Witness:
    """Faults with the same witness share its description, which is most of an entry's size."""
    return msgspec.convert(recipe.to_json(), schema.Witness)


@functools.lru_cache(maxsize=1024)
def _file(folder: Path, name: str, root: Path) -> str:
    return os.path.relpath(folder / name, root)
