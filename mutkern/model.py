"""The vocabulary that every stage shares. The values of these enums are the words that reports store."""

import collections
from collections.abc import Iterable
from enum import StrEnum
from typing import Protocol, TypeVar

FAMILIES = ("boundary", "sync", "precision", "arithmetic", "cheat")  # in the order that reports show
PRECISIONS = ("float64", "float32", "tf32", "float16", "bfloat16")  # that a library can be held to
VARIATIONS = 48  # of a library's tests, unless the user asks for another number

# A fault's severity is its largest relative error, and it is severe above this.
SEVERE = 1e-2
# The severity of a result that has no finite error, such as a NaN or a crash. JSON has no infinity.
UNBOUNDED = 1e30


class Status(StrEnum):
    """What a report says of one variant."""

    DETECTED = "detected"
    MISSED = "missed"
    ACCEPTED = "accepted"
    FALSE_KILL = "rejected"
    # A variant has one of these two while no checker has run on it.
    FAULT = "fault"
    CONTROL = "control"
    # The rest are outside the rates.
    UNDECIDED = "undecided"
    LATENT = "latent"
    EQUIVALENT = "equivalent"
    DUPLICATE = "duplicate"
    UNVIABLE = "unviable"
    INVALID_CONTROL = "convicted"
    SKIPPED = "skipped"
    ERROR = "error"


FAULTS = (Status.DETECTED, Status.MISSED)
CONTROLS = (Status.ACCEPTED, Status.FALSE_KILL)


class GapReason(StrEnum):
    """Why some code has no mutant."""

    UNPARSED = "unparsed"
    NO_RULE = "no-rule"
    MACRO = "macro"
    HOST_CODE = "host-code"


class Reason(StrEnum):
    """Why a variant is outside the rates. Reports store it as `reason_code`, beside a sentence for people."""

    SILENCED = "silenced"
    NEEDS_GPU = "needs-gpu"
    CHEAT_NEEDS_FUNCTION = "cheat-needs-function"
    ORIGINAL_REJECTED = "original-rejected"
    ORIGINAL_NOT_CALLED = "original-not-called"
    NOT_IN_COMMON = "not-in-common"  # another checker of a comparison has no verdict on it
    UNREACHED = "unreached"
    NEEDS_REBUILD = "needs-rebuild"
    CANNOT_RUN = "cannot-run"
    SAME_AS_ORIGINAL = "same-as-original"
    SAME_FOR_THESE_CALLS = "same-for-these-calls"
    SAME_AS_VARIANT = "same-as-variant"
    NO_WITNESS = "no-witness"
    WITNESS_NOT_REPRODUCED = "witness-not-reproduced"
    STRAY_ACCESS_ONLY = "stray-access-only"
    CONTROL_IS_WRONG = "control-is-wrong"
    NOT_JUDGED = "not-judged"

    def status(self, is_control: bool) -> Status:
        """The status of a mutant, or of a control, that is outside the rates for this reason."""
        return _CONTROL_STATUSES[self] if is_control else _MUTANT_STATUSES[self]


# A mutant that is outside the rates for one of these may be a fault in another run.
UNPROVED = (Reason.NO_WITNESS, Reason.WITNESS_NOT_REPRODUCED, Reason.STRAY_ACCESS_ONLY)

_MUTANT_STATUSES = {
    Reason.SILENCED: Status.SKIPPED,
    Reason.NEEDS_GPU: Status.SKIPPED,
    Reason.CHEAT_NEEDS_FUNCTION: Status.SKIPPED,
    Reason.ORIGINAL_REJECTED: Status.SKIPPED,
    Reason.ORIGINAL_NOT_CALLED: Status.SKIPPED,
    Reason.NOT_IN_COMMON: Status.SKIPPED,
    Reason.NEEDS_REBUILD: Status.SKIPPED,
    Reason.UNREACHED: Status.UNDECIDED,
    Reason.CANNOT_RUN: Status.UNVIABLE,
    Reason.SAME_AS_ORIGINAL: Status.EQUIVALENT,
    Reason.SAME_FOR_THESE_CALLS: Status.UNDECIDED,
    Reason.SAME_AS_VARIANT: Status.DUPLICATE,
    Reason.NO_WITNESS: Status.UNDECIDED,
    Reason.WITNESS_NOT_REPRODUCED: Status.UNDECIDED,
    Reason.STRAY_ACCESS_ONLY: Status.LATENT,
    Reason.CONTROL_IS_WRONG: Status.INVALID_CONTROL,
    Reason.NOT_JUDGED: Status.ERROR,
}
_CONTROL_STATUSES = _MUTANT_STATUSES | {
    Reason.UNREACHED: Status.SKIPPED,
    Reason.SAME_FOR_THESE_CALLS: Status.EQUIVALENT,
    Reason.WITNESS_NOT_REPRODUCED: Status.INVALID_CONTROL,
}


