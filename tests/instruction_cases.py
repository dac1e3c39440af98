"""One tiny kernel for each form of an instruction, and edge values to run it on."""

import math
import random
import re
import struct

import numpy as np
import torch

from mutkern.compile.kernel import Kernel, Parameter
from mutkern.device.arguments import bind
from mutkern.device.base import RunOptions, Trace

THREADS = 768


def forms(template, *choices):
    """`forms("add.<>", "s32 u64")` gives both. In a choice, `-` stands for nothing."""
    results = [template]
    for options in choices:
        words = ["" if word == "-" else word for word in options.split()]
        results = [result.replace("<>", word, 1) for result in results for word in words]
    return results


# The operands d, a, b, c and e carry their type, as in a_f32. Upper-case P, Q and R are predicates.
def typed(opcodes, types, arity):
    return [
        f"{opcode}.{type} " + ", ".join(f"{name}_{type}" for name in "dabc"[: arity + 1])
        for opcode in opcodes
        for type in types.split()
    ]


def conversions(modifiers, targets, sources):
    return [
        f"cvt{modifier}.{target}.{source} d_{target}, a_{source}"
        for modifier in forms("<>", modifiers)
        for target in targets.split()
        for source in sources.split()
    ]


def comparisons(relations, types):
    return [
        f"setp.{relation}.{type} P, a_{type}, b_{type}; selp.u32 d_u32, 1, 0, P"
        for relation in relations.split()
        for type in types.split()
    ]


def _width(type):
    if type in ("count", "angle") or type.endswith("x2"):
        return 32
    return max(16, int(re.search(r"\d+", type)[0]))


