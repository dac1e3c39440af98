import torch

from mutkern import launch

WARPS = 4


def kernel(q, k_cache, v_cache, block_table, lengths, window):
    B, H, D = q.shape
    q, block_table, lengths = q.contiguous(), block_table.contiguous(), lengths.contiguous()
    o = torch.empty_like(q)
    scale = D**-0.5
    args = (q, k_cache, v_cache, block_table, lengths, window, o, H, D, block_table.shape[1], scale)
    launch("kernels.cu", f"paged_attention<{WARPS}>", (H, B), 32 * WARPS, *args)
    return o
