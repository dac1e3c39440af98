"""Keeps every operation on an mbarrier legal, and makes every wait for one end.

The hardware faults on an arrival too many, on a byte count out of range, and on a barrier whose bits were
overwritten. So each mbarrier is moved to a slot where the kernel cannot write, and has a copy of its counts
in software, which is asked first. A barrier has the same slot in all blocks of a cluster, as multicast
requires: the keys of the first block are the directory.
"""

from mutkern.ptx.addresses import AddressChecks
from mutkern.ptx.hopper.block import (
    COUNT_POLL,
    DELAY,
    GIVE_UP,
    IS_STOPPED,
    STEPS_PER_WAIT,
    scoped,
    split_operands,
)
from mutkern.ptx.hopper.layout import BALANCES, KEYS, MBARRIERS, OFFSET_MASK, RANK_SHIFT, SLOTS, STATES

# A state has the arrivals that are pending, those that a phase expects, and four flags. When none is
# pending, the phase may still be waiting for bytes. The next one begins when the hardware is seen to have
# begun it.
_COUNT_BITS = 14
_MOST_ARRIVALS = 2**_COUNT_BITS - 1
_PARITY_BIT, _COUNTS_BYTES, _IS_VALID = 28, 2**29, 2**30
# Another block has begun a phase that nobody here saw begin, so the hardware may lag by any number of phases.
# That does no harm while the barrier counts only arrivals.
_RAN_AHEAD = 2**31
_MOST_BYTES = 2**20 - 2**18  # the hardware's range, less what may be in flight

# `find` leaves these: the block's shared memory, the slot's number, its place in the arrays of words, and
# the moved mbarrier.
_BLOCK, _SLOT, _WORDS, MOVED = "%mk_r10", "%mk_r11", "%mk_r12", "%mk_r13"
_KEY = "%mk_r14"


class Mbarriers:
    """Rewrites the mbarrier instructions of one function. `fill` is the address of the fill word."""

    def __init__(self, checks: AddressChecks, ptx: str, fill: str) -> None:
        self._checks, self._fill, self._has_remote_arrivals = checks, fill, "mapa." in ptx

    def guarded(self, guard: str, opcode: str, operands: str) -> list[str]:
        name, *modifiers = words = opcode.split(".")
        values = split_operands(operands)
        address = next(value for value in values if value.startswith("["))
        rest = values[values.index(address) + 1 :]
        is_generic = not any(word.startswith("shared") for word in words)
        # Only an operation without a result can be on the barrier of another block.
        has_no_result = values[0] == "_" or modifiers[0].endswith("_tx")
        is_remote = "shared::cluster" in words or (is_generic and has_no_result)
        space = "shared::cluster" if is_remote else "shared::cta"
        locate = self._locate(address, is_remote, is_generic)
        kept = ".".join(word for word in words[:-1] if not word.startswith("shared"))
        moved = f"{kept}.{space}.b64 {operands.replace(address, f'[{MOVED}]')};"
        if modifiers[0] == "init":
            return scoped(guard, locate, _initialise(rest[0], moved))
        if modifiers[0] in ("try_wait", "test_wait"):
            return scoped(guard, locate, self._wait(words, values[0], rest[0]))
        if modifiers[0] == "inval":
            absent = _search(_BLOCK, space, "$mk_skip")
            return scoped(guard, locate, absent, f"st.volatile.shared.u32 [{_WORDS}+{STATES}], 0;", moved)
        parts = [locate, _search(_BLOCK, space, "$mk_bad_barrier")]
        if "expect_tx" in words or "complete_tx" in words:
            parts.append(count_bytes(rest[0], "expect_tx" in words, space))
        if "noinc" in words or (name == "mbarrier" and modifiers[0].startswith("arrive")):
            parts.append(_arrive(words, rest[0] if rest and "expect_tx" not in words else "1", space))
        elif name == "cp":
            parts.append(_load_state(space, "$mk_bad_barrier"))
        return scoped(guard, *parts, moved, DELAY)

    def find(self, address: str, in_directory: bool = False) -> str:
        """Finds the mbarrier of a copy, which may be in another block."""
        block = "0" if in_directory else _BLOCK
        return f"{self._locate(address, True)}\n{_search(block, 'shared::cluster', '$mk_bad_barrier')}"

    def _locate(self, address: str, may_be_remote: bool, is_generic: bool = False) -> str:
        return f"""\
{self._checks.shared_range(address, 8, "8", may_be_remote, is_generic)}
@%mk_wild bra $mk_bad_address;
and.b32 {_KEY}, %mk_wanted, {OFFSET_MASK};
xor.b32 {_BLOCK}, %mk_wanted, {_KEY};
shr.u32 {_SLOT}, {_KEY}, 3;
rem.u32 {_SLOT}, {_SLOT}, {SLOTS};
mov.u32 %mk_r0, 0;"""

    def _wait(self, words: list[str], result: str, phase: str) -> str:
        """try_wait would suspend the thread for an unknown time, so the barrier is only tested.

        A barrier that is not initialised acts as a fresh one, unless the kernel's memory is poisoned.
        """
        kept = ".".join(word for word in words[2:-1] if not word.startswith("shared"))
        fresh = f"and.b32 %mk_r0, {phase}, 1;" if "parity" in words else "mov.u32 %mk_r0, 0;"
        return f"""\
{_search(_BLOCK, "shared::cta", "$mk_absent")}
{_load_state("shared::cta", "$mk_absent")}
mbarrier.test_wait{kept and "."}{kept}.shared::cta.b64 %mk_p3, [{MOVED}], {phase};
@!%mk_p3 bra $mk_tested;
{_NOTE_COMPLETION * self._has_remote_arrivals}
{DELAY}
bra $mk_tested;
$mk_absent:
ld.global.u32 %mk_r0, [{self._fill}];
setp.ne.u32 %mk_p0, %mk_r0, 0;
@%mk_p0 bra $mk_bad_barrier;
{fresh}
setp.ne.u32 %mk_p3, %mk_r0, 0;
$mk_tested:
{COUNT_POLL}
@%mk_p3 mov.u64 %mk_waited, 0;
@%mk_p3 add.u64 %mk_steps, %mk_steps, {STEPS_PER_WAIT};
not.pred %mk_is_polling, %mk_p3;
setp.gt.u64 %mk_stop, %mk_waited, %mk_limit;
@%mk_stop bra {GIVE_UP};
mov.pred {result}, %mk_p3;"""