EXACT = [
    *typed(["add", "sub", "mul.lo", "mul.hi", "div", "rem", "min", "max"], "s32 u32 s64 u64 s16", 2),
    *typed(["add.sat", "sub.sat"], "s32", 2),
    *typed(["mad.lo", "mad.hi"], "s32 u64", 3),
    *typed(["abs", "neg"], "s32 s64 f32 f16", 1),
    "mul.wide.s32 d_s64, a_s32, b_s32",
    "mul.wide.u16 d_u32, a_u16, b_u16",
    "mad.wide.u32 d_u64, a_u32, b_u32, c_u64",
    *typed(["and", "or", "xor"], "b32 b64", 2),
    *typed(["not", "brev"], "b32 b64", 1),
    *(f"{name}.{t} d_u32, a_{t}" for name in ("popc", "clz") for t in ("b32", "b64")),
    *(f"{name}.{t} d_u32, a_{t}" for name in ("bfind", "bfind.shiftamt") for t in ("u32", "s32", "s64")),
    *(f"shl.{t} d_{t}, a_{t}, b_count" for t in ("b16", "b32", "b64")),
    *(f"shr.{t} d_{t}, a_{t}, b_count" for t in ("s16", "u32", "s32", "u64", "s64")),
    *forms("shf.<>.<>.b32 d_b32, a_b32, b_b32, c_count", "l r", "clamp wrap"),
    *(f"bfe.{t} d_{t}, a_{t}, b_count, c_count" for t in ("u32", "s32", "u64", "s64")),
    *(f"bfi.{t} d_{t}, a_{t}, b_{t}, c_count, e_count" for t in ("b32", "b64")),
    "prmt.b32 d_b32, a_b32, b_b32, c_b32",
    *forms("lop3.b32 d_b32, a_b32, b_b32, c_b32, <>", "0xea 0x1b"),
    "mov.b64 d_b64, {a_b32, b_b32}",
    "mov.b32 d_b32, {a_b16, b_b16}",
    "mov.b64 {_, d_b32}, a_b64",
    *comparisons("eq ne lt le gt ge", "s32 u64 f32"),
    *comparisons("lo hs", "u32"),
    *comparisons("equ neu ltu geu num nan lt.ftz", "f32"),
    *comparisons("lt neu", "f64 f16"),
    "setp.lt.s32 R, c_s32, 0; setp.lt.xor.s32 P|Q, a_s32, b_s32, !R; "
    "selp.u32 d_u32, 1, 2, P; @Q add.u32 d_u32, d_u32, 4",
    *forms(
        "testp.<>.f32 P, a_f32; selp.u32 d_u32, 1, 0, P", "finite infinite number notanumber normal subnormal"
    ),
    *typed(forms("<>.<>", "add sub mul div", "rn rz rm rp rn.ftz"), "f32", 2),
    *typed(["add.sat", "mul.rz.ftz"], "f32", 2),
    *typed(forms("fma.<>", "rn rz rm rp rn.ftz rn.sat"), "f32", 3),
    *typed(forms("<>.<>", "rcp sqrt", "rn rz rm rp rn.ftz"), "f32", 1),
    *typed(["add.rn", "sub.rn", "mul.rn"], "f64 f16 f16x2", 2),
    *typed(["add.rn.ftz", "add.rn.sat"], "f16", 2),
    *typed(["div.rn"], "f64", 2),
    *typed(["sqrt.rn", "rcp.rn"], "f64", 1),
    *typed(["fma.rn"], "f64 f16 f16x2 bf16 bf16x2", 3),
    *typed(["fma.rn.relu"], "f16", 3),
    *typed(["min", "max"], "f32 f64 f16 bf16x2", 2),
    *typed(["min.NaN", "max.NaN", "max.ftz", "copysign"], "f32", 2),
    *conversions("- .sat", "s8 u8 s16 u32", "s32 u64"),
    *conversions("-", "s64 u64", "s8 u16 s32 u32"),
    *conversions(".rn .rz .rm .rp", "f32 f16", "s32 u32 s64 u64"),
    *conversions(".rn", "f64", "s32 s64 u64"),
    *conversions(".rni .rzi .rmi .rpi .rpi.ftz", "s32", "f32"),
    *conversions(".rzi", "s8 u8 s16 u16 u32 s64 u64", "f32 f64 f16"),
    *conversions(".rzi", "s32", "f64"),
    *conversions(".rni .rzi .rmi .rpi .sat .ftz", "f32", "f32"),
    *conversions(".rn .rz .rm .rp", "f16", "f32 f64"),
    *conversions(".rn .rz .rm .rp .rn.ftz", "f32", "f64"),
    *conversions(".rn .rz .rn.relu .rn.satfinite", "bf16", "f32"),
    *conversions("-", "f32 f64", "f16"),
    *conversions("- .ftz", "f64", "f32"),
    *conversions("-", "f32", "bf16"),
    "cvt.rna.tf32.f32 d_f32, a_f32",
    *(
        f"cvt.{mode}.{t} d_{t[:-4]}, a_f32, b_f32"
        for mode in ("rn", "rz")
        for t in ("f16x2.f32", "bf16x2.f32")
    ),
    *forms(
        "shfl.sync.<>.b32 d_b32|P, a_b32, b_count, <>, -1; @P not.b32 d_b32, d_b32",
        "up down bfly idx",
        "0 31 0x101f 0x1800",
    ),
    *forms("setp.gt.u32 P, a_count, 0; vote.sync.<>.pred Q, P, -1; selp.u32 d_u32, 1, 0, Q", "all any uni"),
    "setp.lt.s32 P, a_s32, 0; vote.sync.ballot.b32 d_b32, !P, -1",
    *(f"redux.sync.{name}.{t} d_{t}, a_{t}, -1" for name in ("add", "min", "max") for t in ("s32", "u32")),
    *forms("redux.sync.<>.b32 d_b32, a_b32, -1", "and or xor"),
    "mov.u32 c_b32, %laneid; setp.lt.u32 P, c_b32, 12; selp.b32 c_b32, 0xfff, 0xfffff000, P; "
    "redux.sync.add.s32 d_s32, a_s32, c_b32",
    "match.any.sync.b32 d_b32, a_b32, -1",
    "match.any.sync.b64 d_b32, b_b64, -1",
    "shr.u32 b_u32, b_u32, 31; match.all.sync.b32 d_b32|P, b_u32, -1; @P add.u32 d_b32, d_b32, 7",
    *forms("dp4a.<>.<> d_b32, a_b32, b_b32, c_b32", "s32 u32", "s32 u32"),
    *forms("cvt.rn.satfinite<>.<>x2.f32 d_b16, a_f32, b_f32", "- .relu", "e4m3 e5m2"),
    *forms("cvt.rn.satfinite.<>x2.f16x2 d_b16, a_f16x2", "e4m3 e5m2"),
    *forms("cvt.rn.f16x2.<>x2 d_b32, a_b16", "e4m3 e5m2"),
    "movmatrix.sync.aligned.m8n8.trans.b16 d_b32, a_b32",
    *(
        f"st.{space}.b{_width(t)} [{cell}], a_{t}; atom.{space}.{name}.{t} e_{t}, [{cell}], b_{t}; "
        f"ld.volatile.{space}.b{_width(t)} d_{t}, [{cell}]"
        for space, cell in (("global", "%rd1"), ("shared", "CELL"))
        for names, types in (
            ("add min max", "s32 u32 u64"),
            ("inc dec", "u32"),
            ("and or xor exch", "b32 b64"),
            ("add", "f32 f64"),
            ("add.noftz", "f16 f16x2"),
        )
        for name in names.split()
        for t in types.split()
    ),
    "st.global.b32 [%rd1], a_f32; atom.add.f32 d_f32, [%rd1], b_f32",
    "st.global.b32 [%rd1], a_f32; red.relaxed.gpu.add.f32 [%rd1], b_f32; "
    "ld.volatile.global.b32 d_f32, [%rd1]",
    *(
        f"st.global.{t} [%rd1], a_{t}; atom.global.cas.{t} e_{t}, [%rd1], b_{t}, c_{t}; "
        f"ld.volatile.global.{t} d_{t}, [%rd1]; xor.{t} d_{t}, d_{t}, e_{t}"
        for t in ("b16", "b32", "b64")
    ),
    *(
        f"st.shared.v4.b32 [CELL], {{a_b32, b_b32, c_b32, e_b32}}; bar.sync 0; "
        f"ldmatrix.sync.aligned.m8n8.x{len(parts.split(','))}{trans}.shared.b16 {{{parts}}}, [CELL]"
        for trans in ("", ".trans")
        for parts in ("d_b32", "a_b32, d_b32", "a_b32, b_b32, d_b32, c_b32", "a_b32, b_b32, c_b32, d_b32")
    ),
    *(
        f"{prepare}st.shared.v2.b64 [CELL], {{c_b64, c_b64}}; "
        f"cp.async.{cache}.shared.global [CELL], [%rd0], {size}; "
        f"{wait}; ld.shared.v2.b64 {{a_b64, b_b64}}, [CELL]; xor.b64 d_b64, a_b64, b_b64"
        for cache, size, prepare, wait in (
            ("ca", "4", "", "cp.async.wait_all"),
            ("ca", "8", "", "cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1"),
            ("cg", "16", "", "cp.async.commit_group; cp.async.wait_group 0"),
            ("cg", "16, e_count", "rem.u32 e_count, e_count, 17; ", "cp.async.wait_all"),
            ("ca", "16, P", "setp.lt.u32 P, e_count, 30; ", "cp.async.wait_all"),
        )
    ),
    *(
        f"{first}.cc.{t} d_{t}, a_{t}, b_{t}; {second}.cc.{t} d_{t}, b_{t}, a_{t}; "
        f"{last}.{t} d_{t}, d_{t}, d_{t}"
        for first, second, last in (("add", "addc", "addc"), ("sub", "subc", "subc"), ("sub", "addc", "subc"))
        for t in ("u32", "s32", "u64")
    ),
    *(
        f"{first}.cc.u32 d_u32, a_u32, b_u32; {second}.u32 d_u32, 0, 0"
        for first in ("add", "sub")
        for second in ("addc", "subc")
    ),
    *(
        f"mad.lo.cc.{t} e_{t}, a_{t}, b_{t}, c_{t}; madc.hi.cc.{t} d_{t}, a_{t}, b_{t}, e_{t}; "
        f"madc.lo.{t} d_{t}, d_{t}, 3, c_{t}"
        for t in ("u32", "s32", "u64")
    ),
    *typed(["mul24.lo", "mul24.hi"], "s32 u32", 2),
    *typed(["mad24.lo", "mad24.hi", "sad"], "s32 u32", 3),
    *typed(["mad.hi.sat", "mad24.hi.sat"], "s32", 3),
    *typed(["cnot"], "b32", 1),
    *forms("dp2a.<>.<>.<> d_b32, a_b32, b_b32, c_b32", "lo hi", "s32 u32", "s32 u32"),
    *forms("bmsk.<>.b32 d_b32, a_count, b_count", "clamp wrap"),
    *forms("szext.<>.<> d_b32, a_b32, b_count", "clamp wrap", "s32 u32"),
    "and.b32 b_count, b_count, 31; sub.s32 c_count, c_count, 35; shr.s32 c_count, c_count, 2; "
    "fns.b32 d_b32, a_b32, b_count, c_count",
    *forms("prmt.b32.<> d_b32, a_b32, b_b32, c_b32", "f4e b4e rc8 ecl ecr rc16"),
    *forms("cvt.pack.sat.<>.s32 d_b32, a_s32, b_s32", "u16 s16"),
    *forms("cvt.pack.sat.<>.s32.b32 d_b32, a_s32, b_s32, c_b32", "u8 s8 s4 u2"),
    *(
        f"set.{r}.{d}.{t} d_{d}, a_{t}, b_{t}"
        for r in ("lt", "ne")
        for d in ("u32", "f32")
        for t in ("s32", "f32")
    ),
    *(f"set.{r}.{d}.f16 d_{d}, a_f16, b_f16" for r in ("le", "gtu.ftz") for d in ("f16", "u16", "s32")),
    *(f"set.{r}.{d}.f16x2 d_{d}, a_f16x2, b_f16x2" for r in ("eq", "ltu") for d in ("f16x2", "u32")),
    "setp.lt.f16x2 P|Q, a_f16x2, b_f16x2; selp.u32 d_u32, 1, 2, P; @Q add.u32 d_u32, d_u32, 4",
    "slct.b32.s32 d_b32, b_b32, c_b32, a_s32",
    *forms("slct<>.b32.f32 d_b32, b_b32, c_b32, a_f32", "- .ftz"),
    *typed(["min.xorsign.abs", "max.NaN.xorsign.abs"], "f32 f16x2", 2),
    *typed(forms("<>.<>", "add sub mul div", "rz rm rp"), "f64", 2),
    *typed(forms("fma.<>", "rz rm rp"), "f64", 3),
    *typed(forms("<>.<>", "rcp sqrt", "rz rm rp"), "f64", 1),
    *conversions(".rz .rm .rp", "f64", "s32 s64 u64"),
    *forms(
        "v<><> d_b32, a_b32, b_b32, c_b32", "add sub avrg absdiff min max", "2.u32.s32.u32.sat 4.s32.s32.s32"
    ),
    *forms(
        "<> d_b32, a_b32, b_b32, c_b32", "vabsdiff4.u32.u32.u32.add vset2.s32.s32.lt vset4.u32.u32.ge.add"
    ),
]

