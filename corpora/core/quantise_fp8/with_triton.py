import torch
import triton
import triton.language as tl

GROUP = 64
BLOCK_GROUPS = 4
FP8_MAX = 448.0
EPS = 1e-4


@triton.jit(do_not_specialize=["n_groups"])
def quantise_fp8(x, q, scales, n_groups, eps, FP8_MAX: tl.constexpr, GROUP: tl.constexpr, BG: tl.constexpr):
    groups = tl.program_id(0).to(tl.int64) * BG + tl.arange(0, BG)
    inside = groups < n_groups
    cells = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]

    values = tl.load(x + cells, mask=inside[:, None], other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), axis=1), eps) / FP8_MAX
    scaled = tl.clamp(values / scale[:, None], -FP8_MAX, FP8_MAX)
    tl.store(q + cells, scaled.to(tl.float8e4nv), mask=inside[:, None])
    tl.store(scales + groups, scale, mask=inside)


def kernel(x):
    M, N = x.shape
    q = torch.empty((M, N), dtype=torch.float8_e4m3fn, device=x.device)
    scale = torch.empty((M, N // GROUP), dtype=torch.float32, device=x.device)
    groups = scale.numel()
    grid = (triton.cdiv(groups, BLOCK_GROUPS),)
    quantise_fp8[grid](x, q, scale, groups, EPS, FP8_MAX=FP8_MAX, GROUP=GROUP, BG=BLOCK_GROUPS, num_warps=2)
    return q, scale
