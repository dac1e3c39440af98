"""Groups the misses of a report by their cause, and says what to do about each group."""

import collections
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from mutkern.model import Aspect, Cause
from mutkern.report.schema import DimCoverage, Entry, Explanation, Finding, Head, TensorCoverage, Window
from mutkern.report.tolerance import errors
from mutkern.words import VALUES, count, listed, roughly

# For each cause and aspect: what is wrong with the checker, and the remedy. `{faults}` becomes "3 faults".
_FIXED = {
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
    Cause.MEMORY: "guarded and poisoned memory",
    Cause.SCHEDULE: "another schedule",
    Cause.HISTORY: "earlier calls",
}


class _Key(NamedTuple):
    """What the misses of one finding have in common. An empty string stands for any."""

    cause: Cause
    aspect: Aspect
    subject: str
    problem: str


def findings(faults: Sequence[Entry], head: Head, windows: Sequence[Window]) -> list[Finding]:
    """Returns a finding for each group of misses that have the same cause, the largest group first."""
    groups = collections.defaultdict(list)
    for fault in faults:
        if fault.cause and fault.explanation:
            groups[_key(fault.cause, fault.explanation, fault.problem)].append(fault)
    result = []
    for key, misses in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
        details = [miss.explanation for miss in misses if miss.explanation]
        if (key.cause, key.aspect) in _FIXED:
            text, remedy = _fixed(key, details)
        elif key.cause is Cause.TOLERANCE:
            window = next((window for window in windows if window.problem == key.problem), None)
            text, remedy = _tolerance(key.subject, misses, window, head.reference)
        else:
            text, remedy = _inputs(key, details, head)
        finding = Finding(
            problem=key.problem or None,
            cause=key.cause,
            aspect=key.aspect or None,
            subject=key.subject or None,
            faults=len(misses),
            text=text + _further_needs(details),
            remedy=remedy,
            mutants=[miss.id for miss in misses],
        )
        result.append(finding)
    return result


def _key(cause: Cause, detail: Explanation, problem: str) -> _Key:
    aspect = Aspect.PATTERN if detail.aspect is Aspect.SMALL else detail.aspect
    aspect = Aspect.NONE if cause is Cause.CHANCE else aspect
    subject = "" if cause is Cause.LAYOUT else detail.subject or ""
    is_general = (cause, aspect) in _FIXED and not detail.subject
    return _Key(cause, aspect, subject, "" if is_general else problem)


def _fixed(key: _Key, details: Sequence[Explanation]) -> tuple[str, str]:
    text, remedy = _FIXED[key.cause, key.aspect]
    if key.subject and "{subject}" not in text:
        text = text.removesuffix(".") + " in {subject}."
    calls = 1 + max((detail.needs for detail in details if isinstance(detail.needs, int)), default=0)
    text = text.format(faults=count(len(details), "fault"), subject=key.subject or "the kernel")
    return text, remedy.format(calls=calls)


def _tolerance(
    subject: str, misses: Sequence[Entry], window: Window | None, reference: str
) -> tuple[str, str]:
    sizes = errors(misses)
    size = f" and errors of {min(sizes):.1e} to {max(sizes):.1e}" if len(sizes) > 1 else ""
    text = f"The tolerance{f' for {subject}' if subject else ''} is too loose: "
    text += f"{count(len(misses), 'fault')} passed with wrong outputs{size}."
    if window is None:
        return text, "Tighten it. `mutkern init` and `mutkern suite` calibrate a tolerance."
    text += f" The error of correct variants is at most {window.low:.1e}."
    if window.exists:
        middle = (window.low * window.high) ** 0.5 or window.high / 8
        return text, f"Compare with {reference} at rtol = atol = {middle:.1e}."
    return text, (
        "No single value of rtol = atol separates these faults from the correct variants. Scale the "
        "tolerance by each output's magnitude and allow for its rounding, as `mutkern suite` does."
    )


def _inputs(key: _Key, details: Sequence[Explanation], head: Head) -> tuple[str, str]:
    """Describes misses that need other inputs, against the inputs that the checker did try."""
    reached = {coverage.problem: coverage for coverage in head.coverage}[key.problem]
    needs = [detail.needs for detail in details]
    if key.cause is Cause.SHAPE:
        return _shape(key.subject, reached.dims[key.subject], needs)
    if key.cause is Cause.LAYOUT:
        return _layout(details, reached.tensors)
    if key.aspect is Aspect.OPTION:
        return _option(key.subject, (reached.choices or {})[key.subject].reached, needs)
    if key.aspect in (Aspect.SPECIAL, Aspect.TOGETHER):
        return _special(key.subject, key.aspect, needs)
    if key.aspect is Aspect.PATTERN:
        return _pattern(key.subject, needs)
    return _range(key.subject, key.aspect, reached.tensors[key.subject], needs)


