"""The values that a thread reports in place of its step count. The largest of a launch counts."""

BAD_ADDRESS, TRAPPED, BAD_COPY, BAD_BARRIER, BAD_WARPGROUP = (2**64 - n for n in range(1, 6))
UNSUPPORTED = 2**64 - 6  # the guards cannot follow the kernel, which says nothing about it

CRASHES = {
    BAD_ADDRESS: "illegal or misaligned address",
    TRAPPED: "trap",
    BAD_COPY: "illegal size, coordinate or tensor map of a bulk copy",
    BAD_BARRIER: "illegal use of a barrier",
    BAD_WARPGROUP: "wgmma in an incomplete warp",
}
