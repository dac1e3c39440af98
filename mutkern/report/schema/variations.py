"""What varying a library's tests has shown: witnesses, a patch for the tests, and suspected bugs."""

from msgspec import Struct

from mutkern.model import ChangeKind, Discard, Symptom
from mutkern.report.schema.base import Count, Number


class TestChange(Struct, kw_only=True, omit_defaults=True):
    """One way in which a variation differs from the test case that it was made from."""

    kind: ChangeKind
    name: str  # of the parameter, tensor or keyword
    line: Count
    value: str  # the new one, as Python
    seen: list[str] = []  # the values that it has in the test's own cases


class Variation(Struct, kw_only=True):
    """A test case with some changes."""

    test: str
    file: str
    changes: list[TestChange]


class Assertion(Struct, kw_only=True):
    """The comparison in a test that came nearest to detecting a fault."""

    file: str
    line: Count
    tolerances: dict[str, Number]
    # These two are factors of those tolerances.
    needed: Number | None  # by the unchanged code and its controls
    factor: Number | None  # one that detects the fault and leaves them room, if there is any
    compares_itself: bool  # both of its sides come from the library


class TestWitness(Variation, kw_only=True):
    """A variation on which a fault is wrong. The unchanged code and its controls pass it."""

    fails: bool  # the varied test fails. Otherwise only the comparison with the unchanged code shows it
    assertion: Assertion | None = None


class Suspect(Variation, kw_only=True):
    """A variation on which the unchanged library seems to be wrong."""

    symptom: Symptom
    message: str
    reproducer: str  # the id of the test that suspects.patch adds for it


class Patch(Struct, kw_only=True):
    """The contents of tests.patch, and what the patched tests did."""

    diff: str
    changes: list[str]  # a sentence for each
    lines: Count  # that it adds or removes
    tests: list[str]  # the cases that it adds or changes
    detects: list[str]  # the ids of the mutants that only the patched tests detect
    loses: list[str]  # and of those that only the unpatched tests do
    seeds: Count  # with which the unchanged code and the controls passed
    controls: Count


class Search(Struct, kw_only=True):
    """How the tests were varied."""

    format: int = 1
    tried: Count
    discarded: dict[Discard, Count] = {}
    unvaried: dict[str, str] = {}  # for each test function that could not be varied, the reason
    self_comparisons: list[str] = []  # the file and line of each test that compares the kernel with itself
    suspects: list[Suspect] = []
    reproducers: str = ""  # the contents of suspects.patch
    encoding: str = "utf-8"  # of the tests, and so of both patches
    patch: Patch | None = None
    no_patch: str | None = None  # the reason, if there were misses to write one for