APPROXIMATE = [
    *typed(forms("<>.approx<>", "ex2 lg2 rcp sqrt rsqrt", "- .ftz"), "f32", 1),
    *typed(["div.approx", "div.approx.ftz", "div.full", "div.full.ftz"], "f32", 2),
    "tanh.approx.f32 d_f32, a_f32",
    *forms("<>.approx.f32 d_f32, a_angle", "sin cos"),
]


def _float_edges(exponent_bits, fraction_bits):
    one, top = (2 ** (exponent_bits - 1) - 1) << fraction_bits, (2**exponent_bits - 1) << fraction_bits
    least_normal, half_unit = 1 << fraction_bits, 1 << fraction_bits - 1
    sizes = [
        0,
        1,
        least_normal - 1,
        least_normal,
        one,
        one + 1,
        one - least_normal,
        one + half_unit,
        top - 1,
        top,
    ]
    sign = 1 << exponent_bits + fraction_bits
    return [*sizes, *(size | sign for size in sizes), top | half_unit]


def _values(type, generator, operand):
    """The first rows pair every edge value of `a` with every one of `b`. The rest are random."""
    if type.endswith("x2"):
        halves = (_values(type[:-2], generator, operand + i) for i in range(2))
        return [high << 16 | low for low, high in zip(*halves, strict=True)]
    if type == "count":
        return [generator.getrandbits(16) % 70 for _ in range(THREADS)]
    if type == "angle":
        return [_bits("f", (generator.random() * 2 - 1) * math.pi) for _ in range(THREADS)]
    bits = _width(type)
    fields = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}.get(type)
    top = 1 << bits - 1
    edges = (
        _float_edges(*fields)
        if fields
        else [0, 1, 2, 3, 127, 128, 255, 256, top - 1, top, top + 1, -1, -2, -129]
    )

    def draw(row):
        if row < len(edges) ** 2:
            position = row // len(edges) ** operand if operand < 2 else generator.getrandbits(16)
            return edges[position % len(edges)] % (1 << bits)
        if type in ("f32", "f64") and row % 3:  # of moderate size, and with few bits set, so that ties occur
            value = math.ldexp(generator.getrandbits(13) - 4096, generator.getrandbits(8) % 40 - 30)
            return _bits("f" if type == "f32" else "d", value)
        return generator.getrandbits(bits) >> (
            generator.getrandbits(8) % bits if row % 2 and not fields else 0
        )

    return [draw(row) for row in range(THREADS)]


