"""Barriers among warps, which must not deadlock when some of those have stopped.

The hardware releases a barrier of the whole block or cluster when the missing threads exit, but not one with
a count. So those are counted in software, where a wait can end. Before wgmma, the warps of a warpgroup meet
in the same way, so that either all four execute it or none does.
"""

from mutkern.ptx.hopper.block import COUNT_POLL, DELAY, GIVE_UP, IS_STOPPED, STEPS_PER_WAIT, scoped
from mutkern.ptx.hopper.layout import NAMED_BARRIERS, WARPGROUPS

# A barrier's word has the threads that have arrived, a bit that says it was abandoned, and its generation.
_ARRIVED, _ABANDONED, _GENERATION = 0x7FFF, 0x8000, 0x10000


def named(guard: str, waits: bool, number: str, threads: str) -> list[str]:
    checks = f"""\
mov.u32 %mk_r0, {number};
mov.u32 %mk_r1, {threads};
and.b32 %mk_r2, %mk_r1, 31;
setp.ne.u32 %mk_p0, %mk_r2, 0;
setp.gt.or.u32 %mk_p0, %mk_r0, 15, %mk_p0;
sub.u32 %mk_r2, %mk_r1, 1;
setp.ge.or.u32 %mk_p0, %mk_r2, 1024, %mk_p0;
@%mk_p0 bra $mk_bad_barrier;
mad.lo.u32 %mk_r0, %mk_r0, 4, %mk_base;
add.u32 %mk_r0, %mk_r0, {NAMED_BARRIERS};
fence.acq_rel.cta;
vote.sync.ballot.b32 %mk_r2, 1, -1;"""
    return scoped(guard, checks, _meet(waits), "fence.acq_rel.cta;", DELAY)


def warpgroup(guard: str) -> list[str]:
    checks = f"""\
vote.sync.ballot.b32 %mk_r2, 1, -1;
setp.ne.u32 %mk_p0, %mk_r2, -1;
@%mk_p0 bra $mk_bad_warpgroup;
shr.u32 %mk_r0, %mk_thread, 7;
mad.lo.u32 %mk_r0, %mk_r0, 4, %mk_base;
add.u32 %mk_r0, %mk_r0, {WARPGROUPS};
mov.u32 %mk_r1, 128;"""
    return scoped(guard, checks, _meet(True))


def _meet(waits: bool) -> str:
    """The first of the lanes %mk_r2 arrives at the word %mk_r0, which %mk_r1 threads complete.

    A warp that gives up marks the word. That fails if the barrier has completed, so all warps decide alike.
    """
    wait = f"""\
setp.ge.u32 %mk_p0, %mk_r5, %mk_r1;
@%mk_p0 bra $mk_met;
$mk_poll_again:
ld.volatile.shared.u32 %mk_r4, [%mk_r0];
xor.b32 %mk_r5, %mk_r4, %mk_r3;
setp.ge.u32 %mk_p0, %mk_r5, {_GENERATION};
@%mk_p0 bra $mk_met;
{COUNT_POLL}
{IS_STOPPED}
setp.gt.or.u64 %mk_stop, %mk_waited, %mk_limit, %mk_stop;
@!%mk_stop bra $mk_poll_again;
or.b32 %mk_r5, %mk_r4, {_ABANDONED};
atom.shared.cas.b32 %mk_r5, [%mk_r0], %mk_r4, %mk_r5;
setp.eq.u32 %mk_p1, %mk_r5, %mk_r4;
@!%mk_p1 bra $mk_poll_again;"""
    return f"""\
mov.pred %mk_p1, 0;
mov.u32 %mk_r3, %lanemask_lt;
and.b32 %mk_r3, %mk_r3, %mk_r2;
setp.ne.u32 %mk_p0, %mk_r3, 0;
@%mk_p0 bra $mk_met;
$mk_retry:
ld.volatile.shared.u32 %mk_r3, [%mk_r0];
and.b32 %mk_r4, %mk_r3, {_ABANDONED};
setp.ne.u32 %mk_p1, %mk_r4, 0;
@%mk_p1 bra $mk_met;
add.u32 %mk_r4, %mk_r3, 32;
and.b32 %mk_r5, %mk_r4, {_ARRIVED};
setp.ge.u32 %mk_p0, %mk_r5, %mk_r1;
@%mk_p0 sub.u32 %mk_r4, %mk_r4, %mk_r5;
@%mk_p0 add.u32 %mk_r4, %mk_r4, {_GENERATION};
atom.shared.cas.b32 %mk_r4, [%mk_r0], %mk_r3, %mk_r4;
setp.ne.u32 %mk_p0, %mk_r4, %mk_r3;
@%mk_p0 bra $mk_retry;
{wait * waits}
$mk_met:
mov.u64 %mk_waited, 0;
add.u64 %mk_steps, %mk_steps, {STEPS_PER_WAIT};
vote.sync.any.pred %mk_p1, %mk_p1, -1;
@%mk_p1 bra {GIVE_UP};"""


def cluster(guard: str, opcode: str) -> list[str]:
    """A thread must arrive and wait in turn. `.aligned` is dropped, since lanes may have stopped."""
    arrives = ".arrive" in opcode
    check = f"@{'' if arrives else '!'}%mk_has_arrived bra $mk_bad_barrier;"
    note = f"mov.pred %mk_has_arrived, {int(arrives)};"
    return scoped(guard, check, f"{opcode.replace('.aligned', '')};", note, DELAY * (not arrives))
