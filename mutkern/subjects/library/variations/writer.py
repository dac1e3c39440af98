"""Writes variations into a file of tests: as new tests that call the old one, as rows, or for all cases."""

import ast
import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mutkern.subjects.library.variations.function import TestFunction
from mutkern.subjects.library.variations.model import Parameter, Variation
from mutkern.subjects.library.variations.parameters import sides
from mutkern.subjects.library.variations.source import Edit, TestFile, number

_PROBES = "_mutkern_probes"
_SCALE, _WIDTH = "tolerance_scale", 88
_GUARD_BANDS = """

class GuardBands(torch.utils._python_dispatch.TorchDispatchMode):
    bands = []  # NaN after each new tensor, to show a read or a write out of bounds

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        x = func(*args, **(kwargs or {}))
        if torch.is_tensor(x) and x.is_floating_point() and not func._schema.returns[0].alias_info:
            memory = x.new_full((x.untyped_storage().nbytes() // x.itemsize + 4096,), torch.nan)
            self.bands.append((band := memory[-4096:].view(torch.uint8), band.clone()))
            x = memory.as_strided(x.shape, x.stride()).copy_(x)
        return x

    def __exit__(self, *error):
        super().__exit__(*error)
        assert all(torch.equal(*self.bands.pop()) for _ in self.bands[:])
"""


@dataclass(frozen=True)
class Call:
    """A variation, with a factor for the tolerances that the test has now."""

    variation: Variation
    factor: float = 1.0
    found_as: Variation | None = None  # in the search, where it had more changes


@dataclass
class Plan:
    """All that is to be changed about one test function."""

    function: TestFunction
    tests: dict[str, list[Call]] = field(default_factory=dict)  # new ones, by name
    rows: list[tuple[tuple[str, ...], Call]] = field(default_factory=list)  # each with its table
    for_all_cases: list[Parameter] = field(default_factory=list)
    tightened: Call | None = None  # the tolerances of its case are changed wherever they are written


def write(plans: Iterable[Plan], with_probes: bool) -> dict[TestFile, str]:
    edits: dict[TestFile, list[Edit]] = collections.defaultdict(list)
    for plan in plans:
        file, calls = plan.function.file, (call for own in plan.tests.values() for call in own)
        edits[file] += _FunctionWriter(plan, with_probes).edits()
        helper = Edit(len(file.text), len(file.text), _GUARD_BANDS)
        is_there = helper in edits[file] or "class GuardBands(" in file.text
        edits[file] += [helper] if any(call.variation.is_guarded for call in calls) and not is_there else []
    return {file: _finished(file, own, with_probes) for file, own in edits.items()}


def write_tests(variations: Iterable[Variation], with_probes: bool = True) -> dict[TestFile, str]:
    """Gives each variation a test of its own."""
    plans: dict[TestFunction, Plan] = {}
    for variation in variations:
        plan = plans.setdefault(variation.case.function, Plan(variation.case.function))
        plan.tests[variation.name.rpartition("::")[2]] = [Call(variation, variation.slack)]
    return write(plans.values(), with_probes)


def write_inspected(functions: Iterable[TestFunction]) -> dict[TestFile, str]:
    """Puts probes around every call in these functions."""
    edits: dict[TestFile, list[Edit]] = collections.defaultdict(list)
    for function in functions:
        file, in_texts = function.file, [n for n in function.nodes if isinstance(n, ast.JoinedStr)]
        edits[file] += _probed_comparisons(function)
        skipped = {node for text in in_texts for node in ast.walk(text)}
        skipped |= {comparison.node for comparison in function.comparisons}
        for site, call in enumerate(function.calls):
            if call not in skipped:
                keywords = "".join(f", {keyword.arg!r}" for keyword in call.keywords)
                edits[file] += file.wrap(call, f"{_PROBES}.result({site}, lambda: ", ")")
                for variable in variables_passed(call):
                    edits[file] += file.wrap(variable, f"{_PROBES}.argument({site}, {variable.id!r}, ", ")")
                if not any(isinstance(argument, ast.Starred) for argument in call.args):
                    rest = f", {len(call.args)}{keywords})"
                    edits[file] += file.wrap(call.func, f"{_PROBES}.callee({site}, ", rest, 1)
    return {file: _finished(file, own, True) for file, own in edits.items()}


def variables_passed(call: ast.Call) -> list[ast.Name]:
    return [x for x in (*call.args, *(k.value for k in call.keywords if k.arg)) if isinstance(x, ast.Name)]


def by_path(texts: Mapping[TestFile, str]) -> dict[Path, str]:
    return {file.path: text for file, text in texts.items()}


def _finished(file: TestFile, edits: list[Edit], with_probes: bool) -> str:
    return file.edited(edits) + f"import mutkern.checkers.process.probes as {_PROBES}\n" * with_probes


