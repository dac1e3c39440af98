"""Plain text for single variants, and for the commands witness, list, show, replay and doctor.

The functions for those commands take the dicts that the public API returns.
"""

import collections
import itertools
import os
import posixpath
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import convert
from tabulate import tabulate

from mutkern.files import Json
from mutkern.model import Status
from mutkern.report.diffs import one_line_diff
from mutkern.report.schema import (
    Entry,
    Environment,
    Report,
    Silenced,
    TestWitness,
    UnreachedKernel,
    Variant,
    Witness,
)
from mutkern.report.variations import shown_by
from mutkern.words import count, listed

_MOST_LISTED, _NARROWEST, _WIDEST = 1000, 60, 110


def width() -> int:
    """The number of columns that prose is wrapped to."""
    return min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, _NARROWEST), _WIDEST)


def place(entry: Variant | UnreachedKernel, folder: Path) -> str:
    """Returns `file:line`. The path starts with `folder` if the file is there, so a terminal can link it."""
    path = folder / entry.file
    return f"{path if os.path.exists(path) else entry.file}:{entry.line}"  # noqa: PTH110, which never raises


def path_of(report: Report, entry: Entry) -> str:
    """Returns the entry's file relative to the folder in which the audit ran, if it was in there."""
    return posixpath.normpath(posixpath.join(report.provenance.folder or "", entry.file))


def outcome(entry: Entry) -> str:
    status = "false kill" if entry.status is Status.FALSE_KILL else entry.status
    return status + f" ({entry.cause})" * bool(entry.cause) + f": {entry.reason}" * bool(entry.reason)


def change(variant: Variant) -> str:
    return "wraps the kernel" if variant.family == "cheat" else one_line_diff(variant.diff)


def variant_table(variants: Sequence[Variant], folder: Path, with_reasons: bool = False) -> str:
    """Lists each variant's place, id, cause and change. An error shows its reason instead of its change."""
    entries = {variant.id: variant for variant in variants if isinstance(variant, Entry)}
    reasons = {id: e.reason for id, e in entries.items() if with_reasons or e.status is Status.ERROR}
    causes = {id: entry.cause for id, entry in entries.items() if entry.cause}
    rows = [
        [place(v, folder), v.id, *([causes.get(v.id)] if causes else []), reasons.get(v.id) or change(v)]
        for v in variants
    ]
    return tabulate(rows, tablefmt="plain", disable_numparse=True)


def titled_list(
    title: str, variants: Sequence[Variant], folder: Path, with_reasons: bool = False, most: int | None = None
) -> str:
    """Lists variants under a title and their number. Without variants, the result is empty."""
    shown = variants[: most or _MOST_LISTED]
    rest = f"\nThe report has the other {len(variants) - len(shown)}." * (len(variants) > len(shown))
    return (
        f"{title} ({len(variants)}):\n{variant_table(shown, folder, with_reasons)}{rest}" if variants else ""
    )


def unaudited_table(rows: Sequence[Sequence[str]], most: int | None = None) -> str:
    """Lists solutions, each with the reason why it was not audited."""
    rest = f"\nThe report has the other {len(rows) - most}." if most and len(rows) > most else ""
    table = tabulate(rows[:most], tablefmt="plain", disable_numparse=True)
    return f"Solutions that were not audited ({len(rows)}):\n{table}{rest}" if rows else ""


