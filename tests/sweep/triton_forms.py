"""Every function of `triton.language` and of its libdevice, in every dtype. Triton rejects some of these."""

import inspect
import re
from dataclasses import dataclass
from pathlib import Path

import triton.language as tl
from triton.language.extra import cuda
from triton.language.extra.cuda import libdevice

from mutkern.corpus.program import Program
from mutkern.device.base import RunOptions
from mutkern.device.runner import Runner
from sweep import results
from sweep.values import DTYPES, values

# The operands are a, b, c and d, which were loaded from A, B, C and D. `m` and `n` are a and b as 8 by 8
# matrices, T is the dtype of a, and i counts to 64.
_SOURCE = """
import triton, triton.language as tl
from triton.language.extra import cuda
from triton.language.extra.cuda import libdevice

@triton.jit
def add(x, y):
    return x + y

@triton.jit
def larger(x, y):
    if x > y:
        z = x
    else:
        z = y
    return z

@triton.jit
def tile(P, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.load(P + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])

@triton.jit
def put(OUT, value):
    flat = tl.reshape(value[None], value.numel) if len(value.shape) < 1 else tl.reshape(value, value.numel)
    tl.store(OUT, flat.dtype.primitive_bitwidth)
    if flat.dtype.is_floating():
        tl.store(OUT + 1, flat.dtype.fp_mantissa_width)
    if flat.dtype.is_int1():
        flat = flat.to(tl.int8)
    tl.store((OUT + {header}).to(tl.pointer_type(flat.dtype)) + tl.arange(0, flat.numel), flat)

@triton.jit
def form(A, B, C, D, OUT):
    i = tl.arange(0, 64)
    a, b, c, d = tl.load(A + i), tl.load(B + i), tl.load(C + i), tl.load(D + i)
    m, n = tl.reshape(a, 8, 8), tl.reshape(b, 8, 8)
    T: tl.constexpr = a.dtype
    {statements}

def kernel(*tensors):
    form[(1,)](*tensors, num_warps=2)
"""
_BLOCK = "tl.make_block_ptr({}, (7, 6), (8, 1), (0, 0), (8, 8), (1, 0))"
_DESCRIPTOR = "tl.make_tensor_descriptor({}, [7, 16], [16, 1], [8, 16])"
_UPDATED = "; tl.debug_barrier(); => r & tl.load(A + i, volatile=True)"
_LOOP = "r = a\n    for j in {}:\n        r += tl.load(B + 64 * j + i)\n    => r"

