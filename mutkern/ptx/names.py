"""Finds the symbols in PTX: the names of variables, parameters, functions and labels.

PTX reserves almost no words, so `add` or `cta` can be a symbol too. Only its position tells what a word is.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from mutkern.ptx.syntax import Function, Variable, is_instruction

Rename = Callable[[str], str]

# The compilers start a register's name with %, and never a symbol's.
_WORD = re.compile(r"(?<![\w.$%])[A-Za-z_$][\w$]*")
_GUARD_AND_OPCODE = re.compile(r"(?:@\s*!?\s*[\w$%]+\s+)?[\w.:]*")
_REGISTER = re.compile(rf"({_WORD.pattern})\s*(?:<\s*(\d+)\s*>)?")
_PREDEFINED = ("_", "WARP_SZ")


def rename_in_variable(variable: Variable, rename: Rename) -> Variable:
    """Renames the symbols in a variable's text. Its other fields keep the old names."""
    declaration, equals, values = variable.text.partition("=")
    declaration = _rename_words(declaration, rename)
    # In an initial value, a word before a parenthesis is an operator, such as `generic(x)`.
    values = _WORD.sub(lambda m: m[0] if values.startswith("(", m.end()) else rename(m[0]), values)
    return replace(variable, text=declaration + equals + values)


def rename_in_statement(statement: str, rename: Rename) -> str:
    """Renames the words of a statement that can be symbols. Opcodes, modifiers and pragmas cannot."""
    if statement.startswith((".reg", ".pragma")):
        return statement
    opcode = _GUARD_AND_OPCODE.match(statement) if is_instruction(statement) else None
    start = opcode.end() if opcode else 0
    return statement[:start] + _rename_words(
        statement[start:], lambda w: w if w in _PREDEFINED else rename(w)
    )


def rename_in_function(function: Function, rename: Rename) -> Function:
    """Renames the symbols in a function's text. Its other fields keep the old names."""
    head = _rename_words(function.head, rename)
    return replace(function, head=head, body=function.body and tuple(_rename_in_body(function.body, rename)))


def _rename_in_body(body: tuple[str, ...], rename: Rename) -> Iterator[str]:
    # The registers of each open pair of braces. Inline assembly gives them plain names, which hide symbols.
    scopes = [set[str]()]

    def unless_hidden(word: str) -> str:
        return word if any(word in scope for scope in scopes) else rename(word)

    for statement in body:
        if statement == "{":
            scopes.append(set())
        elif statement == "}":
            scopes.pop()
        elif statement.startswith(".reg"):
            for name, count in _REGISTER.findall(statement):
                scopes[-1] |= {f"{name}{i}" for i in range(int(count))} if count else {name}
        yield rename_in_statement(statement, unless_hidden)


def _rename_words(text: str, rename: Rename) -> str:
    return _WORD.sub(lambda match: rename(match[0]), text)
