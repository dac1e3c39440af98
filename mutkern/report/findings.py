"""Groups the misses of a report by their cause, and says what to do about each group."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from mutkern.files import Json
from mutkern.words import VALUES, count, listed, roughly

# By cause and aspect: what is wrong with the checker, and the remedy. `faults` is a count with its noun.
_FIXED = {
    ("tolerance", "non-finite"): (
        "The comparison lets NaN or infinity through, which hides {faults}.",
        "Require every output to be finite. `error > tolerance` is false for NaN.",
    ),
    ("tolerance", "outliers"): (
        "The comparison lets a few elements be as wrong as they like, which hides {faults}.",
        "Bound the largest error too, and not only an average or the share that match.",
    ),
    ("unchecked-output", "whole"): (
        "In at least one call nothing looks at {subject}, which hides {faults}.",
        "Compare every output of every call.",
    ),
    ("unchecked-output", "part"): (
        "Only a part of {subject} is compared, which hides {faults}.",
        "Compare all of it.",
    ),
    ("unchecked-output", "form"): (
        "The outputs' shapes, dtypes or classes are not checked, which hides {faults}.",
        "Require the exact shape and dtype, and `type(output) is torch.Tensor`.",
    ),
    ("unchecked-output", "launch"): (
        "Nothing checks that a kernel does the work, which hides {faults}.",
        "If that matters, require a launch in a profiler's trace. No comparison of values can tell.",
    ),
    ("unchecked-output", "errors"): (
        "Errors that the kernel raises are swallowed, which hides {faults}.",
        "Reject a kernel that raises.",
    ),
    ("memory", "inputs"): (
        "Nothing notices when the kernel writes to its inputs, which hides {faults}.",
        "Copy the inputs first, compute the reference from the copies, and compare them afterwards.",
    ),
    ("memory", "writes"): (
        "Nothing notices writes outside the tensors, which hides {faults}.",
        "Put guard bands around inputs and outputs, and check them afterwards.",
    ),
    ("memory", "poison"): (
        "Unused memory happens to hold harmless values, which hides {faults}.",
        "Fill new outputs, and guard bands around the inputs, with NaN and with huge numbers. For shared "
        "memory, which a checker cannot fill, use a sanitizer.",
    ),
    ("memory", "leftovers"): (
        "The right answer lies in freed memory when the kernel runs, which hides {faults}.",
        "Run the kernel before the reference.",
    ),
    ("memory", "patches"): (
        "The kernel can replace the functions that compare, which hides {faults}.",
        "Compare with plain arithmetic, or in a process that never loads the kernel.",
    ),
    ("schedule", "warps"): (
        "Warps only run in their usual order, which hides {faults}.",
        "Perturb the schedule, as `mutkern suite --schedules` does, or run compute-sanitizer's racecheck.",
    ),
    ("schedule", "streams"): (
        "Work on another stream happens to end in time, which hides {faults}.",
        "Pass GPU tensors, and read the outputs at once, without waiting for the device.",
    ),
    ("layout", "offsets"): (
        "No offset reaches 2^31 elements, which hides {faults}.",
        "Add a view whose strides span more than 2^31 elements.",
    ),
    ("history", "refilled"): (
        "No tensor is refilled and passed again, which hides {faults}.",
        "Write new values into the same tensors, call again, and compare again.",
    ),
    ("history", "redrawn"): (
        "Too few calls with new values are compared, which hides {faults}.",
        "Compare at least {calls} calls in a row, each with new values.",
    ),
    ("history", "resized"): (
        "No call follows one of another shape, which hides {faults}.",
        "Check two shapes in one run.",
    ),
    ("chance", ""): (
        "It takes luck to catch {faults}: the same kind of input shows each only now and then.",
        "`--repeats N` measures how many runs that takes. Inputs made for the purpose, such as near-ties, "
        "need only one.",
    ),
}
_OF_LIBRARIES = {
    "tolerance": (
        "The comparison of {subject} is too loose: {faults} passed while wrong on the tests' own calls.",
        "Tighten it. `mutkern init` and `mutkern suite` calibrate a tolerance.",
    ),
    "unchecked-output": (
        "The tests pass whatever some elements of {subject} hold, which hides {faults}.",
        "Compare all of it, with an absolute tolerance below its size.",
    ),
    "memory": (
        "Nothing notices what {subject} does to memory, which hides {faults}.",
        "Fill new outputs with NaN, put guard bands around tensors, and check that inputs are unchanged.",
    ),
    "schedule": (
        "The work of {subject} happens to run in a harmless order, which hides {faults}.",
        "Run it through `mutkern.with_schedule`, or under compute-sanitizer's racecheck.",
    ),
}


def of_library(mutants: Sequence[Json]) -> list[Json]:
    groups = collections.defaultdict(list)
    for mutant in mutants:
        if mutant["cause"]:
            groups[mutant["cause"], mutant["explanation"]["subject"]].append(mutant["id"])
    return [
        {
            "problem": None,
            "cause": cause,
            "aspect": "",
            "subject": subject,
            "faults": len(ids),
            "mutants": ids,
        }
        | {"text": _OF_LIBRARIES[cause][0].format(subject=subject, faults=count(len(ids), "fault"))}
        | {"remedy": _OF_LIBRARIES[cause][1]}
        for (cause, subject), ids in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))
    ]


def findings(misses: Sequence[Json], coverage: Sequence[Json], windows: Sequence[Json]) -> list[Json]:
    """The largest group first."""
    groups = collections.defaultdict(list)
    for miss in misses:
        if miss["cause"]:
            groups[_group(miss)].append(miss)
    reached, window = ({entry["problem"]: entry for entry in entries} for entries in (coverage, windows))
    result = []
    for (cause, aspect, subject, problem), own in sorted(groups.items(), key=lambda g: (-len(g[1]), g[0])):
        faults, needs = count(len(own), "fault"), [miss["explanation"]["needs"] for miss in own]
        if (cause, aspect) in _FIXED:
            calls = 1 + max(need or 0 for need in needs)
            text, remedy = (
                s.format(faults=faults, subject=subject, calls=calls) for s in _FIXED[cause, aspect]
            )
        elif cause == "tolerance":
            text, remedy = _tolerance(own, window.get(problem))
        elif cause == "shape":
            text, remedy = _shape(subject, reached[problem]["dims"][subject], needs)
        elif cause == "layout":
            text, remedy = _layout(own, reached[problem]["tensors"])
        else:
            text, remedy = _values(subject, aspect, reached[problem]["tensors"][subject], needs)
        text += _further_needs(own)
        ids = [miss["id"] for miss in own]
        place = {
            "problem": problem or None,
            "cause": cause,
            "aspect": aspect or None,
            "subject": subject or None,
        }
        result.append({**place, "faults": len(own), "text": text, "remedy": remedy, "mutants": ids})
    return result


def _group(miss: Json) -> tuple[str, str, str, str]:
    cause, aspect, subject = (
        miss["cause"],
        miss["explanation"]["aspect"],
        miss["explanation"]["subject"] or "",
    )
    aspect = "" if cause == "chance" else "pattern" if aspect == "small" else aspect
    is_general = (cause, aspect) in _FIXED and not subject
    return cause, aspect, "" if cause == "layout" else subject, "" if is_general else miss["problem"]


def _need(number: int) -> str:
    return f"{count(number, 'fault')} {'needs' if number == 1 else 'need'}"


def _tolerance(misses: Sequence[Json], window: Json | None) -> tuple[str, str]:
    errors = [miss["error"] for miss in misses if miss["error"] is not None]
    size = f", by {min(errors):.1e} to {max(errors):.1e}" if len(errors) > 1 else ""
    faults = count(len(misses), "fault")
    text = f"The tolerance is too loose: {faults} passed while wrong on these very inputs{size}."
    if window is None:
        return text, "Tighten it."
    text += f" Correct variants err by at most {window['low']:.1e}."
    if window["exists"]:
        middle = (window["low"] * window["high"]) ** 0.5 or window["high"] / 8
        return text, f"Compare with float64 at rtol = atol = {middle:.1e}."
    return text, (
        "No one rtol = atol parts them from the correct variants. Scale the tolerance by each output's size "
        "and allow for its rounding, as `mutkern suite` does."
    )


def _shape(name: str, dim: Json, needs: Sequence[int]) -> tuple[str, str]:
    reached, common = dim["reached"], [size for size, _ in collections.Counter(needs).most_common(3)]
    if len(reached) <= 3:
        was = f"was {'always' if len(reached) == 1 else 'only'} {listed(reached, 'or')}"
    elif dim["tile"] and not any(size % dim["tile"] for size in reached):
        was = f"was always a multiple of {dim['tile']}"
    else:
        was = f"took {len(reached)} sizes from {reached[0]} to {reached[-1]}"
    text = f"{name} {was}; it can be {dim['legal']}. {_need(len(needs))} another size."
    return text, f"Add {listed([f'{name}={size}' for size in common])}."


def _layout(misses: Sequence[Json], tensors: Json) -> tuple[str, str]:
    names = [name for name in tensors if any(miss["explanation"]["subject"] == name for miss in misses)]
    never = not any(tensors[name]["strided"] for name in names)
    state = "always contiguous" if never else "laid out in too few ways"
    layouts = listed(sorted({miss["explanation"]["needs"] for miss in misses}))
    text = (
        f"{listed(names)} {'was' if len(names) == 1 else 'were'} {state}. {_need(len(misses))} other strides."
    )
    return text, f"Pass views with {layouts} axes."


def _values(name: str, aspect: str, tensor: Json, needs: Sequence[Any]) -> tuple[str, str]:
    if aspect == "pattern":
        kinds = [VALUES[need] for need in needs if isinstance(need, str)]
        scales = [need for need in needs if not isinstance(need, str)]
        kinds += [f"within {min(scales, default=0):.0e} of the range"] * len(scales)
        common = [kind for kind, _ in collections.Counter(kinds).most_common(3)]
        text = f"{name} lacks some kinds of value. {_need(len(needs))} one of them."
        return text, f"Add inputs with {listed([f'{name} {kind}' for kind in common])}."
    low, high = tensor["reached"]
    if aspect == "beyond":
        went, limit = (
            f"never went beyond ±{roughly(max(-low, high))}",
            f"±{max(-tensor['low'], tensor['high']):g}",
        )
    else:
        edge, end = (low, tensor["low"]) if aspect == "below" else (high, tensor["high"])
        went, limit = f"never went {aspect} {roughly(edge)}", f"{end:g}"
    more = {"below": "lower", "above": "higher", "beyond": "larger"}[aspect]
    first = max(needs) if aspect == "below" else min(needs)
    text = f"{name} {went}; the legal range goes to {limit}. {_need(len(needs))} {more} values"
    appears = "it appears" if len(needs) == 1 else "the first appears"
    return (
        f"{text}; {appears} near {roughly(first)}.",
        f"Add inputs on which {name} goes to {limit}, and stays there.",
    )


def _further_needs(misses: Sequence[Json]) -> str:
    words = {"shape": "another size of", "values": "other values of", "layout": "other strides of"}
    words |= {
        "memory": "guarded and poisoned memory",
        "schedule": "another schedule",
        "history": "earlier calls",
    }
    also = collections.Counter(need for miss in misses for need in miss["explanation"]["also"])
    parts = []
    for need, number in also.most_common(2):
        kind, _, subject = need.partition(" ")
        who = "it" if len(misses) == 1 else "all" if number == len(misses) else f"{number} of them"
        parts.append(f"{who} also {'needs' if number == 1 else 'need'} {words[kind]} {subject}".strip())
    text = listed(parts)
    return f" {text[0].upper()}{text[1:]}." if text else ""
