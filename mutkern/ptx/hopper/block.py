"""How a guarded block starts, waits, stops and ends.

A thread that crashes or waits too long sets STOPPED in every block of its cluster, and exits. Every loop and
every wait looks at that flag. The last thread of a block stays until its copies have landed and the other
blocks of its cluster have ended, so nothing ever addresses a block that is gone.
"""

import re

from mutkern.ptx import outcomes
from mutkern.ptx.hopper import layout
from mutkern.ptx.hopper.layout import BLOCKS_ENDED, RANK_SHIFT, STOPPED, THREADS_ENDED

# A failed look at a barrier takes about as long as this many steps. If warps are delayed, it counts for less.
_STEPS_PER_POLL, _STEPS_PER_DELAYED_POLL = 32, 4
_LONGEST_BACKOFF_NS = 100
# A pipeline meets its barriers too often for the usual delays, and a copy takes only microseconds.
_DELAY_SHIFT = 5
# In this time, a block's share of the memory's bandwidth fills its shared memory twice.
_DRAIN_CYCLES, _STOPPED_DRAIN_CYCLES = 40_000, 400_000

DELAY = "@%mk_delayed nanosleep.u32 %mk_pause;"
LEAVE, GIVE_UP, STOP = "$mk_leave", "$mk_give_up", "$mk_stop_block"
IS_STOPPED = f"""\
ld.volatile.shared.u32 %mk_flag, [%mk_base+{STOPPED}];
setp.ne.u32 %mk_stop, %mk_flag, 0;"""
# Only the longest wait of a thread counts, since the sum would depend on the schedule.
COUNT_POLL = """\
add.u64 %mk_waited, %mk_waited, %mk_poll;
max.u64 %mk_longest, %mk_longest, %mk_waited;"""

COUNT_LONGEST_WAIT = "max.u64 %mk_steps, %mk_steps, %mk_longest;"
# A wait that has ended counts as a few steps, so that a loop of waits cannot go on for ever.
STEPS_PER_WAIT = 8

_CRASH_LABELS = {
    "$mk_bad_address": outcomes.BAD_ADDRESS,
    "$mk_bad_copy": outcomes.BAD_COPY,
    "$mk_bad_barrier": outcomes.BAD_BARRIER,
    "$mk_bad_warpgroup": outcomes.BAD_WARPGROUP,
    "$mk_unsupported": outcomes.UNSUPPORTED,
    "$mk_trap": outcomes.TRAPPED,
}


