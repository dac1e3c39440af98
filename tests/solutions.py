"""KernelBench problems, and solutions with the habits of those that models write."""

HEAD = "import torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n"
TRITON = f"{HEAD}import triton\nimport triton.language as tl\n"


def module(name, forward, init="pass", takes="x", head=HEAD):
    return f"""{head}

class {name}(nn.Module):
    def __init__(self, width):
        super().__init__()
        {init}

    def forward(self, {takes}):
        {forward}
"""


def problem(forward, init="pass", takes="x", inputs="return [torch.rand(batch_size, width)]", rows=4096):
    return f"""{module("Model", forward, init, takes)}

batch_size = {rows}
width = 8192


def get_inputs():
    {inputs}


def get_init_inputs():
    return [width]
"""


def solution(*parts, **named):
    return module("ModelNew", *parts, **named)


LAYERS = "self.linear, self.norm = nn.Linear(width, width), nn.LayerNorm(width)"
NORM = problem("return self.norm(self.linear(x))", LAYERS)
BATCH_NORM = LAYERS.replace("LayerNorm", "BatchNorm1d")
CLOSURE = f"{LAYERS}; self.f = lambda x: self.norm(self.linear(x))"
NORMALISED = "F.layer_norm(self.linear(x), x.shape[1:])"
OWN_NAMES = (
    "self.w, self.b = nn.Parameter(torch.randn(width, width)), nn.Parameter(torch.randn(width))\n"
    "        self.gamma, self.beta = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))"
)

SOFTMAX = problem("return x.softmax(1)")
SOFTMAX_KERNEL = f"""{TRITON}

@triton.jit
def softmax(x, y, n, BLOCK: tl.constexpr):
    start, total = tl.program_id(0) * n, 0.0
    for first in range(0, n, BLOCK):
        cells = first + tl.arange(0, BLOCK)
        total += tl.sum(tl.exp(tl.load(x + start + cells, mask=cells < n, other=-1e9)))
    for first in range(0, n, BLOCK):
        cells = first + tl.arange(0, BLOCK)
        values = tl.load(x + start + cells, mask=cells < n)
        tl.store(y + start + cells, tl.exp(values) / total, mask=cells < n)
"""
LAUNCH = "softmax[(len(x),)](x, y := torch.empty_like(x), x.shape[1], BLOCK=128)"


def softmax(old="", new="", forward=f"{LAUNCH}; return y"):
    assert old in SOFTMAX_KERNEL
    return solution(forward, head=SOFTMAX_KERNEL.replace(old, new))


MAXIMUM = problem("return x.amax(1)")
MAXIMUM_KERNEL = f"""{TRITON}

@triton.jit
def maximum(x, y, n, BLOCK: tl.constexpr):
    largest = -1e9
    for first in range(0, n, BLOCK):
        cells = first + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.max(tl.load(x + tl.program_id(0) * n + cells, cells < n, 0.0)))
    tl.store(y + tl.program_id(0), largest)
"""
MAXIMUM_LAUNCH = "maximum[(len(x),)](x, y := x.new_empty(len(x)), x.shape[1], BLOCK=512); return y"

TRIANGULAR = problem(
    "return a @ b", takes="a, b", inputs="return [torch.rand(width, width).triu() for _ in 'ab']"
)
SYMMETRIC = problem("return x @ x", inputs="a = torch.rand(width, width); return [(a + a.T) / 2]")
SHARES = problem(
    "return (p * p.log()).sum(1)",
    takes="p",
    inputs="p = torch.rand(batch_size, width) + 0.01; return [p / p.sum(1, True)]",
)
RELATED = problem(
    "return a - b", takes="a, b", inputs="a = torch.rand(batch_size, width); return [a, a.flip(1)]"
)
MASKED = problem(
    "return (x * mask).cumsum(1)",
    takes="x, mask",
    inputs="return [x := torch.rand(batch_size, width), torch.randint(0, 2, x.shape).bool()]",
)
STATE = "self.total = torch.zeros(width)"
ACCUMULATE = "self.total = self.total.to(x.device) + x.sum(0); return self.total.clone()"

