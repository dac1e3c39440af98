import triton
import triton.language as tl


@triton.jit(do_not_specialize=["d"])
def step(state, slots, x, d, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    columns = tl.arange(0, BLOCK)
    inside = columns < d
    old = tl.load(state + slot * d + columns, mask=inside)
    new = tl.load(x + row * d + columns, mask=inside)
    tl.store(state + slot * d + columns, 0.5 * old + new, mask=inside)


def kernel(state, slots, x):
    step[(len(x),)](state, slots, x, x.shape[1], BLOCK=32)
    return state
