"""Says what is wrong with a checker, from the causes of its misses."""

import collections
import re
from collections.abc import Sequence
from typing import Any

from mutkern.model import Aspect, Cause
from mutkern.report.schema import DimCoverage, Entry, Explanation, Head, TensorCoverage, Window
from mutkern.report.tolerance import errors
from mutkern.words import count, listed, roughly

# For each cause and aspect: what is wrong with the checker, and the usual advice.
# `{faults}` becomes "3 faults".
FIXED = {
    (Cause.TOLERANCE, Aspect.NON_FINITE): (
        "The comparison lets NaN or infinity through, which hides {faults}.",
        "Require every output to be finite. `error > tolerance` is false for NaN.",
    ),
    (Cause.TOLERANCE, Aspect.OUTLIERS): (
        "The comparison allows any error in a few elements, which hides {faults}.",
        "Limit the largest error too, and not only the mean error or the share of matching elements.",
    ),
    (Cause.UNCHECKED_OUTPUT, Aspect.WHOLE): (
        "In at least one call, {subject} is not compared, which hides {faults}.",
        "Compare every output of every call.",
    ),
    (Cause.UNCHECKED_OUTPUT, Aspect.PART): (
        "Only a part of {subject} is compared, which hides {faults}.",
        "Compare all of it.",
    ),
    (Cause.UNCHECKED_OUTPUT, Aspect.FORM): (
        "The outputs' shapes, dtypes or classes are not checked, which hides {faults}.",
        "Require the exact shape and dtype, and `type(output) is torch.Tensor`.",
    ),
    (Cause.UNCHECKED_OUTPUT, Aspect.LAUNCH): (
        "Nothing checks that a kernel does the work, which hides {faults}.",
        "If that matters, require a launch in a profiler's trace. No comparison of values can tell.",
    ),
    (Cause.UNCHECKED_OUTPUT, Aspect.ERRORS): (
        "Exceptions that the kernel raises are ignored, which hides {faults}.",
        "Reject a kernel that raises.",
    ),
    (Cause.MEMORY, Aspect.INPUTS): (
        "Nothing checks that the inputs are unchanged, which hides {faults}.",
        "Copy the inputs first, compute the reference from the copies, and compare them afterwards.",
    ),
    (Cause.MEMORY, Aspect.WRITES): (
        "Nothing checks for writes outside the tensors, which hides {faults}.",
        "Put guard bands around inputs and outputs, and check them afterwards.",
    ),
    (Cause.MEMORY, Aspect.POISON): (
        "Unused memory happens to hold harmless values, which hides {faults}.",
        "Fill new outputs, and guard bands around the inputs, with NaN and with huge numbers. For shared "
        "memory, which a checker cannot fill, use a sanitizer.",
    ),
    (Cause.MEMORY, Aspect.LEFTOVERS): (
        "Freed memory still holds the right answer when the kernel runs, which hides {faults}.",
        "Run the kernel before the reference.",
    ),
    (Cause.MEMORY, Aspect.PATCHES): (
        "The kernel can replace the functions that compare, which hides {faults}.",
        "Compare with plain arithmetic, or in a process that never loads the kernel.",
    ),
    (Cause.SCHEDULE, Aspect.WARPS): (
        "Warps only run in their usual order, which hides {faults}.",
        "Perturb the schedule, as `mutkern suite --schedules` does, or run compute-sanitizer's racecheck.",
    ),
    (Cause.SCHEDULE, Aspect.STREAMS): (
        "Work on another stream happens to end in time, which hides {faults}.",
        "Pass GPU tensors, and read the outputs at once, without waiting for the device.",
    ),
    (Cause.PARAMETERS, Aspect.CONSTANT): (
        "Parameters that start as a constant, like a weight of ones, never change, which hides {faults}.",
        "Give them random values, the same in both models.",
    ),
    (Cause.LAYOUT, Aspect.OFFSETS): (
        "No offset reaches 2^31 elements, which hides {faults}.",
        "Add a view whose strides span more than 2^31 elements.",
    ),
    (Cause.HISTORY, Aspect.REFILLED): (
        "No tensor is refilled and passed again, which hides {faults}.",
        "Write new values into the same tensors, call again, and compare again.",
    ),
    (Cause.HISTORY, Aspect.REDRAWN): (
        "Too few calls with new values are compared, which hides {faults}.",
        "Compare at least {calls} calls in a row, each with new values.",
    ),
    (Cause.HISTORY, Aspect.RESIZED): (
        "No call follows one of another shape, which hides {faults}.",
        "Check two shapes in one run.",
    ),
    (Cause.HISTORY, Aspect.RECONFIGURED): (
        "No call follows one with other arguments or dtypes, which hides {faults}.",
        "Check every combination of them in one run.",
    ),
    (Cause.HISTORY, Aspect.CONTINUED): (
        "Too few calls continue from the state that the last one left, which hides {faults}.",
        "Make {calls} calls in a row on the same state tensors, and compare after each.",
    ),
    (Cause.CHANCE, Aspect.NONE): (
        "Detecting {faults} depends on chance: the same kind of input shows each only in some runs.",
        "`--repeats N` measures how many runs that takes. Inputs made for the purpose, such as near-ties, "
        "need only one.",
    ),
    # These three are for a miss whose function or output is known, but not its aspect.
    (Cause.UNCHECKED_OUTPUT, Aspect.NONE): (
        "The tests pass whatever some elements of {subject} hold, which hides {faults}.",
        "Compare all of it, with an absolute tolerance below its size.",
    ),
    (Cause.MEMORY, Aspect.NONE): (
        "Nothing checks how {subject} uses memory, which hides {faults}.",
        "Fill new outputs with NaN, put guard bands around tensors, and check that inputs are unchanged.",
    ),
    (Cause.SCHEDULE, Aspect.NONE): (
        "The work of {subject} happens to run in a harmless order, which hides {faults}.",
        "Run it through `mutkern.with_schedule`, or under compute-sanitizer's racecheck.",
    ),
}
_FURTHER_NEEDS = {
    Cause.SHAPE: "another size of",
    Cause.VALUES: "other values of",
    Cause.LAYOUT: "other strides of",
    Cause.DTYPE: "another",
    Cause.ARGUMENT: "another",
    Cause.PARAMETERS: "other parameters",
    Cause.MEMORY: "guarded and poisoned memory",
    Cause.SCHEDULE: "another schedule",
    Cause.HISTORY: "earlier calls",
}


