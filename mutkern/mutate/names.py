"""What the name of a variable says: its likely type, and which other name it is mistaken for."""

import collections
import functools
import itertools
import re

from mutkern.mutate.tree import Node, ParsedFile, compact

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_INT_WORDS = (
    "idx index id ids pid tid offset offsets offs off stride strides len length seqlen size count num dim "
    "dims n rows cols row col block tile chunk start end begin bos eos heads batch lane warp threads rank"
)
_FLOAT_WORDS = "scale eps epsilon alpha beta gamma lr inf log2e ln2 pi softcap temperature"
_LIKELY = dict.fromkeys(_INT_WORDS.split(), "int") | dict.fromkeys(_FLOAT_WORDS.split(), "float")
_SIZE_WORDS = {"stride", "len", "length", "seqlen", "size", "count", "num", "dim", "heads"}
_VERSION_WORDS = {
    "new",
    "old",
    "prev",
    "next",
    "last",
    "cur",
    "curr",
    "local",
    "global",
    "total",
    "safe",
    "raw",
}
_PAIRED_AXES = [set(pair) for pair in ("kv", "mn", "hw", "qk", "xy")]
_PAIRS = (
    "row/col rows/cols height/width h/w x/y m/n k/v q/k q/kv qo/kv key/value query/key in/out input/output "
    "src/dst min/max left/right lo/hi cos/sin a/b 1/2"
)
_COUNTERPARTS = [(a, b) for pair in _PAIRS.split() for a, b in itertools.permutations(pair.split("/"))]
_GIVEN = ("Param", "parameter_declaration", "field_expression")
_STRIDED = "strided"  # the group of the tensors whose strides launch code reads
_FLAG_WORDS = {"is", "has", "use", "even", "store", "ptr", "ptrs"}


@functools.cache
def words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(name))


def likely_type(name: str) -> str:
    """Guesses "int", "float" or "other" for a name whose declaration is not in the file."""
    if _FLAG_WORDS.intersection(words(name)):
        return "other"
    types = {_LIKELY.get(word) for word in words(name)}
    is_constant = (name.isupper() and len(name) <= 4) or bool(re.match("k[A-Z]", name))
    return "float" if "float" in types else "int" if "int" in types or is_constant else "other"


def similar_name(source: ParsedFile, node: Node) -> list[str]:
    """The name that is most easily written in place of this one, if any is close enough.

    It has the same type and is in scope. Two sizes or strides may differ in any one word, since tests often
    make them equal. Mixing up other variables fails every test, unless one is a version of the other.
    """
    name, group = node.token or "", _group(source, node)
    if group is None or node.role == "declarator" or (node.parent and node.parent.kind == "Param"):
        return []
    known = _variables(source)[source.enclosing_function(node), group]
    if (own := known.get(name)) is None:
        return []

    # One use in a statement stands for all, except of a stride, whose uses are also edited together.
    statement = next(filter(source.is_statement, node.path_to_root()), node)
    is_repeated = any(
        other.token == name and other.start < node.start and other.role == node.role
        for other in statement.walk()
    )
    if is_repeated and "stride" not in words(name):
        return []

    def closeness(other: Node) -> float:
        a, b = sorted((words(name), words(other.token or "")), key=len)
        if group == _STRIDED or (group.endswith("int") and _is_size(own) and _is_size(other)):
            return _closeness_of_sizes(a, b) or group == _STRIDED
        return _has_one_more(a, b) and (group == "comparison" or bool(_VERSION_WORDS & {*b} - {*a}))

    def is_usable(other: Node) -> bool:
        is_passed_too = group == _STRIDED and other.enclosing("Assign") is None and other.start < node.start
        return group[0] == "." or is_passed_too or source.is_in_scope(other, node)

    ranked = [
        (-close, abs(other.start - own.start), other.token or "")
        for other in known.values()
        if other is not own and (close := closeness(other)) and is_usable(other)
    ]
    return [min(ranked)[2]] if ranked else []


