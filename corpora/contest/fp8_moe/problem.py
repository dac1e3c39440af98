"""A mixture of SwiGLU experts with block-scaled fp8 weights and DeepSeek-V3 routing.

There are 8 groups of G experts, of which L from `local_expert_offset` on are local. A token keeps 4 groups
and chooses 8 experts in them. Scales cover blocks of Q; the hidden size is HB blocks and the intermediate
size IB. The contest has G = 32, L = 32, Q = 128, HB = 56 and IB = 16.
"""

import torch

from mutkern import Custom, Dim, Implementation, Integers, Precision, Problem, Range, Tensor

FP8 = torch.float8_e4m3fn
GROUPS, KEPT_GROUPS, TOP_K = 8, 4, 8
# Scores are about 1, so float32 cannot be trusted to order two that are closer than this.
NEAR_TIE = 2e-6


def scales(x):
    """From -4 to 4, since the contest draws them from a normal distribution. The cube makes small ones
    common, and only they leave the SiLU unsaturated."""
    return 4 * x * x * x


def keep_best(scores, count):
    """A mask of the best in each row, and whether a near-tie leaves it in doubt."""
    best = scores.topk(count + 1)
    mask = torch.zeros_like(scores, dtype=torch.bool).scatter(1, best.indices[:, :count], True)
    return mask, best.values[:, count - 1] - best.values[:, count] < NEAR_TIE


def dequantise(weights, scale):
    rows, columns = scale.shape
    blocks = weights.view(rows, len(weights) // rows, columns, -1)
    return (blocks * scale[:, None, :, None]).view(weights.shape)


def reference(
    routing_logits, routing_bias, hidden_states, hidden_states_scale,
    gemm1_weights, gemm1_weights_scale, gemm2_weights, gemm2_weights_scale,
    local_expert_offset, routed_scaling_factor,
):  # fmt: skip
    scores = routing_logits.sigmoid()
    biased = (scores + routing_bias).unflatten(1, (GROUPS, -1))
    kept, groups_tie = keep_best(biased.topk(2).values.sum(-1), KEPT_GROUPS)
    chosen, experts_tie = keep_best(biased.masked_fill(~kept[..., None], -torch.inf).flatten(1), TOP_K)
    shares = routed_scaling_factor * scores * chosen / ((scores * chosen).sum(1, keepdim=True) + 1e-20)

    x = dequantise(hidden_states, hidden_states_scale.T)
    output = torch.zeros_like(x)
    for local in range(len(gemm1_weights)):
        expert = int(local_expert_offset) + local
        tokens = chosen[:, expert]
        if tokens.any():
            up, gate = (x[tokens] @ dequantise(gemm1_weights[local], gemm1_weights_scale[local]).T).chunk(
                2, 1
            )
            z = (up * gate * gate.sigmoid()) @ dequantise(gemm2_weights[local], gemm2_weights_scale[local]).T
            output[tokens] += shares[tokens, expert, None] * z
    return output.masked_fill((groups_tie | experts_tie)[:, None], torch.nan)


problem = Problem(
    name="fp8_moe",
    dims={
        "G": Dim(4, 32, tile=4),
        "L": Dim(1, 32, tile=4),
        "HB": Dim(1, 56),
        "T": Dim(1, 16384, tile=16),
        "IB": Dim(1, 16),
        "Q": Dim(32, 128, multiple_of=32),
    },
    inputs={
        # Low enough for every score to underflow. Much higher, and scores would round to 1 and tie.
        "routing_logits": Tensor("T 8*G", Range(-128, 10)),
        "routing_bias": Tensor("8*G", Range(-0.5, 0.5), dtype=torch.bfloat16),
        "hidden_states": Tensor("T HB*Q", Range(-448, 448), dtype=FP8, contiguous=True),
        "hidden_states_scale": Tensor("HB T", Custom(scales)),
        "gemm1_weights": Tensor("L 2*IB*Q HB*Q", Range(-448, 448), dtype=FP8, contiguous=True),
        "gemm1_weights_scale": Tensor("L 2*IB HB", Custom(scales), contiguous=True),
        "gemm2_weights": Tensor("L HB*Q IB*Q", Range(-448, 448), dtype=FP8, contiguous=True),
        "gemm2_weights_scale": Tensor("L HB IB", Custom(scales), contiguous=True),
        "local_expert_offset": Tensor("", Integers(0, "8*G-L"), dtype=torch.int32),
        "routed_scaling_factor": Tensor("", Range(0.5, 4)),
    },
    outputs={"output": Tensor("T HB*Q", dtype=torch.bfloat16)},
    reference=reference,
    precision=Precision("bfloat16"),
    implementations=[
        Implementation(
            "with_triton.py", "kernels.cu", tunable={"BLOCK_M": (32,), "BLOCK_N": (16,), "WARPS": (1, 8)}
        ),
    ],
    max_work=2**19,
)
