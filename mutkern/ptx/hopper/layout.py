"""Which kernels get the guards, and where those keep their state.

A GPU reserves the first KiB of each block's shared memory, and only cooperative groups use it. A shared
address has the block's rank in its cluster in the top byte.
"""

import re

RANK_SHIFT = 24
OFFSET_MASK = 2**RANK_SHIFT - 1

STOPPED = 0  # set once a thread of the cluster has crashed or given up
THREADS_ENDED = 4
BLOCKS_ENDED = 8
NAMED_BARRIERS = 16  # a word for each of 16
WARPGROUPS = 80  # a word for each of 8
SLOTS = 42  # each holds an mbarrier, and has an item in these four arrays
MBARRIERS = 112
KEYS = MBARRIERS + 8 * SLOTS  # the offset at which the kernel believes that the mbarrier is
STATES = KEYS + 4 * SLOTS
BALANCES = STATES + 4 * SLOTS  # the bytes that were expected, less those of the copies that were started
END = 960  # a stray access below this is moved here

_ASYNCHRONOUS = re.compile(r"\b(mbarrier|wgmma|setmaxnreg|tensormap)\.|\.async\.bulk\b")
_IN_CLUSTERS = re.compile(r"\bmapa\.|\bbarrier\.cluster\b|\bshared::cluster\b")


def is_guarded(ptx: str) -> bool:
    """Whether a module is for sm_90, and uses anything that needs the guards."""
    if not re.search(r"\.target\s+sm_90", ptx):
        return False
    return bool(_ASYNCHRONOUS.search(ptx) or (_IN_CLUSTERS.search(ptx) and not uses_reserved_memory(ptx)))


def uses_reserved_memory(ptx: str) -> bool:
    return "%reserved_smem" in ptx
