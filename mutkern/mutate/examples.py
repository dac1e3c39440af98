"""Applies a rule to its example, which is placed in a small kernel so that its names have types."""

import textwrap

from mutkern.mutate.cpp import CppSource
from mutkern.mutate.cuda import CudaSource
from mutkern.mutate.python import PythonSource
from mutkern.mutate.rule import Context, Form
from mutkern.mutate.tree import ParsedFile

SOURCES: dict[str, type[ParsedFile]] = {
    "cuda": CudaSource,
    "triton": PythonSource,
    "python": PythonSource,
    "cpp": CppSource,
}

_FRAMES = {
    "cuda": """\
template <int N> __device__ void cp_async_wait();
__device__ void cp_async_commit();
__global__ void example(float* x, float* y, float a, float b, float c, int i, int j, int n, int stride) {{
    __shared__ float tile[32][33];
{}
}}
""",
    "triton": """\
@triton.jit
def example(x, y, n, stride, BLOCK: tl.constexpr, pitch: tl.int64 = 1):
    i = tl.arange(0, BLOCK)
    inside = i < BLOCK
    a = tl.load(x)
    b = tl.load(y)
{}
""",
    "cpp": """\
__global__ void k(float* x, int rows, int cols);
void example(float* x, int n, int rows, int cols, cudaStream_t stream) {{
{}
}}
""",
    "python": "def example(x, y, n):\n{}\n",
}


def framed(language: str, code: str) -> str:
    return _FRAMES[language].format(textwrap.indent(code.strip(), "    "))


def results(form: Form, loosely: bool = False) -> list[str]:
    """Every result of applying a form to its example. Edits to the surrounding kernel are left out."""
    before = framed(form.language, form.example[0])
    head, _, tail = framed(form.language, "@").rpartition("    @")
    context = Context(frozenset(form.policy), {"BLOCK": (32,), "num_warps": (2,)})
    edited = (site.text for site in form.sites(SOURCES[form.language](before), context, loosely))
    return [textwrap.dedent(text[len(head) : -len(tail)]).strip() for text in edited if text.startswith(head)]