def _probed_comparisons(function: TestFunction) -> Iterator[Edit]:
    file = function.file
    for found in function.comparisons:
        node, keys = found.node, "".join(f", {key!r}" for key in found.tolerances)
        if isinstance(node, ast.Call):
            yield from file.wrap(node.func, f"{_PROBES}.compared({node.lineno}, ", f"{keys})", 2)
        else:
            start = file.span(node.left)[1]
            sign = file.text.index("<", start)
            yield Edit(sign, sign + 1 + isinstance(node.ops[0], ast.LtE), ",")
            yield from file.wrap(node, f"{_PROBES}.compared({node.lineno}, {_PROBES}.less{keys})(", ")", 2)


class _FunctionWriter:
    def __init__(self, plan: Plan, with_probes: bool) -> None:
        self._plan, self._with_probes = plan, with_probes
        self._function, self._file, self._node = plan.function, plan.function.file, plan.function.node
        self._step = self._file.indent(self._node.body[0]).removeprefix(self._file.indent(self._node))
        self._factor = plan.tightened.factor if plan.tightened else 1.0
        calls = [call for own in plan.tests.values() for call in own]
        used = (call.variation.case.extra.get(name) for call in calls for name in call.variation.arguments)
        self._extra = [p for p in dict.fromkeys(used) if p and p not in plan.for_all_cases]
        self._has_scale = bool(self._function.tolerance_sites) and any(
            c.factor != self._factor for c in calls
        )

    def edits(self) -> list[Edit]:
        edits = [edit for parameter in self._extra for edit in parameter.edits]
        edits += [edit for parameter in self._plan.for_all_cases for edit in parameter.for_all_cases]
        edits += [*self._tolerances(), *self._signature(), *self._rows()]
        edits += _probed_comparisons(self._function) if self._with_probes else []
        return [*edits, *self._gradients(edits), *self._new_tests()]

    def _signature(self) -> Iterator[Edit]:
        added = [f"{p.name}={p.default}" for p in self._extra] + [f"{_SCALE}=1"] * self._has_scale
        if not added:
            return
        if not (arguments := self._node.args.args):
            end = self._file.text.index("(", self._file.span(self._node)[0]) + 1
            yield Edit(end, end, ", ".join(added))
            return
        end = self._file.span(self._node.args.defaults[-1] if self._node.args.defaults else arguments[-1])[1]
        gap = f"\n{self._file.indent(arguments[-1])}" if self._file.starts_line(arguments[-1]) else " "
        yield Edit(end, end, "".join(f",{gap}{parameter}" for parameter in added))

    def _tolerances(self) -> Iterator[Edit]:
        for site in self._function.tolerance_sites:
            factors = [_SCALE] * self._has_scale
            if self._factor != 1 and isinstance(site, ast.Constant) and isinstance(site.value, int | float):
                yield self._file.replace(site, number(site.value * self._factor))
            elif self._factor != 1:
                factors.append(number(self._factor))
            if factors:
                is_atom = isinstance(site, ast.Constant | ast.Name | ast.Attribute | ast.Subscript | ast.Call)
                before, after = ("", "") if is_atom else ("(", ")")
                yield from self._file.wrap(site, before, " * ".join([after, *factors]), 1)
        if self._plan.tightened:
            for node in tolerance_cells(self._plan.tightened.variation):
                yield self._file.replace(node, number(ast.literal_eval(node) * self._factor))

    def _rows(self) -> Iterator[Edit]:
        for names, table in self._function.tables.items():
            own = [self._arguments(call) for key, call in self._plan.rows if key == names]
            cells = [[arguments[name] for name in names] for arguments in own]
            rows = [f"({', '.join(row)})" if len(names) > 1 else row[0] for row in cells]
            if rows and (listed := _literal_rows(table, len(names))) is None:
                yield from self._file.wrap(table, "[*", "".join(f", {row}" for row in rows) + "]")
            elif rows and listed:
                yield from self._appended(listed[-1], rows)

    def _appended(self, last: ast.expr, rows: Sequence[str]) -> Iterator[Edit]:
        end, has_own_line = self._file.span(last)[1], self._file.starts_line(last)
        if has_own_line and self._file.text[end] == ",":  # a comment may follow, and belongs to that row
            rest = self._file.text[end + 1 : (line_end := self._file.text.index("\n", end))].strip()
            if not rest or rest.startswith("#"):
                yield Edit(line_end, line_end, "".join(f"\n{self._file.indent(last)}{row}," for row in rows))
                return
        gap = f"\n{self._file.indent(last)}" if has_own_line else " "
        yield Edit(end, end, "".join(f",{gap}{row}" for row in rows), 1)

    def _gradients(self, edits: list[Edit]) -> Iterator[Edit]:
        for parameter in (*self._extra, *self._plan.for_all_cases):
            if not (found := parameter.repeats):
                continue
            both = sides(found.node)
            spans = [self._file.span(side) for side in both]
            outside = [e for e in edits if not any(start <= e.start and e.end <= end for start, end in spans)]
            outside += [self._file.replace(side, f"gradients[{n}]") for n, side in enumerate(both)]
            gradient = f"torch.autograd.grad(y, {parameter.label}, upstream, retain_graph=True)[0]"
            lines = [
                f"outputs = {', '.join(self._file.edited(edits, side) for side in both)}",
                "upstream = torch.randn_like(outputs[0])",
                f"gradients = [{gradient} for y in outputs]",
                self._file.edited(outside, found.statement),
            ]
            if parameter in self._extra:
                lines = [f"if {parameter.name}:", *(self._step + line for line in lines)]
            yield self._file.after(found.statement, lines)

    def _new_tests(self) -> Iterator[Edit]:
        function, lines = self._function, list[str]()
        given = dict(function.seen.arguments)
        passed_on = [name for name in function.parameters if name not in given]
        parameters = ["self"] * function.is_method + [*dict.fromkeys([*passed_on, *function.seen.inherited])]
        marks = [f"@{self._file.source(d)}" for d in self._node.decorator_list if self._is_mark(d)]
        for name, calls in self._plan.tests.items():
            lines += [*[""] * (2 - function.is_method), *marks, f"def {name}({', '.join(parameters)}):"]
            lines += [self._step + line for call in calls for line in self._call(call)]
        yield self._file.after(self._node, lines, 9)

    def _is_mark(self, decorator: ast.expr) -> bool:
        name = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator)
        return name in self._function.seen.marks or ("mark." in name and not name.endswith("parametrize"))

    def _arguments(self, call: Call) -> dict[str, str]:
        arguments = dict(call.variation.arguments)
        for name in self._function.tolerance_parameters if call.factor != 1 else ():
            if isinstance(value := ast.parse(arguments[name], mode="eval").body, ast.Constant):
                arguments[name] = (
                    number(value.value * call.factor)
                    if isinstance(value.value, int | float)
                    else arguments[name]
                )
        return arguments

    def _call(self, call: Call) -> list[str]:
        function, arguments = self._function, self._arguments(call)
        words = [arguments.get(name, name) for name in function.parameters]
        words += [f"{p.name}={arguments[p.name]}" for p in self._extra if p.name in arguments]
        if self._has_scale and call.factor != self._factor:
            words.append(f"{_SCALE}={number(call.factor / self._factor)}")
        head = f"{'self.' * function.is_method}{self._node.name}("
        lines = [f"{head}{', '.join(words)})"]
        width = max(_WIDTH, *map(len, self._file.text.splitlines())) - len(
            self._file.indent(self._node.body[0])
        )
        if len(lines[0]) > width:
            lines = [head + words[0]]
            for word in words[1:]:
                fits = len(lines[-1]) + len(word) + 3 <= width
                lines[-1:] = [f"{lines[-1]}, {word}"] if fits else [f"{lines[-1]},", " " * len(head) + word]
            lines[-1] += ")"
        contexts = ["GuardBands()"] * call.variation.is_guarded + [f"{_PROBES}.unchecked()"] * (
            not call.variation.is_checked
        )
        return [f"with {', '.join(contexts)}:", *(self._step + line for line in lines)] if contexts else lines