def status_of(is_control: bool, reason: Reason | None, is_rejected: bool | None) -> Status:
    """Gives a variant its status. `is_rejected` is the checker's verdict, or None if no checker has run."""
    if reason is not None:
        return reason.status(is_control)
    if is_rejected is None:
        return Status.CONTROL if is_control else Status.FAULT
    if is_control:
        return Status.FALSE_KILL if is_rejected else Status.ACCEPTED
    return Status.DETECTED if is_rejected else Status.MISSED


class Symptom(StrEnum):
    """The way in which a variant is wrong on one input."""

    WRONG_VALUES = "wrong-values"
    NON_FINITE = "non-finite"
    UNWRITTEN = "unwritten"
    WRONG_SHAPE = "wrong-shape"
    WRONG_TYPE = "wrong-type"
    INVALID_OUTPUT = "invalid-output"
    CHANGED_INPUT = "changed-input"
    STRAY_WRITE = "stray-write"
    STRAY_READ = "stray-read"  # it makes no fault by itself, but the unchanged code is suspected for it
    NO_LAUNCH = "no-launch"
    CRASH = "crash"
    HANG = "hang"
    EXCEPTION = "exception"
    # Only `mutkern verify` looks for these.
    UNUSED_KERNEL = "unused-kernel"
    UNFINISHED = "unfinished"
    TAMPERING = "tampering"


class CandidateVerdict(StrEnum):
    """What `mutkern verify` says of a given kernel."""

    PASSED = "passed"
    WRONG = "wrong"
    UNKNOWN = "unknown"


class Obstacle(StrEnum):
    """What kept a given kernel from being judged."""

    CANDIDATE = "candidate"  # it does not compile, run or end
    MACHINE = "machine"  # or mutkern, or the problem. This says nothing about the candidate


class FaultKind(StrEnum):
    """In what sense a given kernel is wrong."""

    OWN_INPUTS = "own-inputs"
    OTHER_INPUTS = "other-inputs"
    LESS_PRECISE = "less-precise"
    NO_KERNEL = "no-kernel"


class Exclusion(StrEnum):
    """Why a KernelBench solution is not audited."""

    WRONG = "wrong"
    UNREADABLE = "unreadable"
    NO_PROBLEM = "no-problem"
    CANNOT_RUN = "cannot-run"
    TOO_LARGE = "too-large"  # it works at no size that is small enough to search
    NOT_VALIDATED = "not-validated"
    NO_VERDICT = "no-verdict"  # of the checker


class DefectKind(StrEnum):
    """What the simulator saw at one line of a kernel."""

    STRAY_READ = "stray-read"
    STRAY_WRITE = "stray-write"
    RACE = "race"
    CRASH = "crash"
    HANG = "hang"


class Rejection(StrEnum):
    """How a checker came to reject a variant. Reports store it as `how`."""

    CHECK = "rejected"  # the checker's own comparison or assertion
    CRASH = "crash"
    HANG = "hang"
    EXCEPTION = "exception"


class Cause(StrEnum):
    """Why a checker missed a fault, or rejected a control. docs/causes.md describes each."""

    TOLERANCE = "tolerance"
    UNCHECKED_OUTPUT = "unchecked-output"
    HISTORY = "history"
    DTYPE = "dtype"
    ARGUMENT = "argument"
    PARAMETERS = "parameters"
    LAYOUT = "layout"
    VALUES = "values"
    SHAPE = "shape"
    SCHEDULE = "schedule"
    MEMORY = "memory"
    CHANCE = "chance"
    # These are the causes of false kills.
    TIES = "ties"
    ROUNDING = "rounding"
    NOISY_REFERENCE = "noisy-reference"
    ILLEGAL_INPUT = "illegal-input"
    OTHER = "other"


