"""Inlines every call in a kernel, for the simulator. The arguments of a call move to local memory."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from mutkern.ptx.names import rename_in_statement
from mutkern.ptx.syntax import Function, Module, PtxError, is_instruction, parse_variable, split_instruction

_CALL = re.compile(r"(?:\(([^)]*)\)\s*,)?\s*([\w$%]+)\s*(?:,\s*\(([^)]*)\))?")
_RESULT = re.compile(r"\.func\s*\(([^)]*)\)")
# The replacements for the functions that the driver provides. Printed text is discarded.
_BUILT_IN = {"vprintf": (), "__assertfail": ("trap;",)}
_MAX_STATEMENTS = 2**20


def inline_calls(module: Module) -> Module:
    if len(module.functions) == 1 and not any(".param" in s[:6] for s in module.entry.body or ()):
        return module
    body = tuple(itertools.islice(_Inliner(module).expand(module.entry, {}, (), ""), _MAX_STATEMENTS))
    if len(body) == _MAX_STATEMENTS:
        raise PtxError(f"the simulator does not support calls that add up to {_MAX_STATEMENTS} statements")
    return replace(module, functions=(replace(module.entry, body=body),))


class _Inliner:
    def __init__(self, module: Module) -> None:
        self.functions = {
            function.name: function for function in module.functions if function.body is not None
        }
        self.numbers = itertools.count()

    def expand(
        self, function: Function, arguments: Mapping[str, str], callers: tuple[str, ...], end: str
    ) -> Iterator[str]:
        """Yields the statements of a function with its calls inlined.

        `arguments` maps its parameters to the caller's variables, and `end` is the label to return to.
        """
        names = dict(arguments)
        for statement in function.body or ():
            if statement.startswith(".param"):
                name = parse_variable(statement).name
                names[name] = f"$argument{next(self.numbers)}"
                statement = statement.replace(".param", ".local", 1)
            renamed = rename_in_statement(statement, lambda symbol: names.get(symbol, symbol))
            if not is_instruction(statement):
                yield renamed
                continue
            guard, opcode, operands = split_instruction(renamed)
            prefix, name = f"@{guard} " if guard else "", opcode.partition(".")[0]
            if name == "call":
                yield from self._call(guard, operands, (*callers, function.name))
            elif name == "ret" and end:
                yield f"{prefix}bra {end};"
            elif name in ("ld", "st") and ".param" in opcode and (end or renamed != statement):
                yield f"{prefix}{re.sub(r'[.]param(::func)?', '.local', opcode)} {operands};"
            else:
                yield renamed

    def _call(self, guard: str, operands: str, callers: tuple[str, ...]) -> Iterator[str]:
        call = _CALL.fullmatch(operands)
        if call is None or not (call[2] in self.functions or call[2] in _BUILT_IN) or call[2] in callers:
            raise PtxError("the simulator does not support a call that is indirect, recursive or external")
        end = f"$return{next(self.numbers)}"
        if guard:
            yield f"@{guard[1:] if guard[0] == '!' else '!' + guard} bra {end};"
        if (function := self.functions.get(call[2])) is None:
            yield from _BUILT_IN[call[2]]
        else:
            result = _RESULT.search(function.head)
            formal = [*([parse_variable(result[1])] if result else []), *function.parameters]
            actual = f"{call[1] or ''} {call[3] or ''}".replace(",", " ").split()
            if len(formal) != len(actual) or not all(name.startswith("$argument") for name in actual):
                raise PtxError("the simulator does not support a call that passes registers")
            yield "{"
            yield from self.expand(
                function, {v.name: n for v, n in zip(formal, actual, strict=True)}, callers, end
            )
            yield "}"
        yield f"{end}:"
