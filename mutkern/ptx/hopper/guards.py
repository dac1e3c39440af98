"""Chooses the guard for each instruction of a function."""

from mutkern.ptx.addresses import AddressChecks
from mutkern.ptx.hopper import barriers, block, layout, wgmma
from mutkern.ptx.hopper.copies import Copies
from mutkern.ptx.hopper.mbarriers import Mbarriers
from mutkern.ptx.syntax import Function, Module, PtxError, split_instruction

# Threads may have parted or stopped after one of these, or after a label.
_BRANCHES = ("bra", "brx", "call", "ret", "exit", "trap")


class Guards:
    """Rewrites one function, statement by statement. `fill` is the address of the fill word."""

    def __init__(self, module: Module, checks: AddressChecks, fill: str) -> None:
        ptx = module.text
        if layout.uses_reserved_memory(ptx):
            raise PtxError("mutkern cannot guard a Hopper kernel that has tiles of more than 32 threads")
        self._checks, self._mbarriers = checks, Mbarriers(checks, ptx, fill)
        self._copies = Copies(checks, self._mbarriers, ptx)
        entries = [function for function in module.functions if function.is_entry]
        self._keeps_setmaxnreg = any(map(wgmma.needs_setmaxnreg, entries))
        self._pairs_cluster_barriers = not any(map(_is_helper_with_cluster_barrier, module.functions))
        self._has_warpgroup_met = False

    def note_label(self) -> None:
        self._has_warpgroup_met = False

    def with_guard(self, statement: str) -> list[str]:
        """Returns what replaces an instruction."""
        guard, opcode, operands = split_instruction(statement)
        name = opcode.partition(".")[0]
        if name == "wgmma" and ".wait_group" not in opcode:
            meeting = [] if self._has_warpgroup_met else barriers.warpgroup(guard)
            self._has_warpgroup_met = not guard
            own = wgmma.with_checks(guard, opcode, operands) if ".mma_async" in opcode else [statement]
            # No product may be in flight where a thread can stop.
            return [*meeting, *own, *["wgmma.wait_group.sync.aligned 0;"] * (".commit_group" in opcode)]
        replacement = self._replacement(statement, guard, opcode, operands)
        self._has_warpgroup_met &= replacement is None and name not in _BRANCHES
        return self._checks.with_check(statement) if replacement is None else replacement

    def _replacement(self, statement: str, guard: str, opcode: str, operands: str) -> list[str] | None:
        name, *modifiers = words = opcode.split(".")
        if "mbarrier" in words and "[" in operands:
            return self._mbarriers.guarded(guard, opcode, operands)
        if "prefetch" in words and ("bulk" in words or "tensormap" in words):
            return []  # it changes no result, but can fault
        if name == "cp" and "bulk" in words and "[" in operands:
            return self._copies.bulk(guard, opcode, operands)
        if name in ("st", "red") and "async" in words:
            return self._copies.store(guard, opcode, operands)
        if "[" in operands and (name == "tensormap" or "tensormap::generic" in words):
            return self._copies.on_tensor_map(guard, opcode, operands)
        if name == "nanosleep":
            return block.sleep(guard, operands)
        if name == "setmaxnreg":
            return [*barriers.warpgroup(guard), statement] if self._keeps_setmaxnreg else []
        if name not in ("bar", "barrier") or "warp" in words:
            return None
        if "cluster" in words and self._pairs_cluster_barriers:
            return barriers.cluster(guard, opcode)
        if len(values := block.split_operands(operands)) == 2 and "red" not in modifiers:
            return barriers.named(guard, "sync" in words, *values)
        return [statement, block.DELAY]


def _is_helper_with_cluster_barrier(function: Function) -> bool:
    return not function.is_entry and "barrier.cluster" in function.text