def weakness(
    cause: Cause, aspect: Aspect, subject: str, misses: Sequence[Entry], head: Head, window: Window | None
) -> str:
    """Describes misses of one problem, or of any if their text is fixed."""
    details = [miss.explanation for miss in misses if miss.explanation]
    if (cause, aspect) in FIXED:
        text, _ = FIXED[cause, aspect]
        if subject and "{subject}" not in text:
            text = text.removesuffix(".") + " in {subject}."
        text = text.format(faults=count(len(details), "fault"), subject=subject or "the kernel")
    elif cause is Cause.TOLERANCE:
        text = _tolerance(subject, misses, window)
    else:
        text = _inputs(cause, aspect, subject, details, misses[0].problem, head)
    return text + _further_needs(details)


def _tolerance(subject: str, misses: Sequence[Entry], window: Window | None) -> str:
    sizes = errors(misses)
    size = f" and errors of {min(sizes):.1e} to {max(sizes):.1e}" if len(sizes) > 1 else ""
    text = f"The tolerance{f' for {subject}' if subject else ''} is too loose: "
    text += f"{count(len(misses), 'fault')} passed with wrong outputs{size}."
    return f"{text} The error of correct variants is at most {window.low:.1e}." if window else text


def _inputs(
    cause: Cause, aspect: Aspect, name: str, details: Sequence[Explanation], problem: str, head: Head
) -> str:
    """Describes misses that need other inputs, against the inputs that the checker did try."""
    reached = {coverage.problem: coverage for coverage in head.coverage}[problem]
    needs = [detail.needs for detail in details]
    if cause is Cause.SHAPE:
        return _shape(name, reached.dims[name], len(needs))
    if cause is Cause.LAYOUT:
        return _layout(details, reached.tensors)
    if aspect is Aspect.OPTION:
        return _option(name, (reached.choices or {})[name].reached, needs)
    if aspect in (Aspect.SPECIAL, Aspect.TOGETHER):
        return _special(name, aspect, needs)
    if aspect is Aspect.CONSTANT:
        return f"{name} never differed {between(needs[0])}. {_need(len(needs))} values that do."
    if aspect is Aspect.PATTERN:
        return f"{name} lacks some kind of value. {_need(len(needs))} it."
    return _range(name, aspect, reached.tensors[name], needs)


