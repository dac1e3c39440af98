"""Works out what a kernel's arguments point to, from its mangled name and its code."""

import ctypes
import functools
import re
from collections.abc import Iterator, Sequence

import torch

from mutkern.ptx.rounding import rounds_to_integers

_DTYPES = {
    r"float[234]?": torch.float32,
    r"double[234]?": torch.float64,
    r"__half2?|c10::Half|cutlass::half_t": torch.float16,
    r"__nv_bfloat162?|c10::BFloat16|cutlass::bfloat16_t": torch.bfloat16,
    r"(unsigned )?int": torch.int32,
    r"(unsigned )?long( long)?": torch.int64,
    r"bool": torch.bool,
}
_NARROWS = re.compile(r"\.(f16|bf16|e4m3|e5m2)")
_CLOSING = {"(": ")", "<": ">", "[": "]", "{": "}"}


@functools.cache
def demangled(name: str) -> str:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    readable = demangle(name.encode(), None, None, None) if name.startswith("_Z") else None
    return readable.decode() if readable else name


def short_name(name: str) -> str:
    """A kernel's name without its namespaces, template arguments and parameters."""
    whole = demangled(name).replace("(anonymous namespace)", "")
    outer = "".join(character for character, depth in _with_depths(whole) if depth == 0)
    return re.findall(r"\w+", outer)[-1] if outer.strip() else name


def _with_depths(text: str) -> Iterator[tuple[str, int]]:
    depth = 0
    for character in text:
        depth += character in _CLOSING
        yield character, depth
        depth -= character in _CLOSING.values()


@functools.cache
def _parameter_types(name: str) -> list[str]:
    types = [""]
    for character, depth in _with_depths(demangled(name)):
        if depth == 1 and character in "(,":
            types = [*types, ""] if character == "," else [""]
        elif depth > (character == ")"):
            types[-1] += character
    return [text.strip() for text in types]


@functools.cache
def target_of(name: str, ptx: str, position: int) -> tuple[torch.dtype | None, bool]:
    """The dtype that a pointer in one parameter leads to, if it is known, and whether it is read only."""
    types = _parameter_types(name)
    declared = re.fullmatch(r"(.*?)( const)?(?: volatile)?\*(?: restrict)?", "".join(types[position:][:1]))
    found = (dtype for pattern, dtype in _DTYPES.items() if declared and re.fullmatch(pattern, declared[1]))
    dtype, is_read_only = next(found, None), bool(declared and declared[2])
    if dtype and dtype.is_floating_point:
        return dtype, is_read_only
    if _NARROWS.search(ptx) or ".f64" in ptx:  # integers and bytes may then hold other numbers
        return None, is_read_only
    stores_floats = re.search(r"\b(st|atom|red)\.[\w.:]*f32\b", ptx) and not rounds_to_integers(ptx)
    return dtype or (torch.float32 if stores_floats else None), is_read_only


def words_in(arguments: Sequence[bytes]) -> Iterator[tuple[int, int, int]]:
    """Yields each word of the arguments that could be an address, after its argument and its place there."""
    for position, data in enumerate(arguments):
        for place in range(0, len(data) - 7, 8):
            if 2**32 <= (word := int.from_bytes(data[place : place + 8], "little")) < 2**48:
                yield position, place, word
