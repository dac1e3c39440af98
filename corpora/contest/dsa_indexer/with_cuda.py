import torch
import triton

from mutkern import launch

WARPS = 2
THREADS = 64


def kernel(q_index_fp8, k_index_cache_fp8, weights, seq_lens, block_table, topk):
    B, H, D = q_index_fp8.shape
    page_size, max_pages, topk = k_index_cache_fp8.shape[1], block_table.shape[1], int(topk)
    weights, seq_lens, block_table = weights.contiguous(), seq_lens.contiguous(), block_table.contiguous()
    scores = torch.empty((B, max_pages * page_size), dtype=torch.float32, device=weights.device)
    chosen = torch.empty((B, topk), dtype=torch.int32, device=weights.device)

    grid = (triton.cdiv(max_pages * page_size, 32), B)
    shared = 4 * (H * D + 32 * (D + 4))
    args = (
        q_index_fp8,
        k_index_cache_fp8,
        weights,
        seq_lens,
        block_table,
        scores,
        H,
        D,
        page_size,
        max_pages,
    )
    launch("kernels.cu", f"score_tokens<{WARPS}>", grid, 32 * WARPS, *args, shared=shared)
    args = (scores, seq_lens, block_table, chosen, page_size, max_pages, topk)
    launch("kernels.cu", f"select_tokens<{THREADS}>", B, THREADS, *args)
    return chosen
