"""A variation is a call of a test function. What the function has no parameter for gets an extra one."""

import ast
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from mutkern import cache
from mutkern.model import ChangeKind
from mutkern.report import schema
from mutkern.subjects.library.variations.function import Comparison, TestFunction
from mutkern.subjects.library.variations.source import Edit


class Role(Enum):
    """What an extra parameter controls."""

    LITERAL = auto()  # it takes the place of a constant, or is passed by keyword
    NORMAL = auto()  # it is a function, which is applied to a tensor from `randn`
    UNIFORM = auto()  # or from `rand`
    CONSTANT = auto()  # or to one whose elements are all equal
    UPSTREAM = auto()  # or to an output, before the backward pass of its sum
    WEIGHTS = auto()  # it is a flag, and makes constant weights random
    GRADIENT = auto()  # it is a flag, and has a gradient compared too
    OPTIONAL = auto()  # it is a flag, and has an optional tensor passed


@dataclass(frozen=True, eq=False)
class Parameter:
    """A parameter that mutkern adds to a test function. With its default, the test does what it did."""

    name: str
    role: Role
    default: str
    label: str  # what the test calls the thing that it controls
    line: int
    edits: tuple[Edit, ...]
    for_all_cases: tuple[Edit, ...] = ()  # instead of `edits`, these make the change without a parameter
    axes: int = 0
    is_keyword: bool = False  # of a call into the library, which the test's reference may know nothing of
    repeats: Comparison | None = None  # for the gradients


@dataclass(frozen=True, eq=False)
class Case:
    """One case of a test function, with the source of each argument."""

    name: str
    function: TestFunction
    arguments: Mapping[str, str]
    extra: Mapping[str, Parameter] = field(default_factory=dict)


@dataclass(frozen=True)
class Change:
    """Another value for an argument, or for the `leaf` at one position within it."""

    kind: ChangeKind
    argument: str
    value: str
    leaf: int | None = None
    seen: tuple[str, ...] = field(default=(), compare=False)


GUARD_BANDS = Change(ChangeKind.GUARD_BANDS, "guard bands", "True")


@dataclass(frozen=True)
class Variation:
    """A case with some changes. The last is the one that it is about."""

    case: Case
    changes: tuple[Change, ...] = ()
    is_checked: bool = True  # otherwise only its calls count, and are compared with the original's
    slack: float = 1.0  # multiplies the tolerances, if its values or sizes need more than the test's own

    def plus(self, *changes: Change) -> "Variation":
        places = {(change.argument, change.leaf) for change in changes}
        kept = (change for change in self.changes if (change.argument, change.leaf) not in places)
        return replace(self, changes=(*kept, *changes))

    @functools.cached_property
    def arguments(self) -> dict[str, str]:
        """The source of each parameter of the case, and of each extra one that is changed."""
        found = dict(self.case.arguments)
        for change in self.changes:
            if change.leaf is None:
                found[change.argument] = change.value
            else:
                text = found.get(change.argument) or self.case.extra[change.argument].default
                node, data = leaves(text)[change.leaf], text.encode()
                pieces = (data[: node.col_offset], change.value.encode(), data[node.end_col_offset :])
                found[change.argument] = b"".join(pieces).decode()
        return found

    @property
    def is_guarded(self) -> bool:
        return GUARD_BANDS in self.changes

    @functools.cached_property
    def name(self) -> str:
        """The id of the test that runs it. It depends on nothing else, and so neither does its seed."""
        digest = cache.digest(self.arguments, self.is_checked, self.slack)[:8]
        return f"{self.case.name.partition('[')[0]}_{digest}"

    def label_of(self, change: Change) -> str:
        extra = self.case.extra.get(change.argument)
        text = extra.default if extra else self.case.arguments.get(change.argument, "")
        is_part = change.leaf is not None and text[0] in "([{"
        return (extra.label if extra else change.argument) + (f"[{change.leaf}]" if is_part else "")

    def describe(self) -> schema.Variation:
        def described(change: Change) -> schema.TestChange:
            extra = self.case.extra.get(change.argument)
            return schema.TestChange(
                kind=change.kind,
                name=self.label_of(change),
                line=extra.line if extra else self.case.function.node.lineno,
                value=change.value,
                seen=list(change.seen),
            )

        file = self.case.function.file.name
        return schema.Variation(test=self.case.name, file=file, changes=[*map(described, self.changes)])


def leaves(text: str) -> list[ast.expr]:
    """The values within an argument's tuples, lists and dicts."""

    def of(node: ast.expr) -> list[ast.expr]:
        if isinstance(node, ast.Tuple | ast.List | ast.Dict):
            return [
                x for item in (node.values if isinstance(node, ast.Dict) else node.elts) for x in of(item)
            ]
        return [node]

    return of(ast.parse(text, mode="eval").body)