# For each function that takes more than operands of one shape: its uses. `=>` lists outputs, apart by `&`.
_EDGES = {
    "cast": [f"tl.cast(a, tl.{type})" for type in DTYPES]
    + [f"tl.cast(a, tl.{type}, fp_downcast_rounding='rtz')" for type in ("float16", "bfloat16", "float8e5")]
    + ["tl.cast(a, tl.core.get_int_dtype(T.primitive_bitwidth, False), bitcast=True)"],
    "clamp": ["tl.clamp(a, -tl.abs(b), tl.abs(b), tl.PropagateNan.ALL)"],
    "maximum": ["tl.maximum(a, b)", "tl.maximum(a, b, tl.PropagateNan.ALL)"],
    "minimum": ["tl.minimum(a, b)", "tl.minimum(a, b, tl.PropagateNan.ALL)"],
    "fdiv": ["tl.fdiv(a, b)", "tl.fdiv(a, b, True)"],
    "where": ["tl.where(i % 3 == 0, a, b)"],
    "load": [
        "tl.load(A + 63 - i, i < 50, b)",
        "tl.load(A + i, cache_modifier='.cg') & tl.load(B + i, eviction_policy='evict_last')",
    ],
    "store": [f"r = b; tl.store(A + i, b, i % 3 > 0, cache_modifier='.cs'){_UPDATED}"],
    "atomic_cas": [f"r = tl.atomic_cas(A + i, tl.where(i % 2 == 0, a, c), b){_UPDATED}"],
    "atomic_load": ["tl.atomic_load(A + i)"],
    "atomic_store": [f"r = b; tl.atomic_store(A + i, b){_UPDATED}"],
    "atomic_poll": ["tl.atomic_poll(A, tl.load(A))"],
    **{
        f"atomic_{name}": [f"r = tl.atomic_{name}(A + i, b){_UPDATED}"]
        for name in ("add", "and", "max", "min", "or", "xchg", "xor")
    },
    **{name: [f"tl.{name}(tl.load(A), i)"] for name in ("rand", "randint", "randn")},
    **{
        name: [f"r = tl.{name}(tl.load(A), i); => r[0] & r[1] & r[3]"]
        for name in ("rand4x", "randint4x", "randn4x")
    },
    "philox": ["r = tl.philox(a, b, c, d, a); => r[0] & r[3]"],
    "philox_impl": ["r = tl.philox_impl(a, b, c, d, a, b); => r[0] & r[3]"],
}
_COUNTS = {
    "cdiv": ["tl.cdiv(a, b)"],
    "pair_uniform_to_normal": ["r = tl.pair_uniform_to_normal(a / 32, b / 32); => r[0] & r[1]"],
    "histogram": ["tl.histogram(a, 32)"],
    "swizzle2d": ["r = tl.swizzle2d(a, b, 32, 32, 4); => r[0] & r[1]"],
}
_SMALL = {
    **{
        name: [f"tl.{name}(a, 0) & tl.{name}(m, 0) & tl.{name}(m, 1)"]
        for name in ("argmax", "argmin", "cumsum", "flip", "max", "min", "reduce_or", "sum", "xor_sum")
    },
    "cumprod": ["tl.cumprod(m, 1)"],
    "softmax": ["tl.softmax(a)"],
    "sort": ["tl.sort(m, descending=True)"],
    "topk": ["tl.topk(m, 2)"],
    "bitonic_merge": ["tl.bitonic_merge(m)"],
    "reduce": ["tl.reduce(m, 0, add)"],
    "associative_scan": ["tl.associative_scan(a, 0, add, reverse=True)"],
    "map_elementwise": ["tl.map_elementwise(larger, a, b)"],
    "gather": ["tl.gather(a, i * 7 % 64, 0) & tl.gather(m, tl.reshape(i * 5 % 8, 8, 8), 1)"],
    "dot": [
        *(
            f"tl.dot(tile(A, 16, 32), tile(B, 32, 16), {option})"
            for option in (
                "out_dtype=tl.float16",
                *(f"input_precision='{p}'" for p in ("tf32", "tf32x3", "ieee")),
            )
        ),
        "tl.dot(tl.trans(tile(A, 32, 16)), tl.trans(tile(B, 16, 32)))",
        "r = tl.dot(tile(A, 16, 32), tile(B, 32, "
        "16))\n    for j in tl.range(tl.num_programs(0) + 1, num_stages=3):"
        "\n        r += tl.dot(tile(A + 512 * j, 16, 32), tile(B + 512 * j, 32, 16))\n    => r",
    ],
    "dot_scaled": [
        f"s = tl.full((16, 1), 128, tl.uint8); "
        f"=> tl.dot_scaled(tile(A, 16, 32), s, '{f}', tile(B, 32, 16), s, '{f}')"
        for f in ("e4m3", "e5m2", "bf16", "fp16")
    ],
    "make_block_ptr": [f"tl.load({_BLOCK.format('A')}, boundary_check=(0, 1), padding_option='zero')"],
    "advance": [f"tl.load(tl.advance({_BLOCK.format('A')}, (1, 0)))"],
    "make_tensor_descriptor": [f"{_DESCRIPTOR.format('A')}.load([0, 0])"],
    "load_tensor_descriptor": [f"tl.load_tensor_descriptor({_DESCRIPTOR.format('A')}, [1, 0])"],
    "store_tensor_descriptor": [
        f"r = b; tl.store_tensor_descriptor({_DESCRIPTOR.format('A')}, [0, 0], tile(B, 8, 16)){_UPDATED}"
    ],
    "broadcast": ["tl.broadcast(tile(A, 8, 1), m)[0]"],
    "broadcast_to": ["tl.broadcast_to(tile(A, 1, 8), 8, 8)"],
    "cat": ["tl.sum(tl.cat(a, b, can_reorder=True), 0)"],
    "expand_dims": ["tl.expand_dims(a, 0)"],
    "unsqueeze": ["tl.unsqueeze(a, 0)"],
    "squeeze": ["tl.squeeze(a[None, :], 0)"],
    "full": ["tl.full((64,), 1, T)"],
    "zeros": ["tl.zeros((64,), T)"],
    "permute": ["tl.permute(tl.reshape(a, 4, 2, 8), 2, 0, 1)"],
    "trans": ["tl.trans(m)"],
    "ravel": ["tl.ravel(m)"],
    "reshape": ["tl.reshape(m, 4, 16)"],
    "view": ["tl.max(tl.view(m, 64), 0)"],
    "split": ["r = tl.split(tl.reshape(a, 32, 2)); => r[0] & r[1]"],
    "range": [_LOOP.format("tl.range(tl.num_programs(0) + 2, num_stages=2)")],
    "static_range": [_LOOP.format("tl.static_range(3)")],
    "expect_zero": ["tl.expect_zero(tl.where(i < 9, tl.zeros_like(a), a), i < 9)"],
}
# The dtype of the operands does not matter to these.
_UNTYPED = {
    "inline_asm_elementwise": "tl.inline_asm_elementwise('brev.b32 $0, $1;', '=r,r', [a], tl.int32, "
    "is_pure=True, pack=1)",
    "arange": "tl.arange(64, 128)",
    "program_id": "i + tl.program_id(1)",
    "num_programs": "i + tl.num_programs(2)",
    "assume": "tl.assume(tl.program_id(0) >= 0); => a",
    "debug_barrier": "tl.debug_barrier(); => a",
    "device_assert": "tl.device_assert(a < 32); => a",
    "device_print": "tl.device_print('', tl.load(A)); => a",
    "static_assert": "tl.static_assert(True); => a",
    "condition": "r = tl.load(A)\n    while tl.condition(r < 99, "
    "disable_licm=True):\n        r *= 2\n    => r",
    **{name: f"tl.load(A + tl.{name}(i, 1))" for name in ("max_constancy", "max_contiguous", "multiple_of")},
    "globaltimer": "i + (cuda.globaltimer() >= 0)",
    "smid": "i + (cuda.smid() >= 0)",
    "num_threads": "i + cuda.num_threads()",
    "num_warps": "i + cuda.num_warps()",
}
# These emit no code, or code that sm_89 lacks.
_NOT_FOR_KERNELS = ("static_print", "str_to_ty", "gdc_launch_dependents", "gdc_wait")
_OPERATORS = ["a + b", "a - b", "a * b", "a / b", "-a", "~a", "a | b", "a ^ b", "a.__and__(b)"]
_OPERATORS += ["a < b & a <= b & a == b", "a > b & a >= b & a != b"]
_OPERATORS_ON_COUNTS = ["a // b", "a % b", "a << b % 8", "a >> b % 8"]