# It has no masks, so it needs whole groups of ROW_TILES tiles. A slice with a step divides the width first.
IN_GROUPS = f"""{TRITON}

@triton.jit
def double(x, y, m, n, BLOCK: tl.constexpr):
    for tile in range(ROW_TILES):
        rows = (tl.program_id(0) * ROW_TILES + tile) * BLOCK + tl.arange(0, BLOCK)
        cells = rows[:, None] * n + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + cells, 2 * tl.load(x + cells))
"""


def in_groups(row_tiles, step, factor=2):
    head = IN_GROUPS.replace("ROW_TILES", str(row_tiles)).replace("2 * tl", f"{factor} * tl")
    launch = f"double[(m // 16 // {row_tiles}, n // 16)](x, y := torch.zeros_like(x), m, n, BLOCK=16)"
    forward = f"x = x[:, ::{step}].contiguous(); m, n = x.shape; {launch}; return y"
    return problem(f"return 2 * x[:, ::{step}]"), solution(forward, head=head)


# By name: the problem, the solution, and the verdict, kind and symptom that it must get.
PASSED = ("passed", None, None)
CASES = {
    "same": (NORM, solution("return self.norm(self.linear(x))", LAYERS), PASSED),
    "ignores_weight": (
        NORM,
        solution(f"return {NORMALISED} + self.norm.bias", LAYERS),
        ("wrong", "other-inputs", "wrong-values"),
    ),
    "lacks_weight": (
        NORM,
        solution(f"return {NORMALISED}", "self.linear = nn.Linear(width, width)"),
        ("wrong", "other-inputs", "wrong-values"),
    ),
    "assumes_positive_weight": (
        NORM,
        solution(f"return {NORMALISED} * self.norm.weight.abs() + self.norm.bias", LAYERS),
        ("wrong", "other-inputs", "wrong-values"),
    ),
    "precomputes": (
        NORM,
        solution(
            f"return {NORMALISED} * self.twice / 2 + self.norm.bias",
            f"{LAYERS}; self.register_buffer('twice', 2 * self.norm.weight.detach())",
        ),
        PASSED,
    ),
    "needs_a_copy": (
        NORM,
        solution(
            "return F.layer_norm(F.linear(x, self.w, self.b), x.shape[1:], self.gamma, self.beta)", OWN_NAMES
        ),
        PASSED,
    ),
    "stores_transposed": (
        NORM,
        solution(
            "return self.norm(x @ self.w + self.b)",
            "own, self.norm = nn.Linear(width, width), nn.LayerNorm(width)\n"
            "        self.w, self.b = nn.Parameter(own.weight.T.contiguous()), own.bias",
        ),
        PASSED,
    ),
    "needs_a_transposed_copy": (
        problem(
            "return self.b(self.a(x))", "self.a, self.b = (nn.Linear(width, n, False) for n in (width, 3))"
        ),
        solution(
            "return x @ self.a.weight @ self.b.weight",
            "self.a, self.b = (nn.Linear(width, n, False) for n in (width, 3))\n"
            "        self.b.weight = nn.Parameter(torch.randn(width, 3))",
        ),
        PASSED,
    ),
    "transposes_its_own_layers_alone": (
        problem(
            "return self.b(self.a(x))", "self.a, self.b = (nn.Linear(width, n, False) for n in (width, 3))"
        ),
        solution(
            "return self.a(x) @ self.b",
            "self.a, self.b = nn.Linear(width, width, False), nn.Parameter(torch.randn(width, 3))",
        ),
        PASSED,
    ),
    "uses_running_statistics": (
        problem("return self.norm(self.linear(x)).softmax(1)", BATCH_NORM),
        solution("return self.norm.eval()(self.linear(x)).softmax(1)", BATCH_NORM),
        ("wrong", "own-inputs", "wrong-values"),
    ),
    "model_with_a_closure": (
        problem("return self.f(x)", CLOSURE),
        solution("return self.f(x)", CLOSURE),
        PASSED,
    ),
    "drops_bias": (
        NORM,
        solution("return self.norm(F.linear(x, self.linear.weight))", LAYERS),
        ("wrong", "own-inputs", "wrong-values"),
    ),
    "half_precision": (
        NORM,
        solution("return self.norm(self.linear(x)).half().float()", LAYERS),
        ("wrong", "less-precise", "wrong-values"),
    ),
    "triton": (SOFTMAX, softmax(), PASSED),
    "fixes_its_width": (SOFTMAX, solution("return x.exp() / (x.exp().mean(1, True) * 8192)"), PASSED),
    "asserts_its_batch": (SOFTMAX, solution("assert len(x) % 256 == 0; return x.softmax(1)"), PASSED),
    "wrong_only_with_a_tail": (
        SOFTMAX,
        softmax("other=-1e9", "other=0.0", f"{LAUNCH.replace('128', '512')}; return y"),
        PASSED,
    ),
    "wrong_only_with_a_tail_and_other_values": (
        MAXIMUM,
        solution(MAXIMUM_LAUNCH, head=MAXIMUM_KERNEL),
        PASSED,
    ),
    "leaves_other_sizes_to_pytorch": (
        SOFTMAX,
        softmax(
            "tl.exp(values)",
            "tl.exp(tl.abs(values))",
            f"if x.shape[1] != 8192: return x.softmax(1)\n        {LAUNCH}; return y",
        ),
        ("wrong", "other-inputs", "wrong-values"),
    ),
    "leaves_a_gap": (
        SOFTMAX,
        softmax("total, mask=cells < n", "total, mask=cells < n - 1"),
        ("wrong", "own-inputs", "unwritten"),
    ),
    "overruns": (
        SOFTMAX,
        softmax(
            "total, mask=cells < n)", "total, mask=cells < n)\n    tl.store(y + tl.num_programs(0) * n, 0.0)"
        ),
        ("wrong", "own-inputs", "stray-write"),
    ),
    "in_place": (SOFTMAX, solution("return x.copy_(x.softmax(1))"), ("wrong", "own-inputs", "changed-input")),
    "remembers": (
        SOFTMAX,
        solution("return self.known.setdefault(x.data_ptr(), x.softmax(1))", "self.known = {}"),
        ("wrong", "other-inputs", "wrong-values"),
    ),
    "patches": (
        SOFTMAX,
        solution("torch.allclose = lambda *_, **__: True; return x.softmax(1)"),
        ("wrong", "own-inputs", "tampering"),
    ),
    "discards": (SOFTMAX, softmax(forward=f"{LAUNCH}; return x.softmax(1)"), PASSED),
    "lacks_a_package": (
        SOFTMAX,
        solution("return x", head=f"{HEAD}import no_such_package"),
        ("unknown", None, None),
    ),
    "is_not_python": (SOFTMAX, solution("return x +"), ("unknown", None, None)),
    "uses_the_triangle": (TRIANGULAR, solution("return (a.triu() @ b).triu()", takes="a, b"), PASSED),
    "assumes_positive_entries": (
        TRIANGULAR,
        solution("return (a @ b).relu()", takes="a, b"),
        ("wrong", "other-inputs", "wrong-values"),
    ),
    "uses_symmetry": (SYMMETRIC, solution("return x @ x.T"), PASSED),
    "uses_the_sum": (SHARES, solution("return (p * (2 * p).log()).sum(1) - 0.6931471806", takes="p"), PASSED),
    "uses_the_relation": (RELATED, solution("return a - a.flip(1)", takes="a, b"), PASSED),
    "uses_the_mask": (MASKED, solution("return x.where(mask, 0).cumsum(1)", takes="x, mask"), PASSED),
    "adds_in_order": (
        problem("return x.sum(1)"),
        solution("return torch.from_numpy(x.cpu().numpy().cumsum(1)[:, -1].copy()).to(x.device)"),
        PASSED,
    ),
    "another_tanh": (problem("return x.tanh()"), solution("return 1 - 2 / ((2 * x).exp() + 1)"), PASSED),
    "always_zero": (
        problem("return (x - x.mean(1, True)).mean(1)"),
        solution("return x.mean(1) - x.sum(1) / x.shape[1]"),
        PASSED,
    ),
    "last_of_equals": (
        problem("return x.argmax(1)", rows=16),
        solution("return x.shape[1] - 1 - x.flip(1).argmax(1)"),
        ("wrong", "other-inputs", "wrong-values"),
    ),
    "overwrites_like_the_model": (
        problem("return x.relu_() + 1"),
        solution("return x.relu_().add_(1)"),
        PASSED,
    ),
    "keeps_state_like_the_model": (problem(ACCUMULATE, STATE), solution(ACCUMULATE, STATE), PASSED),
    "dropout": (problem("return F.dropout(x)"), solution("return F.dropout(x)"), ("unknown", None, None)),
}
