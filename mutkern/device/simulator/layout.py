"""The table layouts and codes that the decoder, the handlers and the scheduler share."""

# Columns of the instruction table. The operands follow: a register's byte offset, or a value.
KIND, HANDLER, GUARD, GUARD_FLIP, EXTRA, SHUFFLE_MODE, SHUFFLED_REGISTER, OPERANDS = range(8)
NO_REGISTER = -1

# Kinds of row. EXTRA holds a branch's target, or the register with a warp instruction's member mask.
PLAIN, BRANCH, EXIT, BARRIER, WARP_BARRIER, WARP_EXCHANGE, GLOBAL_LOAD = range(7)
# EXTRA holds the size of a copy in bytes, or the number of groups that a wait leaves pending.
ASYNC_COPY, ASYNC_COMMIT, ASYNC_WAIT = range(7, 10)
# HELD_STORE appears only in a kernel whose blocks may pass data to each other.
HELD_STORE, FENCE = range(10, 12)
# The scheduler puts the warp's time in the register TIME before it calls the handler.
READS_TIME = 12
# A load or atomic with which a thread may wait for another. EXTRA holds the register of its address.
POLL, SHARED_POLL = 13, 14

# How a handler, a warp or a whole launch ended.
OK, ILLEGAL_ADDRESS, MISALIGNED, TRAPPED, STEP_LIMIT, DEADLOCK, SPLIT_EXCHANGE, TOO_LONG = range(8)
ILLEGAL_INSTRUCTION, BARRIER_DEADLOCK, WAITS_FOR_BLOCKS = range(8, 11)

# A register holds 32 lanes of 4 bytes, or of 8 in two such slots. A predicate uses one word, a bit a lane.
SLOT_BYTES, SLOT_WORDS = 128, 32
# The first slots of a warp's registers. The scheduler sets them for each block.
SPECIAL_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    "%laneid",
    "%warpid",
    "%dynamic_smem_size",
    "all lanes",  # the usual member mask
)
# Internal registers follow. In these, a cp.async or a held store leaves its data for the scheduler.
PENDING_ADDRESS = len(SPECIAL_REGISTERS)
PENDING_DATA = PENDING_ADDRESS + 1
# The values of the lanes that wait at a different shuffle from the one that is running. Otherwise zero.
SHUFFLE_INPUT = PENDING_DATA + 4
CARRY = SHUFFLE_INPUT + 1  # the flag that add.cc sets, and addc reads
# The operands of the barrier at which a warp waits; see `barriers`.
BARRIER_NAME, BARRIER_THREADS, BARRIER_ONLY_ARRIVES, BARRIER_VOTES = range(CARRY + 1, CARRY + 5)
BARRIER_NAMES = 16
TIME = BARRIER_VOTES + 1  # 64 bits wide
FIRST_FREE_SLOT = TIME + 2

# An address is region << REGION_BITS plus a signed offset. Region 0 is empty, so null pointers crash.
REGION_BITS = 40
SHARED, LOCAL, PARAMETERS, MODULE, FIRST_BUFFER = range(1, 6)
MAX_REGIONS = 256
# Columns of the region table. Offsets from LOW to HIGH can be reached; outside BEGIN to END they are stray.
HOST, LOW, HIGH, BEGIN, END, LANE_STRIDE, FLAGS = range(7)
REGION_COLUMNS = 8
ACCESS_LOG = 7  # in region 0, the address of the log if there is one
STRAY_READ, STRAY_WRITE, WRITTEN = 1, 2, 4
# From sm_80 on, a block's shared memory starts with this much for the system.
RESERVED_SHARED_BYTES = 1024
# The barrier of a cooperative grid lies at this offset in the parameters' region, past any parameter.
GRID_BARRIER, GRID_BARRIER_BYTES = 2**15, 8
