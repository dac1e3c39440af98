"""Finds what could be varied in a test's body, and makes an extra parameter for each such thing."""

import ast
import collections
import re
from collections.abc import Iterator, Sequence

from mutkern.audit.events import Events
from mutkern.checkers.process.probes import KeywordsSeen, ModuleMade, NormalPassed, TensorMade
from mutkern.subjects.library.variations.function import TestFunction, is_tolerance
from mutkern.subjects.library.variations.model import Parameter, Role
from mutkern.subjects.library.variations.source import Edit

UNCHANGED = "lambda x: x"
_DTYPE = re.compile(r"torch\.(float16|float32|bfloat16|half|float)")
_FACTORY = re.compile(r"torch\.(ones|zeros|full)(_like)?")
_NO_SIZE = re.compile(r"seed|^(dim|axis|device)$")
_NO_FLAG = re.compile(r"^(requires_grad|device|dtype|out|verbose|debug)$")
# What an optional tensor of such a name is made from, given the call's first argument.
_OPTIONAL = {
    "residual": "{0}.detach().flip(-1)",
    "bias|weight": "{0}.detach().flatten()[: {0}.shape[-1]].cos()",
}
_ROLES = {"randn": Role.NORMAL, "rand": Role.UNIFORM, "": Role.CONSTANT}