def counterpart(source: ParsedFile, node: Node) -> list[str]:
    """The variable that a copied line would have kept in this one's place, such as `row` for `col`.

    It has the same type and is in scope. A string, such as a key of a tuned configuration, may have one too.
    """
    name = node.token or ""
    if node.kind == "SimpleString":
        strings = (other.token or "" for other in source.root.walk() if other.kind == node.kind)
        return [other for other in strings if _are_counterparts(name, other)][:1]
    group = _group(source, node)
    if group is None or node.role == "declarator" or (node.parent and node.parent.kind == "Param"):
        return []
    statement = next(filter(source.is_statement, node.path_to_root()), node)
    if any(other.token == name and other.start < node.start for other in statement.walk()):
        return []  # one use in a statement stands for all
    known = _variables(source)[source.enclosing_function(node), group]
    return [
        other
        for other, first in known.items()
        if _are_counterparts(name, other) and (group[0] == "." or source.is_in_scope(first, node))
    ][:1]


def follows_its_counterpart(argument: Node) -> bool:
    if argument.parent is None or argument.parent.kind not in ("Call", "argument_list") or argument.render:
        return False
    before = argument.parent.children[: argument.parent.children.index(argument)]
    is_tensor = (
        len(argument.token or "") == 1 and (argument.token or "") not in "MNHWmnhw"
    )  # every test sees that
    return bool(before) and not is_tensor and _are_counterparts(before[-1].token or "", argument.token or "")


@functools.lru_cache(maxsize=2**16)
def _are_counterparts(name: str, other: str) -> bool:
    if len(words(name)) != len(words(other)) or name.isupper() != other.isupper() or name[:1].isdigit():
        return False
    differing = [(a, b) for a, b in zip(words(name), words(other), strict=True) if a != b]
    return len(differing) == 1 and differing[0] in _COUNTERPARTS


def _group(source: ParsedFile, node: Node) -> str | None:
    """What two names must share to be exchanged: their type, and for fields the structure."""
    parent = node.parent
    if parent is None or not (node.token or "").isidentifier() or node.role in ("attr", "keyword", "func"):
        return None
    if parent.kind == "Attribute":
        return _STRIDED if parent.children[-1].token == "stride" else None
    if parent.kind == "field_expression" and node.role == "argument":
        return "structure of int" if "stride" in words(node.token or "") else None
    facts = source.facts(node, guess=True)
    type = min(facts & {"int", "float", "pointer", "comparison"}, default=None)
    if node.kind == "field_identifier" and parent.kind == "field_expression":
        return type and f".{compact(source, parent.children[:1])} {type}"
    return type if "name" in facts else None


@functools.lru_cache(maxsize=4)
def _variables(source: ParsedFile) -> dict[tuple[Node | None, str | None], dict[str, Node]]:
    """The first occurrence of each name, by function and group."""
    found = collections.defaultdict[tuple[Node | None, str | None], dict[str, Node]](dict)
    for node in source.root.walk():
        if node.token and (group := _group(source, node)):
            found[source.enclosing_function(node), group].setdefault(node.token, node)
    return found


def _is_size(first: Node) -> bool:
    """Whether an integer is a size or a stride, and not an index. `first` is its first occurrence."""
    name, is_given = first.token or "", first.parent is not None and first.parent.kind in _GIVEN
    return name.isupper() or bool(_SIZE_WORDS.intersection(words(name))) or is_given


def _has_one_more(a: tuple[str, ...], b: tuple[str, ...]) -> bool:
    return bool(a) and any(b[:i] + b[i + 1 :] == a for i in range(len(b)))


def _closeness_of_sizes(a: tuple[str, ...], b: tuple[str, ...]) -> float:
    """0 for names that are not alike. `a` has no more words than `b`."""
    if len(a) != len(b):
        return 2 * _has_one_more(a, b)  # num_heads and num_kv_heads
    differing = [i for i in range(len(a)) if a[i] != b[i]]
    if len(differing) != 1:
        return 0
    (i,) = differing
    short, long = sorted((a[i], b[i]), key=len)
    is_stride = "stride" in a
    if (
        len(short) == len(long)
        and len(letters := [{x, y} for x, y in zip(short, long, strict=True) if x != y]) == 1
    ):
        if is_stride:  # the same axis of another tensor, as in stride_qh and stride_kh, is often equal
            return 3 if i < len(a) - 1 or (len(short) > 1 and short[-1] == long[-1]) else 1
        if letters[0] in _PAIRED_AXES:
            return 4
    if len(long) == len(short) + 1 and (short == long[1:] or (short == long[:-1] and short != "b")):
        return 3  # T and BT, H and HQ, or o_stride and do_stride
    return (len(a) > 1) * (1.5 if i < len(a) - 1 else 1)
