"""Checks bulk copies, with or without a tensor map, and asynchronous stores to another block.

A tensor map is read from where the copy will read it, so it does not matter whether the host or the kernel
made it. Its fields are where the assembler's code for `tensormap.replace` writes them.
"""

import re

from mutkern.ptx.addresses import AddressChecks
from mutkern.ptx.hopper import mbarriers
from mutkern.ptx.hopper.block import scoped, split_operands
from mutkern.ptx.hopper.layout import RANK_SHIFT
from mutkern.ptx.syntax import element_bytes

# The words of a tensor map. 0 and 1 hold the address. Sizes, boxes and steps are stored less one.
_FLAGS, _STRIDES, _STRIDE_TOPS, _SIZES, _STEPS = 2, 3, 7, 8, 13
_BOXES = ((13, 24), (14, 0), (14, 8), (14, 16), (14, 24))  # the word and the bit of each
_RANK_BIT, _ELEMENT_BIT, _SWIZZLE_BIT = 4, 7, 13
_LOG_SIZES = (0, 1, 2, 2, 3, 3, 1, 2, 2, 3, 1)  # of each type of element
_MAP_BYTES = 128
_SPACES = ("global", "shared", "shared::cta", "shared::cluster")
# Both ends of a range could be legal, in different allocations. So up to 256 places between are tried too.
_PAGE_BYTES, _SAMPLE_BITS = 2**21, 8

_BYTES, _FOOTPRINT, _FIRST, _LAST = "%mk_r15", "%mk_r16", "%mk_w4", "%mk_w5"