def _need(number: int) -> str:
    return f"{count(number, 'fault')} {'needs' if number == 1 else 'need'}"


def _shape(name: str, dim: DimCoverage, needs: Sequence[Any]) -> tuple[str, str]:
    reached, common = dim.reached, [size for size, _ in collections.Counter(needs).most_common(3)]
    if len(reached) <= 3:
        was = f"was {'always' if len(reached) == 1 else 'only'} {listed(reached, 'or')}"
    elif dim.tile and not any(size % dim.tile for size in reached):
        was = f"was always a multiple of {dim.tile}"
    else:
        was = f"took {len(reached)} sizes from {reached[0]} to {reached[-1]}"
    text = f"{name} {was}; it can be {dim.legal}. {_need(len(needs))} another size."
    return text, f"Add {listed([f'{name}={size}' for size in common])}."


def _layout(details: Sequence[Explanation], tensors: dict[str, TensorCoverage]) -> tuple[str, str]:
    names = [name for name in tensors if any(detail.subject == name for detail in details)]
    was_strided = any(tensors[name].strided for name in names)
    state = "laid out in too few ways" if was_strided else "always contiguous"
    verb = "was" if len(names) == 1 else "were"
    text = f"{listed(names)} {verb} {state}. {_need(len(details))} other strides."
    return text, f"Pass views with {listed(sorted({str(detail.needs) for detail in details}))} axes."


def _option(name: str, reached: Sequence[str], needs: Sequence[Any]) -> tuple[str, str]:
    """Describes misses that need another dtype or argument, or an optional input given or left out."""
    wanted = sorted(set(needs))
    if set(wanted) & set(reached):
        text = f"{name} was {listed(wanted, 'or')} in too few kinds of call. {_need(len(needs))} more."
    else:
        was = f"was {'always' if len(reached) == 1 else 'only'} {listed(reached, 'or')}"
        text = f"{name} {was}. {_need(len(needs))} it to be {listed(wanted, 'or')}."
    return (
        text,
        f"Repeat each call with {listed([f'{name}={x}'.replace('=given', ' given') for x in wanted])}.",
    )


def _special(names: str, aspect: Aspect, needs: Sequence[Any]) -> tuple[str, str]:
    """Describes misses that need an infinity, a NaN or a padding index, in one tensor or in several."""
    kinds = sorted({re.sub(r"-?\d+", r"the padding index \g<0>", x).replace("nan", "NaN") for x in needs})
    if aspect is Aspect.TOGETHER:
        text = f"{names} never held {listed(kinds, 'or')} together. {_need(len(needs))} that."
        return text, f"Add inputs in which {names} hold {listed(kinds)} at the same places."
    text = f"{names} never held {listed(kinds, 'or')} where it matters. {_need(len(needs))} that."
    return text, f"Add inputs in which some elements of {names}, and then all, are {listed(kinds)}."


def _pattern(name: str, needs: Sequence[Any]) -> tuple[str, str]:
    """Describes misses that need a value pattern (given by name) or small values (given by scale)."""
    kinds = [VALUES[need] for need in needs if isinstance(need, str)]
    scales = [need for need in needs if not isinstance(need, str)]
    kinds += [f"scaled down to {min(scales, default=0):.0e} of the range"] * len(scales)
    common = [kind for kind, _ in collections.Counter(kinds).most_common(3)]
    text = f"{name} lacks some kinds of value. {_need(len(needs))} one of them."
    return text, f"Add inputs with {listed([f'{name} {kind}' for kind in common])}."


def _range(name: str, aspect: Aspect, tensor: TensorCoverage, needs: Sequence[Any]) -> tuple[str, str]:
    """Describes misses that need lower, higher or larger values than the checker passed."""
    (low, high), least, most = tensor.reached or [], tensor.low or 0, tensor.high or 0
    went, limit, more = {
        Aspect.BELOW: (f"below {roughly(low)}", f"{least:g}", "lower"),
        Aspect.ABOVE: (f"above {roughly(high)}", f"{most:g}", "higher"),
        Aspect.BEYOND: (f"beyond ±{roughly(max(-low, high))}", f"±{max(-least, most):g}", "larger"),
    }[aspect]
    first = max(needs) if aspect is Aspect.BELOW else min(needs)
    text = f"{name} never went {went}; the legal range goes to {limit}. {_need(len(needs))} {more} values; "
    text += f"{'it' if len(needs) == 1 else 'the first'} appears near {roughly(first)}."
    return text, f"Add inputs on which {name} goes to {limit}, and stays there."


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