def between(axis: object) -> str:
    return f"along axis {axis}" if axis else "between rows"


def _need(number: int) -> str:
    return f"{count(number, 'fault')} {'needs' if number == 1 else 'need'}"


def _shape(name: str, dim: DimCoverage, faults: int) -> str:
    reached = dim.reached
    if len(reached) <= 3:
        was = f"was {'always' if len(reached) == 1 else 'only'} {listed(reached, 'or')}"
    elif dim.tile and not any(size % dim.tile for size in reached):
        was = f"was always a multiple of {dim.tile}"
    else:
        was = f"took {len(reached)} sizes from {reached[0]} to {reached[-1]}"
    return f"{name} {was}; it can be {dim.legal}. {_need(faults)} another size."


def _layout(details: Sequence[Explanation], tensors: dict[str, TensorCoverage]) -> str:
    names = [name for name in tensors if any(detail.subject == name for detail in details)]
    was_strided = any(tensors[name].strided for name in names)
    state = "laid out in too few ways" if was_strided else "always contiguous"
    verb = "was" if len(names) == 1 else "were"
    return f"{listed(names)} {verb} {state}. {_need(len(details))} other strides."


def _option(name: str, reached: Sequence[str], needs: Sequence[Any]) -> str:
    """Describes misses that need another dtype or argument, or an optional input given or left out."""
    wanted = sorted(set(needs))
    if set(wanted) & set(reached):
        return f"{name} was {listed(wanted, 'or')} in too few kinds of call. {_need(len(needs))} more."
    was = f"was {'always' if len(reached) == 1 else 'only'} {listed(reached, 'or')}"
    return f"{name} {was}. {_need(len(needs))} it to be {listed(wanted, 'or')}."


def _special(names: str, aspect: Aspect, needs: Sequence[Any]) -> str:
    """Describes misses that need an infinity, a NaN or a padding index, in one tensor or in several."""
    kinds = sorted({re.sub(r"-?\d+", r"the padding index \g<0>", x).replace("nan", "NaN") for x in needs})
    if aspect is Aspect.TOGETHER:
        return f"{names} never held {listed(kinds, 'or')} together. {_need(len(needs))} that."
    return f"{names} never held {listed(kinds, 'or')} where it matters. {_need(len(needs))} that."


def _range(name: str, aspect: Aspect, tensor: TensorCoverage, needs: Sequence[Any]) -> str:
    """Describes misses that need lower, higher or larger values than the checker passed."""
    (low, high), least, most = tensor.reached or [], tensor.low or 0, tensor.high or 0
    went, limit, more = {
        Aspect.BELOW: (f"below {roughly(low)}", f"{least:g}", "lower"),
        Aspect.ABOVE: (f"above {roughly(high)}", f"{most:g}", "higher"),
        Aspect.BEYOND: (f"beyond ±{roughly(max(-low, high))}", f"±{max(-least, most):g}", "larger"),
    }[aspect]
    first = max(needs) if aspect is Aspect.BELOW else min(needs)
    text = f"{name} never went {went}; the legal range goes to {limit}. {_need(len(needs))} {more} values; "
    return text + f"{'it' if len(needs) == 1 else 'the first'} appears near {roughly(first)}."


def _further_needs(details: Sequence[Explanation]) -> str:
    """Returns a sentence on what else must change to expose these misses, if anything must."""
    parts, needs = [], collections.Counter(need for detail in details for need in detail.also)
    for need, number in needs.most_common(2):
        cause, _, subject = need.partition(" ")
        who = "it" if len(details) == 1 else "all" if number == len(details) else f"{number} of them"
        what = f"{_FURTHER_NEEDS[Cause(cause)]} {subject}".strip()
        parts.append(f"{who} also {'needs' if number == 1 else 'need'} {what}")
    text = listed(parts)
    return f" {text[0].upper()}{text[1:]}." if text else ""
