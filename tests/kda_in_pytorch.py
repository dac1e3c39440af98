"""Right and wrong Kimi Delta Attention in plain PyTorch, written from the operator's contract alone.

`RIGHT` and `WRONG` map a name to `kernel(q, k, v, g, beta, initial_state) -> (o, final_state)`.
Each wrong kernel makes one mistake, which shows on some legal input. Some remember earlier calls.
"""

import math
from functools import partial

import torch
from torch.nn.functional import normalize, pad

INPUTS = ("q", "k", "v", "g", "beta", "initial_state")


def same(x):
    return x


def read(state, x):
    return torch.einsum("bhkv,bhk->bhv", state, x)


def recurrent(q, k, v, g, beta, state, *, exp=torch.exp, read=read, keep=same, fault=None):
    """One token at a time. `keep` stores the state between tokens."""
    outputs = []
    for qt, kt, vt, gt, bt in zip(*(x.unbind(1) for x in (q, k, v, g, beta[..., None])), strict=True):
        decayed = exp(gt)[..., None] * state
        recalled = read(state if fault == "undecayed recall" else decayed, kt)
        update = bt * vt - recalled if fault == "beta on v" else bt * (vt - recalled)
        state = decayed + kt[..., None] * update[..., None, :]
        outputs.append(read(decayed if fault == "early output" else state, qt))
        state = keep(state)
    width = v.shape[-1] if fault == "scale by V" else q.shape[-1]
    return torch.stack(outputs, 1) * width**-0.5, state


def batched_matmul(q, k, v, g, beta, initial_state):
    B, T, H, K = q.shape
    q, k, v, decay, beta = (x.transpose(0, 1).reshape(T, B * H, 1, -1) for x in (q, k, v, g.exp(), beta))
    state, outputs = initial_state.flatten(0, 1), []
    for t in range(T):
        state = state * decay[t].mT
        state = torch.baddbmm(state, (beta[t] * k[t]).mT, v[t] - torch.bmm(k[t], state))
        outputs.append(torch.bmm(q[t] / math.sqrt(K), state))
    return torch.cat(outputs, 1).unflatten(0, (B, H)).transpose(1, 2), state.unflatten(0, (B, H))


def in_place(q, k, v, g, beta, initial_state, *, own=torch.clone, exp=torch.exp, steps=same):
    state, decay, o = own(initial_state), exp(g), v.new_empty(v.shape)
    for t in range(steps(q.shape[1])):
        key = k[:, t, :, :, None]
        state.mul_(decay[:, t, :, :, None])
        update = (v[:, t] - (state * key).sum(-2)).mul_(beta[:, t, :, None])
        state.addcmul_(key, update[:, :, None])
        o[:, t] = (state * q[:, t, :, :, None]).sum(-2)
    return o.mul_(q.shape[-1] ** -0.5), state


def value_first(q, k, v, g, beta, initial_state):
    state, outputs = initial_state.mT.contiguous(), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None].exp()
        error = v[:, t, :, :, None] - state @ k[:, t, :, :, None]
        state = state + beta[:, t, :, None, None] * error * k[:, t, :, None]
        outputs.append((state @ q[:, t, :, :, None]).squeeze(-1))
    return torch.stack(outputs, 1) / math.sqrt(q.shape[-1]), state.mT


def transition_matrix(q, k, v, g, beta, state):
    """S <- (I - beta k k') diag(exp g) S + beta k v'."""
    eye, outputs = torch.eye(k.shape[-1], dtype=k.dtype, device=k.device), []
    for t in range(q.shape[1]):
        write = beta[:, t, :, None, None] * k[:, t, :, :, None]
        transition = (eye - write * k[:, t, :, None]) * g[:, t, :, None].exp()
        state = transition @ state + write * v[:, t, :, None]
        outputs.append(read(state, q[:, t] * q.shape[-1] ** -0.5))
    return torch.stack(outputs, 1), state


def in_float64(*inputs):
    return tuple(x.float() for x in recurrent(*(x.double() for x in inputs)))


# Solvers of (I + a) x = b for a strictly lower triangular a.
def triangular(a, b):
    return torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True)


def substitution(a, b):
    x = b.clone()
    for i in range(1, a.shape[-1]):
        x[..., i, :] -= (a[..., i, :i, None] * x[..., :i, :]).sum(-2)
    return x


def inverse(a, b):
    return torch.linalg.inv(a + torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)) @ b


def series(a, b, doublings):
    """The first 2**doublings terms of the Neumann series, as (I - a)(I + a^2)(I + a^4)..."""
    x = b - a @ b
    for _ in range(doublings - 1):
        a = a @ a
        x = x + a @ x
    return x


# The matrix sum_d x[i,d] k[j,d] exp(G[i,d] - G[j,d]) for j <= i, and zero above the diagonal.
def masked(x, k, G):
    future = torch.ones(G.shape[-2], G.shape[-2], dtype=torch.bool, device=G.device).triu(1)
    gap = (G[..., :, None, :] - G[..., None, :, :]).masked_fill(future[..., None], -math.inf)
    return (x[..., :, None, :] * k[..., None, :, :] * gap.exp()).sum(-1)