def _literal_rows(table: ast.expr, columns: int) -> list[ast.expr] | None:
    """The rows as they are written, also where a comprehension gives each an id."""
    if isinstance(table, ast.ListComp) and len(table.generators) == 1 and "param(" in ast.unparse(table.elt):
        rows = _literal_rows(table.generators[0].iter, columns)
        is_whole = rows and isinstance(rows[-1], ast.Tuple) and len(rows[-1].elts) == columns
        return rows if is_whole else None
    return table.elts if isinstance(table, ast.List) and table.elts else None


def tolerance_cells(variation: Variation) -> list[ast.expr]:
    """The constants in the rows of `parametrize` that have the tolerances of this variation's case."""
    function, cells = variation.case.function, []
    for names, table in function.tables.items():
        wanted = {
            n: variation.arguments[name]
            for n, name in enumerate(names)
            if name in function.tolerance_parameters
        }
        for row in _literal_rows(table, len(names)) or ():
            items = (
                row.args if isinstance(row, ast.Call) else row.elts if isinstance(row, ast.Tuple) else [row]
            )
            if len(items) == len(names) and all(ast.unparse(items[n]) == v for n, v in wanted.items()):
                cells += [
                    items[n] for n in wanted if isinstance(items[n], ast.Constant) and wanted[n] != "None"
                ]
    return cells