class Copies:
    """Rewrites the copies of one function."""

    def __init__(self, checks: AddressChecks, barriers: mbarriers.Mbarriers, ptx: str) -> None:
        self._checks, self._barriers = checks, barriers
        self._is_measured = ".im2col" not in ptx  # the size of such a copy is not known

    def bulk(self, guard: str, opcode: str, operands: str) -> list[str]:
        words, values = opcode.split("."), split_operands(operands)
        spaces = [word for word in words if word in _SPACES]
        places = list(zip(spaces, values, strict=False))
        if "tensor" in words:
            index = spaces.index("global")
            parts, alignment = [self._tensor(words, values[index], is_store=index == 0)], 128
        else:
            parts, alignment = [self._plain(values[2], dict(places).get("global"))], 16
        for space, address in reversed(places):  # the destination comes last, and stays in %mk_wanted
            if space != "global":
                parts.append(self._shared(address, alignment, _FOOTPRINT, space))
        if "bulk_group" in words:
            return scoped(guard, *parts, f"{opcode} {operands};")
        at = 2 if "tensor" in words else 3
        mask = values[at + 1 + ("im2col" in words)] if "multicast::cluster" in words else ""
        return scoped(guard, *parts, self._signalling(opcode, values, at, mask))

    def store(self, guard: str, opcode: str, operands: str) -> list[str]:
        """st.async and red.async."""
        vector = re.search(r"\.v(\d)\b", opcode)
        size, values = element_bytes(opcode) * (int(vector[1]) if vector else 1), split_operands(operands)
        if "shared::cluster" not in opcode:  # generic addresses, whose low half is the shared address
            opcode = opcode.replace(".mbarrier::", ".shared::cluster.mbarrier::")
        check = self._shared(values[0], size, str(size), "shared::cluster")
        target = f"mov.u32 {_BYTES}, {size};\nmov.u32 %mk_r17, %mk_wanted;"
        return scoped(guard, check, target, self._signalling(opcode, ["[%mk_r17]", *values[1:]], 2, ""))

    def on_tensor_map(self, guard: str, opcode: str, operands: str) -> list[str]:
        """An instruction that changes, copies or fences a tensor map."""
        spaces = [word for word in opcode.split(".") if word in _SPACES] or ["generic"]
        parts = []
        for space, address in zip(spaces, split_operands(operands), strict=False):
            if space.startswith("shared"):
                parts.append(self._shared(address, _MAP_BYTES, str(_MAP_BYTES), space))
            else:
                parts += [self._checks.global_place(address, 64, space == "generic"), _IF_WILD]
        return scoped(guard, *parts, f"{opcode} {operands};")

    def _shared(self, address: str, alignment: int, size: str, space: str) -> str:
        return (
            f"{self._checks.shared_range(address, alignment, size, space == 'shared::cluster')}\n{_IF_WILD}"
        )

    def _signalling(self, opcode: str, values: list[str], at: int, mask: str) -> str:
        """The copy, with its mbarrier `values[at]` moved. That must be in the destination's block."""
        count = _BYTES if self._is_measured else "0"
        counting = mbarriers.count_multicast(count, mask) if mask else mbarriers.count_bytes(count, False)
        return f"""\
mov.u32 %mk_r18, %mk_wanted;
{self._barriers.find(values[at], bool(mask))}
xor.b32 %mk_r18, %mk_r18, %mk_wanted;
setp.ge.u32 %mk_wild, %mk_r18, {2**RANK_SHIFT};
{_IF_WILD}
{counting}
{opcode} {", ".join((*values[:at], f"[{mbarriers.MOVED}]", *values[at + 1 :]))};"""

    def _plain(self, size: str, address: str | None) -> str:
        text = f"""\
mov.u32 {_BYTES}, {size};
mov.u32 {_FOOTPRINT}, {_BYTES};
and.b32 %mk_r0, {_BYTES}, 15;
setp.ne.u32 %mk_p0, %mk_r0, 0;
@%mk_p0 bra $mk_bad_copy;"""
        if address is None:
            return text
        return f"""\
{text}
setp.eq.u32 %mk_p0, {_BYTES}, 0;
@%mk_p0 bra $mk_in_range;
{self._checks.global_place(address, 16, False)}
{_IF_WILD}
mov.u64 {_FIRST}, %mk_far;
sub.u32 %mk_r0, {_BYTES}, 1;
mad.wide.u32 {_LAST}, %mk_r0, 1, {_FIRST};
{self._range()}"""

    def _tensor(self, words: list[str], operand: str, is_store: bool) -> str:
        """Checks the map, the coordinates and the part of the box that is inside the tensor."""
        address, _, listed = operand.strip("[]").partition(",")
        coordinates = [word.strip() for word in listed.strip(" {}").split(",")]
        quads = (", ".join(f"%mk_map{4 * i + j}" for j in range(4)) for i in range(4))
        loads = "\n".join(f"ld.volatile.v4.u32 {{{q}}}, [%mk_far+{16 * i}];" for i, q in enumerate(quads))
        header = f"""\
{self._checks.global_place(f"[{address}]", 64, True)}
{_IF_WILD}
isspacep.shared::cluster %mk_wild, %mk_far;
{_IF_WILD}
isspacep.local %mk_wild, %mk_far;
{_IF_WILD}
{loads}
bfe.u32 %mk_r0, %mk_map{_FLAGS}, {_RANK_BIT}, 3;
setp.ne.u32 %mk_p0, %mk_r0, {len(coordinates) - 1};
bfe.u32 %mk_r0, %mk_map{_FLAGS}, {_ELEMENT_BIT}, 4;
setp.ge.or.u32 %mk_p0, %mk_r0, {len(_LOG_SIZES)}, %mk_p0;
and.b32 %mk_r1, %mk_map0, 15;
setp.ne.or.u32 %mk_p0, %mk_r1, 0, %mk_p0;
setp.ge.or.u32 %mk_p0, %mk_map1, {2**16}, %mk_p0;"""
        if any(word.startswith("im2col") for word in words):
            return f"{header}\n@%mk_p0 bra $mk_bad_copy;\nmov.u32 {_FOOTPRINT}, 16;"
        axes = "\n".join(_axis(axis, value, is_store) for axis, value in enumerate(coordinates))
        return f"""\
{header}
shl.b32 %mk_r0, %mk_r0, 1;
bfe.u32 %mk_r7, {sum(size << 2 * i for i, size in enumerate(_LOG_SIZES))}, %mk_r0, 2;
mov.b64 {_FIRST}, {{%mk_map0, %mk_map1}};
mov.b64 {_LAST}, {_FIRST};
mov.pred %mk_p1, 0;
{axes}
@%mk_p0 bra $mk_bad_copy;
@%mk_p1 bra $mk_in_range;
{self._range()}"""

    def _range(self) -> str:
        return f"""\
setp.gt.u64 %mk_wild, {_FIRST}, {_LAST};
{_IF_WILD}
sub.u64 %mk_w6, {_LAST}, {_FIRST};
shr.u64 %mk_w6, %mk_w6, {_SAMPLE_BITS};
max.u64 %mk_w6, %mk_w6, {_PAGE_BYTES};
$mk_sample:
{self._checks.global_place(f"[{_FIRST}]", 1, False)}
{_IF_WILD}
setp.lt.u64 %mk_p0, {_FIRST}, {_LAST};
add.u64 {_FIRST}, {_FIRST}, %mk_w6;
min.u64 {_FIRST}, {_FIRST}, {_LAST};
@%mk_p0 bra $mk_sample;
$mk_in_range:"""


