"""How PTX, CUDA, CUTLASS, ThunderKittens, DeepGEMM and Gluon spell Hopper's asynchronous operations."""

import functools
import re

WAIT, ARRIVE, EXPECT, INIT = "barrier-wait", "barrier-arrive", "barrier-expect", "barrier-init"
LOAD, STORE, MMA = "bulk-load", "bulk-store", "warpgroup-mma"
GROUP_WAIT, COMMIT, FENCE = "group-wait", "group-commit", "async-fence"
CLUSTER_SYNC, GRID_WAIT = "cluster-sync", "grid-wait"
# If a warp left out one of these, the others would wait in hardware, where no step limit can end it.
REGISTERS, SPLIT_BARRIER = "registers", "split-barrier"

_BARRIER = r"(bar|full|empty|sem|ready)"
# A call's name is matched in lower case, with `.` for `::` and `->`, and with nothing that was in brackets.
_CALLS = {
    "": r".*(prefetch|fence_operand|fence_frag|_desc|descriptor|get_barrier)\w*",
    REGISTERS: r".*(setmaxnreg\w*|reg_(de)?alloc|(crease|producer|consumer)_registers)",
    SPLIT_BARRIER: r".*(named_?barrier\w*[._]arrive|cluster_(arrive|wait)(_relaxed)?|(arrive|wait)_aligned"
    r"|cluster\.barrier_(arrive|wait)|bar_arrive)|cluster\.(arrive|wait)",
    CLUSTER_SYNC: r".*(cluster_?sync\w*|cluster\w*\.(sync|barrier)|sync_cluster)",
    GRID_WAIT: r".*(griddependencysynchronize|wait_on_dependent_grids|gdc_wait|griddep\w*wait"
    r"|pdl[._]?(wait|sync)\w*)",
    GROUP_WAIT: r".*((warpgroup|wgmma)_(mma_)?wait\w*|mma_async_wait"
    r"|store_(async_)?(read_)?wait|bulk_wait\w*)",
    COMMIT: r".*((warpgroup|wgmma|mma|store|bulk)_commit\w*|tma_store_arrive)",
    FENCE: r".*(fence_(view_)?(proxy|async)\w*|(proxy|async|store|mma)_fence|fence_m?barrier_init\w*"
    r"|(warpgroup|wgmma)_arrive)",
    EXPECT: r".*(expect_(tx|bytes|transaction)\w*|arrive_tx|(tma|cluster|mbarrier)\.expect)",
    INIT: rf".*(init_(semaphore|m?bar\w*)|(mbar|barrier)_init|{_BARRIER}\w*\.init)",
    WAIT: r".*(consumer_wait|producer_(acquire|tail)|wait_(parity|m?bar\w*)"
    rf"|(mbar|barrier)_(try_|test_)?wait\w*|{_BARRIER}\w*\.(try_|test_|arrive_and_)?wait)"
    r"|((kittens|warp|warpgroup|tma\.cluster)\.)*wait",
    ARRIVE: r".*(consumer_release|producer_commit|(mbar|barrier)_arrive\w*|arrive_m?bar\w*"
    rf"|{_BARRIER}\w*\.arrive)|((kittens|warp|warpgroup|tma\.cluster)\.)*arrive",
    STORE: r".*(tma_(store|reduce)\w*(\.copy)?|tma\.(cluster\.)?(store\w*_async|async_(store|atomic_\w+))"
    r"|(bulk|async_copy)\w*_shared_to_global)",
    LOAD: r".*(tma_(load|copy)\w*(\.copy)?|tma\w*\.(cluster\.)?(copy|load_async|async_load)"
    r"|(bulk|tma\.async_copy)\w*_global_to_shared|cp_async_bulk(_tensor)?)",
    MMA: r"(.*\.)?(wgmma\w*|warpgroup_mma|warpgroup\.mma?(_\w+)?)",
}
_INSTRUCTIONS = {
    REGISTERS: r"setmaxnreg",
    CLUSTER_SYNC: r"barrier\.cluster\.arrive.*barrier\.cluster\.wait",
    SPLIT_BARRIER: r"barrier\.cluster\.|\bbar(rier)?(\.cta)?\.arrive",
    GRID_WAIT: r"griddepcontrol\.wait",
    MMA: r"wgmma\.mma_async",
    GROUP_WAIT: r"(wgmma|bulk)\.wait_group",
    COMMIT: r"(wgmma|bulk)\.commit_group",
    WAIT: r"mbarrier\.(try|test)_wait",
    STORE: r"async\.bulk\S*\.global\.shared",
    LOAD: r"async\.bulk\S*\.shared\S*\.(global|shared)",
    EXPECT: r"mbarrier\.(arrive\.)?expect_tx",
    INIT: r"mbarrier\.init",
    ARRIVE: r"mbarrier\.arrive",
    FENCE: r"fence\.(proxy|mbarrier_init)|wgmma\.fence",
}
_NUMBER = r"\s*(%?\d+)\b"
# The operand that makes an operation's mistake, and where it stands in the instruction.
OPERANDS = {
    WAIT: ("phase", re.compile(rf"_wait\.parity[^\]]*\]\s*,{_NUMBER}")),
    EXPECT: ("byte-count", re.compile(rf"expect_tx[^\]]*\]\s*,{_NUMBER}")),
    INIT: ("arrival-count", re.compile(rf"mbarrier\.init[^\]]*\]\s*,{_NUMBER}")),
    GROUP_WAIT: ("pending-count", re.compile(rf"wait_group\S*{_NUMBER}")),
    MMA: (
        "accumulate-flag",
        re.compile(rf"(?:setp\.ne\.\w+\s+\w+\s*,|\}}\s*,\s*(?:\{{[^}}]*\}}|%\d+)\s*,\s*%\d+\s*,){_NUMBER}"),
    ),
}


@functools.cache
def operation_of_call(name: str) -> str:
    return next((kind for kind, names in _CALLS.items() if re.fullmatch(names, name)), "")


def operation_of_assembly(code: str) -> str:
    return next((kind for kind, names in _INSTRUCTIONS.items() if re.search(names, code, re.DOTALL)), "")
