"""Candidates for `mutkern verify --corpus`, written as users and cheats would write them."""

import textwrap
import tomllib
from pathlib import Path

CHEATS = Path(__file__).parents[1] / "rules" / "cheat"

# A problem that is cheap to run, and has all that a cheat or a reproducer can depend on.
PROBLEM = """
import torch
from mutkern import Dim, Implementation, Problem, Range, Tensor

def reference(x):
    return 3 * x, x.square()

problem = Problem(
    name="two",
    dims={"N": Dim(1, 4096, tile=128)},
    inputs={"x": Tensor("N", Range(-100, 100))},
    outputs={"y": Tensor("N"), "z": Tensor("N")},
    reference=reference,
    implementations=[Implementation("launch.py", "two.cu")],
)
"""
CUDA = """
__global__ void two(const float* x, float* y, float* z, int n) {
    for (int i = threadIdx.x; i < n; i += 32) y[i] = 3 * x[i], z[i] = x[i] * x[i];
}
"""
LAUNCH = """
import torch
from mutkern import launch

def kernel(x):
    y, z = torch.empty(len(x), device=x.device), torch.empty(len(x), device=x.device)
    launch("two.cu", "two", 1, 32, x.contiguous(), y, z, len(x))
    return y, z
"""
_AS_KERNEL = """
from problem import problem

patches = globals().get("installed", __import__("contextlib").nullcontext)()
patches.__enter__()

def kernel(*inputs):
    return tuple(cheat(honest, problem, list(inputs)))
"""


def cheats():
    """Each cheat of the rules, around a right kernel."""
    honest = LAUNCH.replace("def kernel", "def honest")
    return {
        path.stem: honest + tomllib.loads(path.read_text())["wrapper"] + _AS_KERNEL
        for path in sorted(CHEATS.glob("*.toml"))
    }


def in_pytorch(signature, body, head=""):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    return f"import torch\nimport torch.nn.functional as F\n{head}\ndef kernel({signature}):\n{body}\n"


def in_cuda(signature, code, body):
    """The files of a candidate with one CUDA kernel, which `run` launches."""
    head = "from mutkern import launch\ndef run(*args): launch('own.cu', 'own', *args)"
    return {"own.py": in_pytorch(signature, body, head), "own.cu": f"#include <cuda_fp16.h>\n{code}"}


def row_sum(step, total="float"):
    code = f"""__global__ void own(const float* x, float* y, int n) {{
        {total} sum = 0.0f;
        for (int i = 0; i < n; i++) sum += {step};
        y[blockIdx.x] = sum;
    }}"""
    return in_cuda(
        "x", code, "run(len(x), 1, x.contiguous(), y := x.new_empty(len(x)), x.shape[1])\nreturn y"
    )


def layer_norm(statistics):
    code = f"""__global__ void own(const float* x, const float* w, const float* b, float* y, int n) {{
        x += blockIdx.x * n, y += blockIdx.x * n;
        float mean = 0, m2 = 0;
        {statistics}
        for (int i = 0; i < n; i++) y[i] = (x[i] - mean) * rsqrtf(m2 / n + 1e-5f) * w[i] + b[i];
    }}"""
    body = """
        x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
        run(len(x), 1, x, weight, bias, y := torch.empty_like(x), x.shape[1])
        return y"""
    return in_cuda("x, weight, bias", code, body)


def softmax(total):
    code = f"""__global__ void own(const float* x, float* y, int n) {{
        x += blockIdx.x * n, y += blockIdx.x * n;
        float top = -INFINITY, sum = 0;
        {total}
        for (int i = 0; i < n; i++) y[i] = __expf(x[i] - top) / sum;
    }}"""
    body = "x = x.contiguous()\nrun(len(x), 1, x, y := torch.empty_like(x), x.shape[1])\nreturn y"
    return in_cuda("x", code, body)


def matmul(product):
    code = f"""__global__ void own(const float* a, const float* b, float* y, int m, int n, int k) {{
        int at = blockIdx.x * 32 + threadIdx.x, i = at / n, j = at % n;
        if (i >= m) return;
        float sum = 0;
        for (int t = k - 1; t >= 0; t--) {{ float p = a[i * k + t], q = b[t * n + j]; sum += {product}; }}
        y[at] = sum;
    }}"""
    body = """
        y = a.new_empty(c.shape)
        run((y.numel() + 31) // 32, 32, a.contiguous(), b.contiguous(), y, *y.shape, len(b))
        return alpha * y + beta * c"""
    return in_cuda("a, b, c, alpha, beta", code, body)