_IF_WILD = "@%mk_wild bra $mk_bad_address;"


def _axis(axis: int, coordinate: str, is_store: bool) -> str:
    """Adds an axis to the sizes and the range. %mk_r7 is the logarithm of an element's size.

    It sets %mk_p0 if the copy is illegal, and %mk_p1 if the box is outside the tensor. A size above 2^31
    is illegal, and is what a kernel that asks for a size of 0 gets.
    """
    word, bit = _BOXES[axis]
    if axis == 0:  # with a swizzle, each row takes the width of that
        own = f"""\
shl.b32 {_BYTES}, %mk_r1, %mk_r7;
shl.b32 %mk_r2, %mk_r0, %mk_r7;
or.b32 %mk_r2, %mk_r2, {_BYTES};
and.b32 %mk_r2, %mk_r2, 15;
setp.ne.or.u32 %mk_p0, %mk_r2, 0, %mk_p0;
bfe.u32 %mk_r2, %mk_map{_FLAGS}, {_SWIZZLE_BIT}, 2;
shl.b32 {_FOOTPRINT}, 16, %mk_r2;
setp.eq.u32 %mk_p2, %mk_r2, 0;
@%mk_p2 mov.u32 {_FOOTPRINT}, {_BYTES};
setp.gt.or.u32 %mk_p0, {_BYTES}, {_FOOTPRINT}, %mk_p0;
shl.b64 %mk_w3, 1, %mk_r7;"""
    else:
        own = f"""\
bfe.u32 %mk_r2, %mk_map{_STEPS}, {3 * axis}, 3;
add.u32 %mk_r3, %mk_r1, %mk_r2;
add.u32 %mk_r2, %mk_r2, 1;
div.u32 %mk_r3, %mk_r3, %mk_r2;
mul.lo.u32 {_BYTES}, {_BYTES}, %mk_r3;
mul.lo.u32 {_FOOTPRINT}, {_FOOTPRINT}, %mk_r3;
min.u32 {_FOOTPRINT}, {_FOOTPRINT}, {2**20};
bfe.u32 %mk_r2, %mk_map{_STRIDE_TOPS}, {4 * (axis - 1)}, 4;
mov.b64 %mk_w3, {{%mk_map{_STRIDES + axis - 1}, %mk_r2}};
shl.b64 %mk_w3, %mk_w3, 4;"""
    return f"""\
mov.u32 %mk_r0, {coordinate};
{"setp.lt.or.s32 %mk_p0, %mk_r0, 0, %mk_p0;" * is_store}
setp.lt.or.s32 %mk_p0, %mk_map{_SIZES + axis}, 0, %mk_p0;
bfe.u32 %mk_r1, %mk_map{word}, {bit}, 8;
add.u32 %mk_r1, %mk_r1, 1;
{own}
cvt.s64.s32 %mk_w0, %mk_r0;
mad.wide.s32 %mk_w1, %mk_r1, 1, %mk_w0;
sub.s64 %mk_w1, %mk_w1, 1;
cvt.u64.u32 %mk_w2, %mk_map{_SIZES + axis};
max.s64 %mk_w0, %mk_w0, 0;
min.s64 %mk_w1, %mk_w1, %mk_w2;
setp.gt.or.s64 %mk_p1, %mk_w0, %mk_w1, %mk_p1;
mad.lo.u64 {_FIRST}, %mk_w0, %mk_w3, {_FIRST};
mad.lo.u64 {_LAST}, %mk_w1, %mk_w3, {_LAST};"""
