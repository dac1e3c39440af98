"""The user's settings for a corpus in another benchmark's format."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from mutkern.errors import MutkernError

EVERY_INPUT = "*"
WEIGHTS = ("seed", "copy")


@dataclass(frozen=True)
class Imported:
    """KernelBench files or a FlashInfer-Bench data set, for use as a corpus.

    Neither format declares its legal inputs, so these settings can describe them. For example,
    `Imported("level1", sizes={"batch_size": (1, 64)}, ranges={"*": (-1, 1)})`.

    `solutions` lists KernelBench solutions that are not under `path`. `sizes` gives a constant or an axis one
    value, or a (lowest, highest) pair. `ranges` gives the legal values of an input, and the key "*" means
    every floating-point input. KernelBench sizes that are not given are reduced until the tensors have at
    most `max_elements` in total. `weights` says whether a solution gets the model's weights from the same
    "seed" or as a "copy". By default either will do.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    solutions: Sequence[str | os.PathLike[str]] = ()
    sizes: Mapping[str, int | tuple[int, int]] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    max_elements: int = 2**16
    weights: str | None = None

    def __post_init__(self) -> None:
        if self.weights not in (None, *WEIGHTS):
            raise MutkernError(f"weights must be {' or '.join(WEIGHTS)}, not {self.weights!r}")
        for name, (low, high) in size_ranges(self).items():
            if not (isinstance(low, int) and isinstance(high, int) and 1 <= low <= high):
                raise MutkernError(f"the size {name} needs positive integers, the least first")
        for name, (least, most) in self.ranges.items():
            if not (math.isfinite(least) and math.isfinite(most) and least <= most):
                raise MutkernError(f"the range of {name} needs finite numbers, the least first")
        if self.max_elements < 1:
            raise MutkernError(f"max_elements must be above zero, not {self.max_elements}")


def size_ranges(settings: Imported) -> dict[str, tuple[int, int]]:
    return {name: (size, size) if isinstance(size, int) else size for name, size in settings.sizes.items()}


def as_options(settings: Imported, name: Callable[[str | os.PathLike[str]], str]) -> list[str]:
    """The command-line options for these settings. `name` formats each path."""
    pairs = [("--corpus", name(settings.path)), *(("--solution", name(file)) for file in settings.solutions)]
    for option, table in (("--size", size_ranges(settings)), ("--range", settings.ranges)):
        pairs += [(option, f"{key}={low}:{high}") for key, (low, high) in table.items()]
    if settings.max_elements != Imported(settings.path).max_elements:
        pairs.append(("--max-elements", str(settings.max_elements)))
    pairs += [("--weights", settings.weights)] if settings.weights else []
    return [word for pair in pairs for word in pair]


def given_range(settings: Imported, name: str, is_real: bool) -> tuple[float, float] | None:
    return settings.ranges.get(name) or (settings.ranges.get(EVERY_INPUT) if is_real else None)


def require_known(settings: Imported, sizes: Iterable[str], inputs: Iterable[str]) -> None:
    for kind, given, known in (("size", settings.sizes, set(sizes)), ("input", settings.ranges, set(inputs))):
        if unknown := given.keys() - known - {EVERY_INPUT}:
            raise MutkernError(f"there is no {kind} {min(unknown)}; there are: {', '.join(sorted(known))}")