class ParameterFinder:
    """`events` are those of one case, which ran with a probe around each of the function's calls.

    `sources` is the text of the mutated files. A keyword that it never names is left alone.
    """

    def __init__(self, function: TestFunction, events: Events, scope: str, sources: str) -> None:
        self._function, self._file, self._sources = function, function.file, sources
        self._tensors = {function.calls[e.site]: e for e in reversed(events.of(TensorMade, [scope]))}
        self._modules = {function.calls[e.site]: e for e in events.of(ModuleMade, [scope])}
        self._keywords = {function.calls[e.site]: e for e in events.of(KeywordsSeen, [scope])}
        self._normal = events.of(NormalPassed, [scope])
        self._assigned = {value: (statement, name) for statement, name, value in function.assignments()}
        self._step = self._file.indent(function.node.body[0]).removeprefix(self._file.indent(function.node))

    def parameters(self) -> list[Parameter]:
        found = [*self._literals(), *self._keyword_arguments()]
        if re.search(r"^import torch\b(?!\S* as)", self._file.text, re.MULTILINE):
            found += [*self._draws()] or [*self._passed()]
            found += [*self._weights(), *self._upstream(), *self._gradients()]
        return found

    def _literals(self) -> Iterator[Parameter]:
        """Equal constants change together, since the kernel and the reference each have their own."""
        function, groups = self._function, collections.defaultdict[str, list[ast.expr]](list)
        fixed = {n for site in function.tolerance_sites for n in ast.walk(site)}
        fixed |= {n for n in self._within_texts() if not isinstance(n, ast.Name)}
        fixed |= {n for test in function.nodes if isinstance(test, ast.Compare) for n in _dtypes_in(test)}
        labels = {value: name for value, (_, name) in self._assigned.items()}
        labels |= {k.value: k.arg for call in function.calls for k in call.keywords if k.arg}
        own = {n.id for n in function.nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        constants = {
            node.targets[0].id: node.value.value
            for node in self._file.tree.body
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
            if isinstance(node.value, ast.Constant) and type(node.value.value) in (int, float)
            if node.targets[0].id not in {*own, *function.parameters}
        }
        shapes = {n for call in (*self._tensors, *self._modules) for x in call.args for n in _terms(x)}
        shapes |= {n for value in self._assigned for n in _terms(value)}
        for node in (n for n in function.nodes if isinstance(n, ast.expr) and n not in fixed):
            label = node.id if isinstance(node, ast.Name) else labels.get(node, "")
            if isinstance(node, ast.Attribute) and _DTYPE.fullmatch(text := self._file.source(node)):
                groups[text].append(node)
            elif _NO_SIZE.search(label.lower()) or is_tolerance(label):
                continue
            elif isinstance(node, ast.Name) and node.id in constants:
                groups[repr(constants[node.id])].append(node)
                labels[node] = node.id
            elif isinstance(node, ast.Constant) and type(node.value) is int and node.value > 0:
                groups[repr(node.value)] += [node] if node in shapes or node.value > 4 else []
            elif isinstance(node, ast.Constant) and type(node.value) is float and self._is_argument(node):
                groups[repr(node.value)].append(node)
        for text, nodes in groups.items():
            if any(n in shapes or n in labels for n in nodes) or (nodes and not text.isdigit()):
                kind = "size" if text.isdigit() else "dtype" if text.startswith("torch") else "number"
                label = next((labels[node] for node in nodes if node in labels), "")
                name = function.new_name(label.lower() or kind)
                edits = tuple(self._file.replace(node, name) for node in nodes)
                yield Parameter(
                    name, Role.LITERAL, text, label or f"the {kind} {text}", nodes[0].lineno, edits
                )

    def _within_texts(self) -> Iterator[ast.AST]:
        texts = (node for node in self._function.nodes if isinstance(node, ast.JoinedStr))
        return (inner for text in texts for inner in ast.walk(text))

    def _is_argument(self, node: ast.expr) -> bool:
        arguments = (x for c in self._function.calls for x in (*c.args, *(k.value for k in c.keywords)))
        return node in self._assigned or node in arguments

    def _keyword_arguments(self) -> Iterator[Parameter]:
        """A keyword goes to every call that takes it, so that a reference which has it keeps up."""
        sites = collections.defaultdict(list)
        for call, seen in self._keywords.items():
            given = {keyword.arg: keyword.value for keyword in call.keywords}
            for name, default in seen.values if None not in given else ():
                value = self._file.source(given[name]) if name in given else default
                is_open = name not in given or value in ("True", "False", "None")
                if (
                    is_open
                    and re.search(rf"(?i)(\b|_){name}(\b|_)", self._sources)
                    and not _NO_FLAG.search(name)
                    and not is_tolerance(name)
                ):
                    sites[name, value].append((call, given.get(name)))
        for (keyword, value), calls in sites.items():
            if not any(self._keywords[call].is_library for call, _ in calls):
                continue
            makers = (maker for pattern, maker in _OPTIONAL.items() if re.fullmatch(pattern, keyword))
            has_tensor = all(call.args and isinstance(call.args[0], ast.Name) for call, _ in calls)
            maker = next(makers, None) if value == "None" and has_tensor else None
            if value == "None" and not maker and "scale" not in keyword:
                continue
            name, edits = self._function.new_name(f"with_{keyword}" if maker else keyword), []
            for call, node in calls:
                text = f"{maker.format(ast.unparse(call.args[0]))} if {name} else None" if maker else name
                argument = f"{keyword}={text}"
                if not self._has_fixed_callee(call):  # in other cases it may not take this keyword
                    is_changed = name if maker else f"{name} != {value}"
                    argument = f'**({{"{keyword}": {text}}} if {is_changed} else {{}})'
                edits.append(self._file.replace(node, text) if node else self._appended(call, argument))
            role, default = (Role.OPTIONAL, "False") if maker else (Role.LITERAL, value)
            yield Parameter(name, role, default, keyword, calls[0][0].lineno, (*edits,), is_keyword=True)

    def _has_fixed_callee(self, call: ast.Call) -> bool:
        """Whether the callee, and the class of a module that is called, are the same in every case."""
        names = _names_in(call.func)
        values = (value for value, (_, name) in self._assigned.items() if name in names)
        makers = [_names_in(value.func if isinstance(value, ast.Call) else value) for value in values]
        return names.union(*makers).isdisjoint({*self._function.parameters, "getattr"})

    def _appended(self, call: ast.Call, argument: str) -> Edit:
        end = self._file.span(call)[1] - 1
        last = max(
            (self._file.span(x)[1] for x in (*call.args, *(k.value for k in call.keywords))), default=end
        )
        has_comma = last == end and not (call.args or call.keywords)
        has_comma |= "," in re.sub("#.*", "", self._file.text[last:end])
        return Edit(end, end, f"{argument}, " if has_comma else f", {argument}")

    def _outermost_tensors(self) -> list[ast.Call]:
        def is_made_here(call: ast.Call) -> bool:
            calls = (node for node in ast.walk(call) if isinstance(node, ast.Call))
            return bool(self._tensors[call].factory) or any(_FACTORY.fullmatch(_name(c)) for c in calls)

        def makes(call: ast.Call) -> bool:
            """A constant that another call is merely given, or returns, is left to that call."""
            inner = call.func.value if isinstance(call.func, ast.Attribute) else None
            is_chain = isinstance(inner, ast.Call) and inner in self._tensors and makes(inner)
            return is_chain or bool(self._tensors[call].factory or _FACTORY.fullmatch(_name(call)))

        calls = [call for call in self._tensors if is_made_here(call) and makes(call)]
        inner = {node for call in calls for node in ast.walk(call) if node is not call}
        return sorted((call for call in calls if call not in inner), key=self._file.span)

    def _draws(self) -> Iterator[Parameter]:
        """Tensors with the same contents change together: one is the kernel's, and one the reference's."""
        groups = collections.defaultdict(list)
        for call in self._outermost_tensors():
            groups[self._tensors[call].digest].append(call)
        for calls in groups.values():
            made, label = self._tensors[calls[0]], self._label_of(calls[0])
            name = self._function.new_name(f"vary_{label or 'tensor'}")
            edits = tuple(edit for call in calls for edit in self._applied(name, call))
            factories = [n for n in ast.walk(calls[0]) if isinstance(n, ast.Call) and "ones" in _name(n)]
            is_simple = not made.factory and len(calls) == 1 and factories
            drawn = [self._file.replace(f.func, _name(f).replace("ones", "rand")) for f in factories[:1]]
            label = label or f"the tensor from {_name(calls[0])}"
            role, permanent = _ROLES[made.factory], tuple(drawn) if is_simple else ()
            yield Parameter(name, role, UNCHANGED, label, calls[0].lineno, edits, permanent, made.axes)

    def _passed(self) -> Iterator[Parameter]:
        """If the test draws nothing itself, the inputs of its calls into the library are varied instead."""
        function, calls = self._function, self._function.calls
        seen = (
            e
            for e in self._normal
            if calls[e.site] in self._keywords and self._keywords[calls[e.site]].is_library
        )
        for passed in {event.name: event for event in reversed([*seen])}.values():
            earlier = (s for s in function.node.body if (s.end_lineno or 0) < calls[passed.site].lineno)
            makers = [
                s for s in earlier if isinstance(s, ast.Assign) and passed.name in _names_in(s.targets[0])
            ]
            name, target = (
                function.new_name(f"vary_{passed.name}"),
                passed.name + ".data" * passed.requires_grad,
            )
            if makers:
                edit = self._file.after(makers[-1], [f"{target} = {name}({target})"])
            elif passed.name in function.parameters and not passed.requires_grad:  # a fixture may be shared
                start, indent = self._file.span(first := function.node.body[0])[0], self._file.indent(first)
                edit = Edit(start, start, f"{target} = {name}({target})\n{indent}", -(2**42))
            else:
                continue
            line = makers[-1].lineno if makers else function.node.lineno
            yield Parameter(name, Role.NORMAL, UNCHANGED, passed.name, line, (edit,), axes=passed.axes)

    def _label_of(self, call: ast.Call) -> str:
        return next((name for value, (_, name) in self._assigned.items() if call in ast.walk(value)), "")

    def _applied(self, name: str, call: ast.Call) -> list[Edit]:
        needs_leaf = self._tensors[call].requires_grad
        if call in self._assigned:
            statement, variable = self._assigned[call]
            target = f"{variable}.data" if needs_leaf else variable
            return [self._file.after(statement, [f"{target} = {name}({target})"])]
        return self._file.wrap(call, f"{name}(", ").detach().requires_grad_()" if needs_leaf else ")")

    def _weights(self) -> Iterator[Parameter]:
        """The first module gets random weights. Later ones copy them, unless the test does that itself."""
        first, added, body = dict[str, str](), list[tuple[ast.stmt, list[str]]](), self._function.body
        for call in sorted(self._modules.keys() & self._assigned.keys(), key=self._file.span):
            (statement, variable), lines = self._assigned[call], []
            for name, value in self._modules[call].constants:
                own = (
                    f"{variable}.{name}"
                    if re.fullmatch(r"[^\d]+", name)
                    else f"{variable}.get_parameter({name!r})"
                )
                is_set = re.search(
                    rf"init\.\w+\({re.escape(own)}|{re.escape(own)}(\.data)?( =|\.\w+_\()", body
                )
                if is_set or f"{variable}.load_state_dict" in body or first.get(name) == own:
                    continue
                random = f"torch.nn.init.uniform_({own}, {value - 0.5:g}, {value + 0.5:g})"
                lines.append(f"{own}.data.copy_({first[name]})" if name in first else random)
                first.setdefault(name, own)
            added += [(statement, lines)] if lines else []
        if added:
            name = self._function.new_name("random_weights")
            edits = tuple(self._file.after(at, self._guarded(name, lines)) for at, lines in added)
            permanent = tuple(self._file.after(at, lines) for at, lines in added)
            label = " and ".join(first.values())
            yield Parameter(name, Role.WEIGHTS, "False", label, added[0][0].lineno, edits, permanent)

    def _guarded(self, flag: str, lines: Sequence[str]) -> list[str]:
        return [f"if {flag}:", *(self._step + line for line in lines)]

    def _upstream(self) -> Iterator[Parameter]:
        """After `y.sum().backward()`, every element of the upstream gradient is 1."""
        sums = [
            c.func.value
            for c in self._function.calls
            if isinstance(c.func, ast.Attribute) and c.func.attr == "backward"
        ]
        reductions = [s.func for s in sums if isinstance(s, ast.Call) and isinstance(s.func, ast.Attribute)]
        if outputs := [r.value for r in reductions if r.attr in ("sum", "mean")]:
            name = self._function.new_name("weigh_output")
            edits = tuple(edit for y in outputs for edit in self._file.wrap(y, f"{name}(", ")", 1))
            yield Parameter(name, Role.UPSTREAM, UNCHANGED, "the upstream gradient", outputs[0].lineno, edits)

    def _gradients(self) -> Iterator[Parameter]:
        """A test that compares only outputs can compare their gradients with the same reference."""
        own = [c for c in self._function.comparisons if c.statement in self._function.node.body]
        if (
            not re.search("(?i)backward|bwd", self._sources)
            or not own
            or re.search("backward|grad|inference_mode", self._function.body)
        ):
            return
        if len(sides(own[0].node)) < 2:
            return
        for call in (c for c in self._outermost_tensors() if c in self._assigned):
            statement, variable = self._assigned[call]
            name = self._function.new_name(f"check_{variable}_gradient")
            edits, permanent = (
                (self._file.after(statement, [f"{variable}.requires_grad_({flag})"], 1),)
                for flag in (name, "")
            )
            line = own[0].statement.lineno
            yield Parameter(name, Role.GRADIENT, "False", variable, line, edits, permanent, repeats=own[0])


def sides(comparison: ast.Call | ast.Compare) -> list[ast.expr]:
    """The two things that a call compares."""
    arguments = comparison.args if isinstance(comparison, ast.Call) else []
    return [x for x in arguments if not isinstance(x, ast.Constant | ast.JoinedStr | ast.Starred)][:2]


def _dtypes_in(test: ast.Compare) -> list[ast.expr]:
    """A dtype that is only compared with chooses a branch of the test, and is no input."""
    return [
        node
        for side in (test.left, *test.comparators)
        for node in _terms(side)
        if isinstance(node, ast.Attribute)
    ]


def _names_in(node: ast.expr) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def _name(call: ast.Call) -> str:
    return ast.unparse(call.func)


def _terms(node: ast.expr) -> list[ast.expr]:
    return [*node.elts] if isinstance(node, ast.Tuple | ast.List) else [node]
