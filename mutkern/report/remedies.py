"""Puts a tried remedy into words. They must say all that a user needs in order to apply it."""

import math
from collections.abc import Sequence

from mutkern.model import UNBOUNDED, Place
from mutkern.report.schema import Remedy, ValueEdit
from mutkern.words import listed

ACCURATE = "`mutkern.testing.assert_accurate`"
HISTORIES = {
    "refilled": "Compare {calls} calls in a row, and write new values into the same tensors for each.",
    "redrawn": "Compare {calls} calls in a row, each with new tensors of other values.",
    "resized": "First make a call with the smallest sizes.",
    "reconfigured": "First make a call with each other combination of arguments and dtypes.",
    "continued": "Compare {calls} calls in a row on the same state tensors.",
}
_PARAMETERS = {
    "shifted": "shift each element by 12% to 62% of its value, or of 1 if it is zero",
    "signed": "shift each element by 12% to 62% of its value, or of 1 if it is zero, and negate half of them",
}
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth")
_LAYOUTS = {
    "reversed": "stored in column-major order",
    "swapped": "stored with its second and third axes swapped, or its only two",
    "padded": "cut from a tensor of NaN that is 3 longer along each axis",
    "stepped": "stored in every second element of a tensor of NaN",
    "offset": "stored one element after the start of its memory",
    "broadcast": "expanded from its first slice",
}
_PLACES = {
    Place.ALL: "all of",
    Place.EVERY_FOURTH: "every fourth element of",
    Place.FIRST_ROW: "the first row of",
}


def change(remedy: Remedy, fault: str, purpose: str = "") -> list[str]:
    """Returns the sentences on the inputs and on how the kernel is called. `fault` is an id."""
    sentences = []
    if remedy.is_witness:
        sentences.append(f"Add the input that `mutkern replay {fault} --no-shrink --export FILE` saves.")
    if remedy.input:
        parts = [f"{name}={x}" for name, x in (*remedy.dims.items(), *remedy.choices.items())]
        parts += [
            *map(_values, remedy.values),
            *(f"{x} {_LAYOUTS.get(way, way)}" for x, way in remedy.layouts.items()),
        ]
        which = _ORDINALS[remedy.input - 1] if remedy.input <= len(_ORDINALS) else f"number {remedy.input}"
        sentences.append(f"Add an input like the checker's {which}, but with {listed(parts)}{purpose}.")
    if remedy.history in HISTORIES:
        sentences.append(HISTORIES[remedy.history].format(calls=1 + remedy.earlier_calls))
    if remedy.parameters in _PARAMETERS:
        inputs = "it" if remedy.input or remedy.is_witness else "each input"
        sentences.append(
            f"Also run {inputs} with other values in each parameter that starts as a constant, the same "
            f"in both models: {_PARAMETERS[remedy.parameters]}. In a checker file, "
            f'`with mutkern.testing.other_parameters("{remedy.parameters}")` does that.'
        )
    wrappers = [f'`mutkern.with_schedule(kernel, "{remedy.schedule}")`'] * bool(remedy.schedule)
    if wrappers := wrappers + ["`mutkern.testing.guarded(kernel, problem)`"] * remedy.guarded:
        inputs = "it" if remedy.input or remedy.is_witness else "each input"
        sentences.append(f"Run {inputs} through {listed(wrappers)}.")
    return sentences


def comparison(remedies: Sequence[Remedy], least_noise: float) -> str:
    """Returns the sentence on the comparison that exposes the faults of all of these remedies."""
    if all(remedy.error is None for remedy in remedies):
        return f"Compare with {ACCURATE}."
    advised = tolerance(remedies, least_noise)
    return "Compare every element, and reject NaN." if advised is None else compare_at(advised)


def tolerance(remedies: Sequence[Remedy], least_noise: float) -> float | None:
    """Returns a tolerance between the noise and the errors of these remedies, if one of those is finite."""
    least = min((remedy.error for remedy in remedies if remedy.error is not None), default=UNBOUNDED)
    if least >= UNBOUNDED:
        return None
    noise = max(least_noise, *(remedy.noise or 0 for remedy in remedies))
    return math.sqrt(max(noise * min(least, max(1.0, 4 * noise)), 0))


def compare_at(tolerance: float) -> str:
    return f"Compare every element with float64 at rtol = atol = {tolerance:.1e}."


def _values(edit: ValueEdit) -> str:
    if edit.low != edit.high:
        return f"{edit.tensor} drawn from {edit.low} to {edit.high}"
    return f"{_PLACES[edit.place]} {edit.tensor} set to {edit.low.replace('nan', 'NaN')}"