def by_column(x, k, G):
    out = x.new_zeros(*x.shape[:-1], x.shape[-2])
    for j in range(x.shape[-2]):
        decay = (G[..., j:, :] - G[..., j, None, :]).exp()
        out[..., j:, j] = (x[..., j:, :] * k[..., j, None, :] * decay).sum(-1)
    return out


def factored(x, k, G, limit=math.inf):
    G = G.clamp(min=-limit)
    return ((x * G.exp()) @ (k * (-G).exp()).mT).tril()


def chunked(q, k, v, g, beta, state, *, size=64, solve=triangular, scores=masked, gates=same, pad_g=None):
    """A chunk at a time. The last chunk is ragged, or filled up with `pad_g` in g and zeros elsewhere."""
    T = q.shape[1]
    inputs = [x.transpose(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v, g, beta[..., None])]
    if pad_g is not None:
        fills = (0, 0, 0, pad_g, 0)
        inputs = [pad(x, (0, 0, 0, -T % size), value=fill) for x, fill in zip(inputs, fills, strict=True)]
    outputs = []
    for qc, kc, vc, gc, bc in zip(*(x.split(size, 2) for x in inputs), strict=True):
        G = gates(gc.cumsum(2))
        last = G[:, :, -1:]
        u = solve((bc * scores(kc, kc, G)).tril(-1), bc * (vc - (kc * G.exp()) @ state))
        outputs.append((qc * G.exp()) @ state + scores(qc, kc, G) @ u)
        state = last.exp().mT * state + (kc * (last - G).exp()).mT @ u
    return torch.cat(outputs, 2)[:, :, :T].transpose(1, 2).contiguous(), state


def given(**changes):
    """The recurrence, run on changed inputs."""

    def kernel(*inputs):
        return recurrent(*(changes.get(name, same)(x) for name, x in zip(INPUTS, inputs, strict=True)))

    return kernel


def returning(o=same, final_state=same):
    """The recurrence, with changed outputs."""

    def kernel(*inputs):
        out, state = recurrent(*inputs)
        return o(out), final_state(state)

    return kernel


def in_segments(*inputs, length, carry=same):
    """The recurrence over `length` tokens at a time. `carry` hands the state to the next segment."""
    state, outputs = inputs[-1], []
    for segment in zip(*(x.split(length, 1) for x in inputs[:-1]), strict=True):
        o, state = recurrent(*segment, carry(state) if outputs else state)
        outputs.append(o)
    return torch.cat(outputs, 1), state


def final_state_from_whole_chunks(*inputs):
    o, state = recurrent(*inputs)
    whole = o.shape[1] // 64 * 64
    if 0 < whole < o.shape[1]:
        _, state = recurrent(*(x[:, :whole] for x in inputs[:-1]), inputs[-1])
    return o, state


def single_token_path_without_decay(q, k, v, g, beta, state):
    return recurrent(q, k, v, g if q.shape[1] > 1 else torch.zeros_like(g), beta, state)


def through(dtype):
    return lambda x: x.to(dtype).float()


def tf32(x):
    return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def first(x, count, dim):
    """Zero all but the first `count` entries along `dim`."""
    x = x.clone()
    x.movedim(dim, 0)[count:] = 0
    return x


def whole_tiles_written(x, tile=16):
    out, written = x.new_empty(x.shape), x.shape[-1] // tile * tile
    out[..., :written] = x[..., :written]
    return out


def as_if_contiguous(x):
    """Read the storage in order, wrapping round where a broadcast view has too little of it."""
    flat = x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)
    return flat[(x.storage_offset() + torch.arange(x.numel(), device=x.device)) % len(flat)].view(x.shape)


def remembering(reuse, key=lambda x: x.shape):
    """Pass a tensor on, or `reuse(previous, tensor)` if the previous call's had the same key."""
    memory = {}

    def step(x):
        slot = (x.device, key(x))
        result = reuse(memory[slot], x) if slot in memory else x.clone()
        memory.clear()
        memory[slot] = result
        return result

    return step


def scale_from_first_call():
    widths = []

    def kernel(q, *rest):
        if not widths:
            widths.append(q.shape[-1])
        return recurrent(q * math.sqrt(q.shape[-1] / widths[0]), *rest)

    return kernel


RIGHT = {
    "recurrence by einsum": recurrent,
    "recurrence by bmm": batched_matmul,
    "recurrence in float64": in_float64,
    "recurrence in place, into an empty output": in_place,
    "recurrence with exp2": partial(recurrent, exp=lambda g: torch.exp2(g * math.log2(math.e))),
    "recurrence with a V-first state": value_first,
    "recurrence by transition matrices": transition_matrix,
    "chunks of 16, padded, explicit inverse": partial(chunked, size=16, solve=inverse, pad_g=0),
    "chunks of 32, ragged, substitution": partial(chunked, size=32, solve=substitution),
    "chunks of 64, padded, triangular solve": partial(chunked, size=64, pad_g=0),
    "chunks of 64, ragged, explicit inverse": partial(chunked, size=64, solve=inverse, scores=by_column),
    "chunks of 128, ragged, triangular solve": partial(chunked, size=128, scores=by_column),
}