@dataclass(frozen=True)
class TritonForm:
    family: str
    use: str
    operands: tuple[tuple[str, str], ...]  # the dtype and the kind of values of each

    @property
    def name(self):
        return f"{self.family}: {' '.join(self.use.split())} [{' '.join(type for type, _ in self.operands)}]"

    def run(self, device):
        before, _, outputs = self.use.rpartition("=>")
        puts = (f"put(OUT + {k * results.OUTPUT_BYTES}, {text})" for k, text in enumerate(outputs.split("&")))
        source = _SOURCE.format(header=results.HEADER_BYTES, statements=before + "; ".join(puts))
        operands = (self.operands * 4)[:4]
        tensors = [values(type, kind, position) for position, (type, kind) in enumerate(operands)]
        Runner(Program(Path(), (("form.py", source),)), device)(
            [*tensors, out := results.empty()], RunOptions()
        )
        return out.numpy()


def _language():
    tables = {"edges": _EDGES, "counts": _COUNTS, "small": _SMALL}
    offered = {name: getattr(module, name) for module in (tl, cuda) for name in module.__all__}
    for name, function in offered.items():
        kind = next((kind for kind, table in tables.items() if name in table), None)
        if name in _UNTYPED:
            yield TritonForm("triton.language", _UNTYPED[name], (("int32", "counts"),))
            continue
        if kind:
            uses = tables[kind][name]
        elif name in _NOT_FOR_KERNELS or not callable(function) or inspect.isclass(function):
            continue
        elif name.startswith("convert_custom_float8"):
            kind, uses = "small", ["a.to(tl.float8e4b15).to(tl.float16)"]
        else:
            parameters = inspect.signature(getattr(function, "fn", function)).parameters.values()
            count = sum(parameter.default is parameter.empty for parameter in parameters)
            kind, uses = "edges", [f"tl.{name}({', '.join('abcd'[:count])})"]
        yield from (TritonForm("triton.language", use, ((type, kind),)) for use in uses for type in DTYPES)
    for type in DTYPES:
        yield from (TritonForm("triton.language", use, ((type, "edges"),)) for use in _OPERATORS)
        for use in _OPERATORS_ON_COUNTS:
            yield TritonForm("triton.language", use, ((type, "edges"), (type, "counts")))


def _libdevice():
    """Each function lists the dtypes that it takes in its source."""
    for name, source in re.findall(r"\ndef (\w+)(.*?)(?=\n@|\Z)", inspect.getsource(libdevice), re.S):
        for key in re.findall(r"[(\[]((?:\s*core\.dtype\(\"\w+\"\),?\s*)+)[)\]]\s*:", source):
            types = [type.replace("fp", "float") for type in re.findall(r'"(\w+)"', key)]
            is_mixed = len({type.startswith("float") for type in types}) > 1  # an order or an exponent
            floats = "angles" if re.match("fast_(sin|cos|tan)", name) else "edges"
            kinds = [floats if "float" in type else "counts" if is_mixed else "edges" for type in types]
            use = f"libdevice.{name}({', '.join('abcd'[: len(types)])})"
            yield TritonForm("libdevice", use, tuple(zip(types, kinds, strict=True)))


def forms():
    return list(dict.fromkeys((*_language(), *_libdevice())))