def _bits(code, value):
    return int.from_bytes(struct.pack(f"<{code}", value), "little")


def operand_types(case):
    return dict(re.findall(r"\b([dabce])_(\w+)", case))


def inputs(case):
    types, generator = operand_types(case), random.Random(case)
    columns = [_values(types[n], generator, i) if n in types else [0] * THREADS for i, n in enumerate("abce")]
    return np.array(columns, np.uint64).T.copy()


def kernel(case):
    widths = {name: _width(type) for name, type in operand_types(case).items()}
    names = {name: f"{name}_{type}" for name, type in operand_types(case).items()}
    declarations = "".join(f".reg .b{widths[n]} {names[n]};" for n in names)
    loads = "".join(
        f"ld.global.b{widths[n]} {names[n]}, [%rd0+{8 * i}];" for i, n in enumerate("abce") if n in names
    )
    ptx = f"""
        .version 8.4
        .target sm_89
        .address_size 64
        .visible .entry instruction(.param .u64 source, .param .u64 target) {{
        .reg .b64 %rd<2>; .reg .b32 %r<1>; .reg .pred P, Q, R; {declarations}
        .shared .align 16 .b8 cells[{16 * THREADS}]; .reg .b32 CELL;
        ld.param.u64 %rd0, [source]; ld.param.u64 %rd1, [target]; mov.u32 %r0, %tid.x;
        mad.wide.u32 %rd0, %r0, 32, %rd0; mad.wide.u32 %rd1, %r0, 8, %rd1;
        mov.u32 CELL, cells; mad.lo.u32 CELL, %r0, 16, CELL;
        {loads} {case};
        st.global.b{widths["d"]} [%rd1], {names["d"]};
        ret;
        }}"""
    return Kernel("instruction", ptx, (Parameter("void", 1, pointer=True),) * 2)


def run(case, device):
    compiled, results = kernel(case), torch.zeros(THREADS, dtype=torch.int64)
    arguments = [torch.from_numpy(inputs(case).view(np.int64)), results]
    device.load(compiled)(bind(compiled, (1, 1, 1), (THREADS, 1, 1), 0, arguments), RunOptions(), Trace())
    return results.numpy().view(np.uint64)