_NEXT_SLOT = f"""\
add.u32 {_SLOT}, {_SLOT}, 1;
setp.eq.u32 %mk_p0, {_SLOT}, {SLOTS};
@%mk_p0 mov.u32 {_SLOT}, 0;
add.u32 %mk_r0, %mk_r0, 1;
setp.lt.u32 %mk_p0, %mk_r0, {SLOTS};
@%mk_p0 bra $mk_probe;"""
_FOUND = f"""\
$mk_found:
mad.lo.u32 {_WORDS}, {_SLOT}, 4, {_BLOCK};
mad.lo.u32 {MOVED}, {_SLOT}, 8, {_BLOCK};
add.u32 {MOVED}, {MOVED}, {MBARRIERS};"""
# From the state %mk_r1, in which no arrival is pending: whether its phase has completed, and the next state.
_HAS_COMPLETED = f"""\
bfe.u32 %mk_r2, %mk_r1, {_PARITY_BIT}, 1;
mbarrier.test_wait.parity.shared::cta.b64 %mk_p1, [{MOVED}], %mk_r2;"""
_NEXT_PHASE = f"""\
bfe.u32 %mk_r2, %mk_r1, {_COUNT_BITS}, {_COUNT_BITS};
or.b32 %mk_r3, %mk_r1, %mk_r2;
xor.b32 %mk_r3, %mk_r3, {2**_PARITY_BIT};"""
# Another block cannot test the barrier. It arrives only after a thread here has waited, which tells it.
_NOTE_COMPLETION = f"""\
ld.volatile.shared.u32 %mk_r1, [{_WORDS}+{STATES}];
and.b32 %mk_r2, %mk_r1, {_MOST_ARRIVALS};
setp.ne.u32 %mk_p0, %mk_r2, 0;
@%mk_p0 bra $mk_noted;
{_HAS_COMPLETED}
{_NEXT_PHASE}
@%mk_p1 atom.shared.cas.b32 %mk_r3, [{_WORDS}+{STATES}], %mk_r1, %mk_r3;
$mk_noted:"""


def _search(block: str, space: str, absent: str) -> str:
    return f"""\
$mk_probe:
.pragma "nounroll";
mad.lo.u32 %mk_r1, {_SLOT}, 4, {block};
ld.volatile.{space}.u32 %mk_r1, [%mk_r1+{KEYS}];
setp.eq.u32 %mk_p0, %mk_r1, {_KEY};
@%mk_p0 bra $mk_found;
{_NEXT_SLOT}
bra {absent};
{_FOUND}"""


def _load_state(space: str, invalid: str) -> str:
    return f"""\
ld.volatile.{space}.u32 %mk_r1, [{_WORDS}+{STATES}];
setp.lt.u32 %mk_p0, %mk_r1, {_IS_VALID};
@%mk_p0 bra {invalid};"""


def _initialise(count: str, statement: str) -> str:
    return f"""\
mov.u32 %mk_r4, {count};
sub.u32 %mk_r1, %mk_r4, 1;
setp.ge.u32 %mk_p0, %mk_r1, {2**20 - 1};
@%mk_p0 bra $mk_bad_barrier;
setp.gt.u32 %mk_p0, %mk_r4, {_MOST_ARRIVALS};
@%mk_p0 bra $mk_unsupported;
$mk_probe:
.pragma "nounroll";
shl.b32 %mk_r1, {_SLOT}, 2;
atom.shared::cluster.cas.b32 %mk_r1, [%mk_r1+{KEYS}], 0, {_KEY};
setp.eq.u32 %mk_p0, %mk_r1, 0;
setp.eq.or.u32 %mk_p0, %mk_r1, {_KEY}, %mk_p0;
@%mk_p0 bra $mk_found;
{_NEXT_SLOT}
bra $mk_unsupported;
{_FOUND}
{statement}
st.volatile.shared.u32 [{_WORDS}+{KEYS}], {_KEY};
st.volatile.shared.u32 [{_WORDS}+{BALANCES}], 0;
mad.lo.u32 %mk_r4, %mk_r4, {2**_COUNT_BITS + 1}, {_IS_VALID};
fence.acq_rel.cta;
st.volatile.shared.u32 [{_WORDS}+{STATES}], %mk_r4;"""