def split_operands(operands: str) -> list[str]:
    """Splits at the commas that are outside brackets and braces."""
    return [found.strip() for found in re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+", operands)]


def scoped(guard: str, *parts: str) -> list[str]:
    """Statements with labels of their own, which run only if the predicate `guard` holds."""
    skip = [f"@{guard[1:] if guard[0] == '!' else '!' + guard} bra $mk_skip;"] if guard else []
    return ["{", *skip, *filter(None, "\n".join(parts).splitlines()), "$mk_skip:", "}"]


def registers(delays: str) -> list[str]:
    """Declares and sets what every function needs. `delays` is the address of the warps' delays."""
    return f"""\
.reg .b32 %mk_flag, %mk_pause, %mk_ranks, %mk_r<20>, %mk_map<16>;
.reg .b64 %mk_waited, %mk_longest, %mk_poll, %mk_w<10>;
.reg .pred %mk_p<4>, %mk_is_polling, %mk_has_arrived;
mov.u64 %mk_waited, 0;
mov.u64 %mk_longest, 0;
mov.pred %mk_is_polling, 0;
mov.pred %mk_has_arrived, 0;
mov.u32 %mk_ranks, %cluster_nctarank;
shr.u32 %mk_pause, %mk_delay, {_DELAY_SHIFT};
ld.global.v2.u32 {{%mk_r0, %mk_r1}}, [{delays}];
or.b32 %mk_r0, %mk_r0, %mk_r1;
setp.ne.u32 %mk_p0, %mk_r0, 0;
selp.b64 %mk_poll, {_STEPS_PER_DELAYED_POLL}, {_STEPS_PER_POLL}, %mk_p0;""".splitlines()


def start(has_stopped: str) -> list[str]:
    """Clears the guards' state, and waits until all blocks of the cluster have done so.

    If the launch has already stopped, as the word at `has_stopped` says, the cluster ends as a whole.
    """
    return f"""\
shl.b32 %mk_r0, %mk_thread, 2;
$mk_clear:
.pragma "nounroll";
setp.ge.u32 %mk_p0, %mk_r0, {layout.END};
@%mk_p0 bra $mk_cleared;
mov.u32 %mk_r1, 0;
setp.eq.u32 %mk_p0, %mk_r0, {STOPPED};
@%mk_p0 ld.volatile.global.u32 %mk_r1, [{has_stopped}];
add.u32 %mk_r2, %mk_r0, %mk_base;
st.volatile.shared.u32 [%mk_r2], %mk_r1;
mad.lo.u32 %mk_r0, %mk_threads, 4, %mk_r0;
bra $mk_clear;
$mk_cleared:
fence.proxy.async;
barrier.sync 0;
setp.eq.u32 %mk_p0, %mk_ranks, 1;
@%mk_p0 bra $mk_started;
barrier.cluster.arrive;
barrier.cluster.wait;
$mk_started:
mov.u32 %mk_r0, 0;
ld.volatile.shared::cluster.u32 %mk_flag, [%mk_r0+{STOPPED}];
setp.ne.u32 %mk_stop, %mk_flag, 0;
@%mk_stop bra {STOP};
{DELAY}""".splitlines()


def count_steps(length: int) -> list[str]:
    """For the branch that closes a loop. A loop that polls an mbarrier is counted as a wait instead."""
    return f"""\
@!%mk_is_polling add.u64 %mk_steps, %mk_steps, {length};
mov.pred %mk_is_polling, 0;
{IS_STOPPED}
setp.gt.or.u64 %mk_stop, %mk_steps, %mk_limit, %mk_stop;
@%mk_stop bra {GIVE_UP};""".splitlines()


def sleep(guard: str, nanoseconds: str) -> list[str]:
    """A thread that backs off between polls would reach the limit only after minutes, so it sleeps less."""
    return scoped(
        guard,
        f"""\
mov.u32 %mk_r0, {nanoseconds};
setp.ne.u64 %mk_p0, %mk_waited, 0;
@%mk_p0 min.u32 %mk_r0, %mk_r0, {_LONGEST_BACKOFF_NS};
nanosleep.u32 %mk_r0;""",
    )


def ending(report: list[str], has_stopped: str, ptx: str) -> list[str]:
    """The code that all ways out of a kernel lead to. `report` reports %mk_steps."""
    crashes = (
        f"{label}:\nmov.u64 %mk_w0, {code:#x};\nbra $mk_crash;" for label, code in _CRASH_LABELS.items()
    )
    has_copies = ".async.bulk" in ptx
    drain = f"selp.b64 %mk_w0, {_STOPPED_DRAIN_CYCLES}, {_DRAIN_CYCLES * has_copies}, %mk_stop;"
    parts = (
        *crashes,
        # What goes wrong after the block has stopped may be due to the threads that have left.
        f"$mk_crash:\n{IS_STOPPED}\n@!%mk_stop mov.u64 %mk_steps, %mk_w0;",
        f"{GIVE_UP}:\nst.volatile.global.u32 [{has_stopped}], 1;",
        f"{STOP}:",
        *_in_each_block(f"st.volatile.shared::cluster.u32 [%mk_r1+{STOPPED}], 1;"),
        f"{LEAVE}:\n{COUNT_LONGEST_WAIT}",
        *report,
        "cp.async.bulk.commit_group;\ncp.async.bulk.wait_group 0;" * ("bulk_group" in ptx),
        f"""\
setp.gt.u32 %mk_p1, %mk_ranks, 1;
@%mk_p1 fence.acq_rel.cluster;
atom.shared.add.u32 %mk_r0, [%mk_base+{THREADS_ENDED}], 1;
add.u32 %mk_r0, %mk_r0, 1;
setp.ne.u32 %mk_p0, %mk_r0, %mk_threads;
@%mk_p0 exit;
{IS_STOPPED}
{drain}""",
        *_pause(),
        "@!%mk_p1 exit;\n@%mk_has_arrived barrier.cluster.wait;",
        *_in_each_block(f"atom.shared::cluster.add.u32 %mk_r2, [%mk_r1+{BLOCKS_ENDED}], 1;"),
        # It takes part in the cluster's barriers, at which the other blocks may still wait.
        f"""\
$mk_linger:
barrier.cluster.arrive;
barrier.cluster.wait;
ld.volatile.shared.u32 %mk_r0, [%mk_base+{BLOCKS_ENDED}];
setp.lt.u32 %mk_p0, %mk_r0, %mk_ranks;
@%mk_p0 bra $mk_linger;""",
        "exit;",
    )
    return [line for part in parts for line in part.splitlines()]


def _in_each_block(statement: str) -> list[str]:
    """Runs a statement with %mk_r1 at the start of each block's shared memory."""
    return scoped(
        "",
        f"""\
mov.u32 %mk_r0, 0;
$mk_next:
.pragma "nounroll";
shl.b32 %mk_r1, %mk_r0, {RANK_SHIFT};
{statement}
add.u32 %mk_r0, %mk_r0, 1;
setp.lt.u32 %mk_p0, %mk_r0, %mk_ranks;
@%mk_p0 bra $mk_next;""",
    )


def _pause() -> list[str]:
    """Waits for %mk_w0 cycles."""
    return scoped(
        "",
        """\
mov.u64 %mk_w1, %clock64;
$mk_next:
mov.u64 %mk_w2, %clock64;
sub.u64 %mk_w2, %mk_w2, %mk_w1;
setp.ge.u64 %mk_p0, %mk_w2, %mk_w0;
@%mk_p0 bra $mk_skip;
nanosleep.u32 1000;
bra $mk_next;""",
    )