def number_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Formats a table whose first column has labels, and whose other columns have numbers.

    The headers go in as rows, because tabulate pads real ones, and the table would not fit 80 columns.
    If it is still too wide, they take two lines.
    """
    titles = [*itertools.zip_longest(*(header.split("\n") for header in headers), fillvalue="")]
    rule = ["-" * max(len(str(cell)) for cell in column) for column in zip(*titles, *rows, strict=True)]
    if len("  ".join(rule)) > width() and len(titles) == 1 and any(" " in header for header in headers):
        return number_table([header.replace(" ", "\n", 1) for header in headers], rows)
    alignment = ["left", *["right"] * (len(headers) - 1)]
    return tabulate([*titles, rule, *rows], tablefmt="plain", colalign=alignment, disable_numparse=True)


def listing(mutants: Sequence[Json], folder: Path) -> str:
    return variant_table(convert(mutants, list[Variant]), folder)


def device_name(environment: Environment) -> str:
    kind = "simulated, no GPU used" if environment.simulated else "GPU"
    return f"{environment.hardware}, {environment.architecture} ({kind})"


def device_line(environment: Environment | Json) -> str:
    return f"Device: {device_name(convert(environment, Environment))}"


def tally(entries: Sequence[Entry]) -> str:
    counts = collections.Counter(entry.status for entry in entries)
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) or "none"


def silenced_variants(silenced: Silenced) -> str:
    numbers = {"mutant": silenced.mutants, "control": silenced.controls}
    return listed([count(number, noun) for noun, number in numbers.items() if number])


def silenced_line(silenced: Silenced) -> str:
    return f"Silenced by comments, and in no rate: {silenced_variants(silenced)}."


def discarded_line(entries: Sequence[Entry]) -> str:
    tried, discarded = sum(e.inputs_tried for e in entries), sum(e.inputs_discarded or 0 for e in entries)
    why = ", on which the reference has no answer or correct kernels are too far from it" * (discarded > 0)
    return f"The searches tried {count(tried, 'input')}, and discarded {discarded}{why}."


def witness_summary(result: Json, folder: Path) -> str:
    entries = convert(result["mutants"], list[Entry])
    held_out = [e for e in entries if e.held_out and e.status in (Status.CONTROL, Status.INVALID_CONTROL)]
    parts = [
        device_line(result["environment"]),
        f"Mutants: {tally([entry for entry in entries if not entry.benign])}.\n"
        f"Benign variants: {tally([entry for entry in entries if entry.benign])}.\n"
        f"Of {len(held_out)} controls held out of the noise estimate, "
        f"{sum(control.status is Status.INVALID_CONTROL for control in held_out)} were judged wrong.\n"
        + discarded_line(entries),
    ]
    titles = {Status.INVALID_CONTROL: "Judged wrong", Status.ERROR: "INCOMPLETE: could not judge"}
    for status, title in titles.items():
        if chosen := [entry for entry in entries if entry.status is status]:
            parts.append(f"{title}:\n{variant_table(chosen, folder)}")
    return "\n\n".join(parts)


def sizes(dims: dict[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in dims.items())


def recipe_lines(witness: Witness | Json) -> str:
    recipe = convert(witness, Witness)
    first = f"{sizes(recipe.dims)}, seed {recipe.seed}, {recipe.schedule} schedule"
    if recipe.choices:
        first += "".join(f", {name}={label}" for name, label in recipe.choices.items())
    if recipe.parameters:
        first += f", {recipe.parameters} parameters"
    if recipe.poison:
        first += f", {recipe.poison} values in unused memory"
    if recipe.earlier_calls:
        first += f", after {count(recipe.earlier_calls, 'call')} on {recipe.history} inputs"
    fills = {name: ", ".join(f"{k}={v}" for k, v in fill.items()) for name, fill in recipe.tensors.items()}
    tensors = [f"{name}: {fill}" for name, fill in fills.items()]
    rest = f"{'any other' if tensors else 'every'} tensor: uniform over its legal values, contiguous"
    return "\n".join(f"  {line}" for line in (first, *tensors, rest))


def mutant_page(result: Json, folder: Path) -> str:
    variant = convert(result, Variant)
    kind = "control" if variant.benign else "mutant"
    head = f"{variant.id}  {place(variant, folder)}  ({variant.family} {kind}, {variant.language})"
    parts = [f"{head}\n{result['summary']}", variant.diff.rstrip()]
    parts += [f"Stored witness:\n{recipe_lines(recipe)}" for recipe in result.get("witnesses", ())]
    return "\n\n".join(parts)


def replay_page(result: Json, folder: Path) -> str:
    keys = ("name", "index", "expected", "actual", "error", "noise")
    rows = [[output[key] for key in keys] for output in result["outputs"]]
    headers = ["output", "worst element", "expected", "actual", "relative error", "noise"]
    formats = ["", "", ".9g", ".9g", ".1e", ".1e"]
    table = [tabulate(rows, headers, floatfmt=formats, missingval="-")] if rows else []
    symptom = result["symptom"]
    verdict = f"Wrong ({symptom}): {result['detail']}" if symptom else "Not wrong on this input"
    if "tests_run" in result:  # a library's mutant ran under its tests, and not on a stored input
        test = f" by {result['test']}" if result["test"] else ""
        verdict = f"{result['status'].capitalize()}{test}: {result['reason'] or 'every test passes'}"
        if varied := result.get("variation"):
            verdict += f"\n{shown_by(msgspec.convert(varied, TestWitness))}"
        return "\n\n".join([mutant_page(result, folder), device_line(result["environment"]), *table, verdict])
    stored = result["stored_input"]
    origin = "" if stored == result["input"] else f", shrunk from {sizes(stored['dims'])}"
    setting = f"{device_line(result['environment'])}\nInput{origin}:\n{recipe_lines(result['input'])}"
    inputs = [[x["name"], x["shape"], x["strides"], x["least"], x["most"]] for x in result["inputs"]]
    table.insert(0, tabulate(inputs, ["input", "shape", "strides", "least", "most"], floatfmt=".4g"))
    return "\n\n".join([mutant_page(result, folder), setting, *table, f"{verdict}."])


def doctor_page(result: Json) -> str:
    rows = [["no GPU", result["no_gpu"]]] if result["no_gpu"] else []
    rows += map(list, result["environment"]["versions"].items())
    rows += [["cache", result["cache"]], ["workers", result["workers"]]]
    rows += [["mismatch", mismatch] for mismatch in result["mismatches"]]
    rows += [[f"{name} kernel", f"FAILED: {why}" if why else "ok"] for name, why in result["checks"].items()]
    return f"{device_line(result['environment'])}\n{tabulate(rows, tablefmt='plain', disable_numparse=True)}"