def _arrive(words: list[str], count: str, space: str) -> str:
    """Takes the arrivals off the state. If none is pending, the hardware must have begun the next phase.

    It may only be lagging behind another thread's arrival. But if it is waiting for bytes, it would fault.
    """
    test = _HAS_COMPLETED
    if space == "shared::cluster":
        test = f"""\
not.pred %mk_p1, %mk_p2;
setp.ne.u32 %mk_p0, {_BLOCK}, %mk_base;
@%mk_p0 or.b32 %mk_r3, %mk_r3, {_RAN_AHEAD};
@%mk_p0 bra $mk_known;
{test}
$mk_known:"""
    return f"""\
mov.u32 %mk_r4, {count};
$mk_retry:
{_load_state(space, "$mk_bad_barrier")}
mov.u32 %mk_r3, %mk_r1;
and.b32 %mk_r2, %mk_r1, {_MOST_ARRIVALS};
setp.ne.u32 %mk_p0, %mk_r2, 0;
@%mk_p0 bra $mk_is_open;
and.b32 %mk_r2, %mk_r1, {_COUNTS_BYTES};
setp.ne.u32 %mk_p2, %mk_r2, 0;
{_NEXT_PHASE}
{test}
@%mk_p1 bra $mk_is_open;
ld.volatile.{space}.u32 %mk_r2, [{_WORDS}+{STATES}];
setp.eq.and.u32 %mk_p0, %mk_r2, %mk_r1, %mk_p2;
@%mk_p0 bra $mk_bad_barrier;
{COUNT_POLL}
{IS_STOPPED}
setp.gt.or.u64 %mk_stop, %mk_waited, %mk_limit, %mk_stop;
@%mk_stop bra {GIVE_UP};
bra $mk_retry;
$mk_is_open:
and.b32 %mk_r2, %mk_r3, {_MOST_ARRIVALS};
setp.{"ge" if "noComplete" in words else "gt"}.u32 %mk_p0, %mk_r4, %mk_r2;
setp.eq.or.u32 %mk_p0, %mk_r4, 0, %mk_p0;
@%mk_p0 bra $mk_bad_barrier;
mad.lo.s32 %mk_r3, %mk_r4, {-1 - 2**_COUNT_BITS * ("arrive_drop" in words)}, %mk_r3;
atom.{space}.cas.b32 %mk_r3, [{_WORDS}+{STATES}], %mk_r1, %mk_r3;
setp.ne.u32 %mk_p0, %mk_r3, %mk_r1;
@%mk_p0 bra $mk_retry;"""


def count_bytes(count: str, is_expected: bool, space: str = "shared::cluster") -> str:
    """Adds bytes that are expected, or takes off those that will arrive, at the mbarrier that was found."""
    return f"""\
{_load_state(space, "$mk_bad_barrier")}
atom.{space}.or.b32 %mk_r1, [{_WORDS}+{STATES}], {_COUNTS_BYTES};
setp.ge.u32 %mk_p0, %mk_r1, {_RAN_AHEAD};
mov.u32 %mk_r2, {count};
setp.ge.or.u32 %mk_p0, %mk_r2, {2**20}, %mk_p0;
@%mk_p0 bra $mk_bad_barrier;
mul.lo.s32 %mk_r2, %mk_r2, {1 if is_expected else -1};
atom.{space}.add.u32 %mk_r1, [{_WORDS}+{BALANCES}], %mk_r2;
add.s32 %mk_r1, %mk_r1, %mk_r2;
abs.s32 %mk_r1, %mk_r1;
setp.gt.u32 %mk_p0, %mk_r1, {_MOST_BYTES};
@%mk_p0 bra $mk_bad_barrier;"""


def count_multicast(count: str, mask: str) -> str:
    """Takes the bytes off in each block of the 16-bit mask."""
    return f"""\
cvt.u32.u16 %mk_r5, {mask};
shr.u32 %mk_r6, %mk_r5, %mk_ranks;
setp.ne.u32 %mk_p0, %mk_r6, 0;
setp.eq.or.u32 %mk_p0, %mk_r5, 0, %mk_p0;
@%mk_p0 bra $mk_bad_address;
$mk_next_block:
bfind.u32 %mk_r6, %mk_r5;
bfi.b32 %mk_r5, 0, %mk_r5, %mk_r6, 1;
shl.b32 %mk_r6, %mk_r6, {RANK_SHIFT};
mad.lo.u32 {_WORDS}, {_SLOT}, 4, %mk_r6;
{count_bytes(count, False)}
setp.ne.u32 %mk_p0, %mk_r5, 0;
@%mk_p0 bra $mk_next_block;"""