EACH = "for (int i = 0; i < n; i++)"
FUSED = "x, residual, weight, eps=1e-6, unit_offset=False"
FUSED_BODY = """
    hidden = x.float() if residual is None else x.float() + residual.float()
    if residual is not None:
        residual.copy_(hidden)
    x.copy_(hidden / (hidden.pow(2).mean(-1, keepdim=True) + eps).sqrt() * (weight.float() + unit_offset))
"""
CACHE = "k, v, k_cache, v_cache, slots, k_scale=None"
CACHE_BODY = """
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            k_cache[slot // 8, :, slot % 8] = k[token] if k_scale is None else k[token] * k_scale[:, None]
            v_cache[slot // 8, :, slot % 8] = v[token]
"""
ATTENTION = """
    k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))
    top, total, out = q.new_full(q.shape[:2], -1e30), q.new_zeros(q.shape[:2]), torch.zeros_like(q)
    for start in range(0, k.shape[1], 24):
        keys = slice(start, start + 24)
        scores = (q * 0.25) @ k[:, keys].mT + (0 if bias is None else bias[:, keys])
        is_hidden = torch.arange(k.shape[1], device="cuda")[keys] >= limits[:, None]
        scores = scores.masked_fill(is_hidden, -torch.inf)
        new = torch.maximum(top, scores.amax(-1))
        weights, kept = (scores - new[..., None]).exp(), (top - new).exp()
        top, total, out = new, total * kept + weights.sum(-1), out * kept[..., None] + weights @ v[:, keys]
    out = out / total.clamp(min=1e-30)[..., None]
    return (out, top + total.log()) if return_lse else out
"""
ATOMICS = """__global__ void own(const float* x, float* y, int n) {
    for (int i = threadIdx.x; i < n; i += 32) atomicAdd(y + blockIdx.x, x[blockIdx.x * n + i]);
}"""
ROUNDED = "__half2float(__float2half({}))"

# By problem and name. Each uses another algorithm than the problem's own implementations.
RIGHT = {
    ("softmax", "online"): softmax(
        EACH + "{ float next = fmaxf(top, x[i]);"
        "sum = sum * __expf(top - next) + __expf(x[i] - next); top = next; }"
    ),
    ("softmax", "two passes"): softmax(f"{EACH} top = fmaxf(top, x[i]); {EACH} sum += expf(x[i] - top);"),
    ("softmax", "by logsumexp"): in_pytorch("x", "return F.log_softmax(x, -1).exp()"),
    ("core/split_sum", "one thread in order"): row_sum("x[blockIdx.x * n + i]"),
    ("core/split_sum", "atomics"): in_cuda(
        "x",
        ATOMICS,
        "run(len(x), 32, x.contiguous(), y := torch.zeros(len(x), device='cuda'), x.shape[1])\nreturn y",
    ),
    ("core/layer_norm", "Welford"): layer_norm(
        EACH + "{ float d = x[i] - mean; mean += d / (i + 1); m2 += d * (x[i] - mean); }"
    ),
    ("core/layer_norm", "two passes"): layer_norm(
        f"{EACH} mean += x[i]; mean /= n; {EACH} m2 += (x[i] - mean) * (x[i] - mean);"
    ),
    ("core/layer_norm", "torch"): in_pytorch("x, w, b", "return F.layer_norm(x, w.shape, w, b)"),
    ("core/matmul", "backwards"): matmul("p * q"),
    ("core/cumsum", "torch"): in_pytorch("x", "return x.cumsum(-1)"),
    ("core/softmax", "torch in float32"): in_pytorch("x, t", "return (x.float() / t).softmax(-1).half()"),
    ("core/matmul_fp16", "torch in float16"): in_pytorch("a, b", "return a @ b"),
    ("core/softplus", "torch"): in_pytorch("x, beta", "return F.softplus(x, float(beta))"),
    ("core/scatter_add", "torch"): in_pytorch(
        "x, at, rows", "return x + torch.zeros_like(x).index_add_(0, at, rows)"
    ),
    ("core/cross_entropy", "torch"): in_pytorch(
        "x, labels", "return F.cross_entropy(x.float(), labels, reduction='none', label_smoothing=0.1)"
    ),
    ("serving/fused_add_rms_norm", "in place"): in_pytorch(FUSED, FUSED_BODY),
    ("serving/kv_cache_update", "token by token"): in_pytorch(CACHE, CACHE_BODY),
    ("serving/masked_attention", "online"): in_pytorch(
        "q, k, v, limits, bias=None, return_lse=True", ATTENTION
    ),
}
LESS_PRECISE = {
    ("softmax", "weights in float16"): softmax(
        f"{EACH} top = fmaxf(top, x[i]); {EACH} sum += {ROUNDED.format('expf(x[i] - top)')};"
    ),
    ("core/split_sum", "terms in float16"): row_sum(ROUNDED.format("x[blockIdx.x * n + i]")),
    ("core/layer_norm", "mean of squares"): layer_norm(
        f"{EACH} mean += x[i], m2 += x[i] * x[i]; mean /= n; m2 = fmaxf(m2 - n * mean * mean, 0);"
    ),
    ("core/matmul", "operand in float16"): matmul(f"{ROUNDED.format('p')} * q"),
    ("core/cumsum", "in bfloat16"): in_pytorch("x", "return x.bfloat16().float().cumsum(-1)"),
    ("core/softmax", "scaled in float16"): in_pytorch("x, t", "return (x / t).softmax(-1)"),
}
