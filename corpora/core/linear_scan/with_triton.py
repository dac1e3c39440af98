import torch
import triton
import triton.language as tl

BLOCK_T = 16
BLOCK_D = 32


@triton.jit
def compose(earlier_gain, earlier_shift, gain, shift):
    return earlier_gain * gain, earlier_shift * gain + shift


@triton.jit(do_not_specialize=["T", "D"], do_not_specialize_on_alignment=["a", "b", "initial_state"])
def linear_scan(a, b, initial_state, h, final_state, T, D, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr):
    channels = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)
    batch = tl.program_id(1)
    steps = tl.arange(0, BLOCK_T)[:, None]
    in_width = channels < D

    carry = tl.load(initial_state + batch * D + channels, mask=in_width, other=0.0)
    for start in range(0, T, BLOCK_T):
        times = start + steps
        cells = (batch * T + times) * D + channels[None, :]
        mask = (times < T) & in_width[None, :]
        # Steps past the end are the identity, so a tile's last row is always the state to carry.
        decays = tl.load(a + cells, mask=mask, other=1.0)
        inputs = tl.load(b + cells, mask=mask, other=0.0)
        gains, shifts = tl.associative_scan((decays, inputs), axis=0, combine_fn=compose)
        states = gains * carry[None, :] + shifts
        tl.store(h + cells, states, mask=mask)
        carry = tl.sum(tl.where(steps == BLOCK_T - 1, states, 0.0), axis=0)
    tl.store(final_state + batch * D + channels, carry, mask=in_width)


def kernel(a, b, initial_state):
    B, T, D = a.shape
    a, b, initial_state = a.contiguous(), b.contiguous(), initial_state.contiguous()
    h = torch.empty_like(a)
    final_state = torch.empty_like(initial_state)
    grid = (triton.cdiv(D, BLOCK_D), B)
    linear_scan[grid](
        a, b, initial_state, h, final_state, T, D, BLOCK_T=BLOCK_T, BLOCK_D=BLOCK_D, num_warps=2
    )
    return h, final_state