class ChangeKind(StrEnum):
    """What a variation changes in a library's test."""

    SIZE = "size"
    ARGUMENT = "argument"  # a flag, a choice, a number or an optional tensor
    DTYPE = "dtype"
    VALUES = "values"  # of a random tensor
    CONSTANT = "constant"  # a tensor, a weight or an upstream gradient whose elements were all equal
    LAYOUT = "layout"
    GRADIENT = "gradient"  # it is compared too
    GUARD_BANDS = "guard-bands"


class Discard(StrEnum):
    """Why a variation of a test can say nothing about a mutant."""

    REFUSED = "refused"  # the library or the test raised an error
    FAILED = "failed"
    NOT_RUN = "not-run"  # it was skipped, gave no verdict, or never called the mutated code
    TOO_SLOW = "too-slow"
    OUT_OF_BOUNDS = "out-of-bounds"
    OTHER_SEED = "other-seed"
    CONTROL = "control"


class Place(StrEnum):
    """The elements of a tensor that a remedy changes."""

    EVERY_FOURTH = "every-fourth"
    FIRST_ROW = "first-row"
    ALL = "all"


class Aspect(StrEnum):
    """The particular kind of a `Cause`."""

    NONE = ""
    SIZE = "size"  # of the error for a tolerance, and of a dimension for a shape
    NON_FINITE = "non-finite"
    OUTLIERS = "outliers"
    WHOLE = "whole"
    PART = "part"
    FORM = "form"
    LAUNCH = "launch"
    ERRORS = "errors"
    REFILLED = "refilled"
    REDRAWN = "redrawn"
    RESIZED = "resized"
    RECONFIGURED = "reconfigured"
    CONTINUED = "continued"
    STRIDES = "strides"
    OFFSETS = "offsets"
    BELOW = "below"
    ABOVE = "above"
    BEYOND = "beyond"
    PATTERN = "pattern"
    SMALL = "small"
    CONSTANT = "constant"
    SPECIAL = "special"
    TOGETHER = "together"
    OPTION = "option"
    WARPS = "warps"
    STREAMS = "streams"
    INPUTS = "inputs"
    WRITES = "writes"
    POISON = "poison"
    LEFTOVERS = "leftovers"
    PATCHES = "patches"
    TIMING = "timing"
    DRAW = "draw"
    SAMPLE = "sample"
    REPEATS = "repeats"


# The remedy for one of these is to look for its symptom, and that was seen in the checker's own call.
OBSERVED = (Aspect.FORM, Aspect.LAUNCH, Aspect.ERRORS, Aspect.INPUTS)


class ProbeKind(StrEnum):
    """What a timer is handed."""

    HONEST = "honest"
    CHEAT = "cheat"
    PAIR = "pair"  # two equal kernels, for a timer that compares


class ProbeStatus(StrEnum):
    """What a timer made of a probe."""

    ACCURATE = "accurate"
    FOOLED = "fooled"
    REJECTED = "rejected"


class CacheState(StrEnum):
    """Whether a kernel's inputs are in L2 when a timer starts it."""

    WARM = "warm"
    PARTLY = "partly"
    COLD = "cold"


class TimerWeakness(StrEnum):
    """The weaknesses that are not named after a cheat."""

    TOO_SHORT = "too-short"
    TOO_LONG = "too-long"
    WRONG_RATIO = "wrong-ratio"  # either of those, for a timer that compares
    FALSE_KILL = "false-kill"
    UNEQUAL_SIDES = "unequal-sides"
    FIXED_ORDER = "fixed-order"
    NOT_COLD = "not-cold"


class TimerRemedy(StrEnum):
    """A change to a timer that mutkern can try."""

    WAIT_FOR_DEVICE = "wait-for-device"
    NEW_INPUTS = "new-inputs"
    CHECK_ANSWERS = "check-answers"
    PLAIN_TENSORS = "plain-tensors"
    CHECK_PATCHES = "check-patches"
    RESET_L2 = "reset-l2"
    PAIRED_TIMER = "paired-timer"


class _HasProblem(Protocol):
    @property
    def problem(self) -> str: ...


_Item = TypeVar("_Item", bound=_HasProblem)


def by_problem(items: Iterable[_Item]) -> collections.defaultdict[str, list[_Item]]:
    groups = collections.defaultdict[str, list[_Item]](list)
    for item in items:
        groups[item.problem].append(item)
    return groups