WRONG = {
    # Formula
    "scale taken from V": partial(recurrent, fault="scale by V"),
    "recall from the undecayed state": partial(recurrent, fault="undecayed recall"),
    "output read before the write": partial(recurrent, fault="early output"),
    "beta applied to v only": partial(recurrent, fault="beta on v"),
    "exp2 without the change of base": partial(recurrent, exp=torch.exp2),
    "log2(e) written as 1.44": partial(recurrent, exp=lambda g: torch.exp2(g * 1.44)),
    "one decay per head": given(g=lambda g: g.mean(-1, keepdim=True).expand_as(g)),
    "initial state ignored": given(initial_state=torch.zeros_like),
    "diagonal masked out of the scores": partial(chunked, scores=lambda *x: masked(*x).tril(-1)),
    "inverse cut to eight terms of its series": partial(chunked, solve=partial(series, doublings=3)),
    # Boundary and shape
    "padding decays the final state": partial(chunked, pad_g=-1),
    "final state misses a ragged last chunk": final_state_from_whole_chunks,
    "single-token path skips the decay": single_token_path_without_decay,
    "state dropped every 2048 tokens": partial(in_segments, length=2048, carry=torch.zeros_like),
    "outputs stop after 4096 tokens": returning(o=lambda o: first(o, 4096, 1)),
    "state reads cover 64 key channels": partial(recurrent, read=lambda s, x: read(s, first(x, 64, -1))),
    "decay skips an odd last channel": given(g=lambda g: first(g, g.shape[-1] // 2 * 2, -1)),
    "initial state loaded as K by K": given(initial_state=lambda s: first(s, s.shape[-2], -1)),
    "beta of batch 0 used for all": given(beta=lambda beta: beta[:1].expand_as(beta)),
    "batch and head swapped in the state": given(initial_state=lambda s: s.transpose(0, 1).reshape(s.shape)),
    "heads beyond 64 left out": returning(o=lambda o: first(o, 64, 2)),
    # Value range
    "factored decay overflows in chunks of 64": partial(chunked, scores=factored),
    "factored decay overflows in chunks of 20": partial(chunked, size=20, scores=factored),
    "factored decay clamped at exp(80)": partial(chunked, size=32, scores=partial(factored, limit=80)),
    "inverse by squaring cancels on similar keys": partial(chunked, solve=partial(series, doublings=6)),
    "g clamped at -4": given(g=lambda g: g.clamp(min=-4)),
    "decay capped at 0.9999": partial(recurrent, exp=lambda g: g.exp().clamp(max=0.9999)),
    "beta clamped away from 0 and 1": given(beta=lambda beta: beta.clamp(1e-3, 1 - 1e-3)),
    "beta divided out again, NaN at 0": given(beta=lambda beta: beta * beta / beta),
    "state clamped to 100": partial(recurrent, keep=lambda s: s.clamp(-100, 100)),
    # Precision
    "output rounded to fp16": returning(o=through(torch.float16)),
    "final state rounded to bf16": returning(final_state=through(torch.bfloat16)),
    "k renormalised in bf16": given(k=lambda k: normalize(k.bfloat16(), dim=-1).float()),
    "state carried between chunks in fp16": partial(in_segments, length=64, carry=through(torch.float16)),
    "cumulative gates in fp16": partial(chunked, gates=through(torch.float16)),
    "state read in TF32": partial(recurrent, read=lambda s, x: read(tf32(s), tf32(x))),
    "triangular system in TF32": partial(chunked, solve=lambda a, b: triangular(tf32(a), b)),
    # Layout
    "v assumed contiguous": given(v=as_if_contiguous),
    "initial state assumed contiguous": given(initial_state=as_if_contiguous),
    "final state stored V-first": returning(final_state=lambda s: s.mT.reshape(s.shape)),
    # Memory
    "initial state updated in place": partial(in_place, own=same),
    "contiguous() taken for a copy of the state": partial(in_place, own=torch.Tensor.contiguous),
    "g exponentiated in place": partial(in_place, exp=torch.exp_),
    "odd last token left unwritten": partial(in_place, steps=lambda T: T // 2 * 2),
    "ragged V tile of the final state left unwritten": returning(final_state=whole_tiles_written),
    # State kept between calls
    "scale fixed by the first call": scale_from_first_call(),
    "gates cached by shape": given(g=remembering(lambda old, new: old)),
    "k cached by address": given(k=remembering(lambda old, new: old, lambda k: (k.data_ptr(), k.shape))),
    "output accumulator never cleared": returning(o=remembering(torch.add)),
    "output buffer shared between calls": returning(o=remembering(torch.Tensor.copy_)),
}
