"""Small kernels for each of Hopper's guards. A correct one copies its 256 inputs to its output."""

from pathlib import Path

from conftest import ROOT

from mutkern.corpus.loader import load_corpus
from mutkern.corpus.program import Program

_LAUNCH = """
import torch, mutkern
def kernel(x):
    y = torch.empty_like(x)
    tensor_map = mutkern.TensorMap(x.view(8, 32), (8, 32), {map})
    mutkern.launch("k.cu", "k", 2, 256, x, y, tensor_map, {launch})
    return y
"""
_SOURCE = r"""
#include <cuda.h>
#define ASM(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
#define AT(p) (unsigned)__cvta_generic_to_shared(p)
#define INIT(n) if (t == 0) ASM("mbarrier.init.shared.b64 [%0], %1;", "r"(b), "r"(n)); __syncthreads();
#define ARRIVE(at) ASM("mbarrier.arrive.shared.b64 _, [%0];", "r"(at));
#define EXPECT(n) ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(b), "r"(n));
#define WAIT(phase) ASM("{.reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra L;}", \
    "r"(b), "r"(phase));
#define BULK(to, from, n) ASM("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes " \
    "[%0], [%1], %2, [%3];", "r"(to), "l"(from), "r"(n), "r"(b));
#define TENSOR(to, column) ASM("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" \
    " [%0], [%1, {%2, 0}], [%3];", "r"(to), "l"(&map), "r"(column), "r"(b));
#define STORE(to) ASM("fence.proxy.async; cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 1024;" \
    "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;", "l"(to), "r"(AT(s)));
#define CLUSTER_SYNC asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
__device__ unsigned in_block(unsigned at, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(at) : "r"(rank));
  return at;
}
__device__ float* in_block(float* p, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(p) : "r"(rank));
  return p;
}
__global__ void DIRECTIVE k(float* x, float* y, const __grid_constant__ CUtensorMap map) {
  __shared__ __align__(128) float s[256];
  __shared__ unsigned long long barrier;
  int t = threadIdx.x, other = blockIdx.x ^ 1;
  unsigned b = AT(&barrier);
  BODY
}
"""
_TRITON = """
import torch, triton, triton.language as tl
@triton.jit
def k(x, y):
    rows, columns = tl.arange(0, 128)[:, None], tl.arange(0, 128)[None, :]
    tile = tl.load(x + (rows * 128 + columns) % 256).to(tl.float16)
    product = tl.dot(tile, (rows == columns).to(tl.float16))
    tl.store(y + rows * 128 + columns, product, mask=rows < 2)
def kernel(x):
    y = torch.empty_like(x)
    k[(1,)](x, y, num_ctas=2)
    return y
"""
_EMPTY_DESCRIPTOR = """
import torch, triton, triton.language as tl
@triton.jit
def k(x, rows):
    descriptor = tl.make_tensor_descriptor(x, [rows, 32], [32, 1], [8, 32])
    descriptor.store([0, 0], descriptor.load([0, 0]))
def kernel(x):
    triton.set_allocator(lambda size, *_: x.new_empty(size, dtype=torch.int8))
    k[(1,)](x, 0)
"""


def cuda(body, launch="", directive="", tensor_map=""):
    source = _SOURCE.replace("BODY", body).replace("DIRECTIVE", directive)
    return Program(Path(), (("k.py", _LAUNCH.format(map=tensor_map, launch=launch)), ("k.cu", source)))


def loading(copy, count=1024, **options):
    return cuda(f"INIT(1) if (t == 0) {{ EXPECT({count}) {copy} }} WAIT(0) y[t] = s[t];", **options)


def in_cluster(body):
    return cuda(body, "cluster=2")


_EXCHANGE = "s[t] = x[t]; CLUSTER_SYNC y[t] = in_block(s, {})[t]; "
CORRECT = {
    "bulk copy": loading("BULK(AT(s), x, 1024)"),
    "tensor copy": loading("TENSOR(AT(s), 0)"),
    "bulk store": cuda("s[t] = x[t]; __syncthreads(); if (t == 0) { STORE(y) }"),
    "all threads arrive": cuda(
        "INIT(256) for (int i = 0; i < 50; ++i) { ARRIVE(b) WAIT(i & 1) } y[t] = x[t];"
    ),
    "cluster by directive": cuda(_EXCHANGE.format("other") + "CLUSTER_SYNC", directive="__cluster_dims__(2)"),
    "cluster by attribute": in_cluster(_EXCHANGE.format("other") + "CLUSTER_SYNC"),
    "cluster that the kernel ignores": in_cluster("s[t] = x[t]; __syncthreads(); y[t ^ 1] = s[t ^ 1];"),
    "store to another block": in_cluster(
        'INIT(1) CLUSTER_SYNC if (t == 0) EXPECT(1024) ASM("st.async.weak.shared::cluster.mbarrier::'
        'complete_tx::bytes.f32 [%0], %1, [%2];", "r"(in_block(AT(s + t), other)), "f"(x[t]), '
        '"r"(in_block(b, other))); WAIT(0) y[t] = s[t]; CLUSTER_SYNC'
    ),
    "named barriers": cuda(
        'INIT(1) s[t] = x[t]; if (t < 128) { ASM("bar.arrive %0, 256;", "r"(1)); return; }'
        'ASM("bar.sync %0, 256;", "r"(1)); __syncthreads(); y[t] = s[t]; y[t - 128] = s[t - 128];'
    ),
    "num_ctas": Program(Path(), (("k.py", _TRITON),)),
}
# A GPU could fault on these, and what they show is not reported.
SURVIVED = {
    "block ends before its neighbour reads it": in_cluster(
        "s[t] = x[t]; CLUSTER_SYNC if (other) return; __nanosleep(100000); y[t] = in_block(s, other)[t];"
    ),
    "block ends with a copy in flight": cuda(
        "INIT(1) y[t] = x[t]; if (t == 0) { EXPECT(1024) BULK(AT(s), x, 1024) }"
    ),
}
_ADDRESS, _BARRIER, _COPY, _HANG = "misaligned address", "use of a barrier", "bulk copy", "ran past"
WRONG = {
    "wait for no arrival": (cuda("INIT(1) WAIT(0)"), _HANG),
    "too many bytes expected": (loading("BULK(AT(s), x, 1024)", 2048), _HANG),
    "named barrier that is never met": (cuda('INIT(1) if (t < 64) ASM("bar.sync %0, 96;", "r"(1));'), _HANG),
    "one block of a cluster hangs": (in_cluster("INIT(1) if (other && t == 7) WAIT(0) CLUSTER_SYNC"), _HANG),
    "wait that backs off": (
        cuda(
            'INIT(1) ASM("{.reg .pred p; L: nanosleep.u32 1000000; mbarrier.try_wait.parity.b64 p, [%0], 0;'
            '@!p bra L;}", "l"(&barrier));'
        ),
        _HANG,
    ),
    "endless loop": (cuda("INIT(1) while (t < 32 && x[0]) WAIT(1) __syncthreads();"), _HANG),
    "arrival too many": (cuda("INIT(1) EXPECT(16)"), _BARRIER),
    "barrier not initialised": (cuda("ARRIVE(b)"), _BARRIER),
    "count of zero": (cuda("INIT(int(x[0]) - 1)"), _BARRIER),
    "bytes out of range": (cuda("INIT(256) EXPECT(16384)"), _BARRIER),
    "barrier out of range": (cuda("INIT(1) ARRIVE(b + 100000)"), _ADDRESS),
    "barrier misaligned": (cuda("INIT(1) ARRIVE(b + int(x[3]))"), _ADDRESS),
    "copy beyond shared memory": (loading("BULK(AT(s), x, 4096)"), _ADDRESS),
    "copy from nowhere": (loading("BULK(AT(s), x + 100000000, 1024)"), _ADDRESS),
    "copy of an odd size": (loading("BULK(AT(s), x, 1000 + int(x[0]))"), _COPY),
    "store to nowhere": (cuda("if (t == 0) { STORE(y - 100000000) }"), _ADDRESS),
    "box beyond shared memory": (loading("TENSOR(AT(s) + 512, 0)"), _ADDRESS),
    "box misaligned": (loading("TENSOR(AT(s) + 16, 0)"), _ADDRESS),
    "coordinate misaligned": (loading("TENSOR(AT(s), 1)"), _COPY),
    "map beyond its tensor": (loading("TENSOR(AT(s), 0)", tensor_map="strides=(2**24, 1)"), _ADDRESS),
    "map of a size of zero": (Program(Path(), (("k.py", _EMPTY_DESCRIPTOR),)), _COPY),
    "rank beyond the cluster": (in_cluster(_EXCHANGE.format("other + 2") + "CLUSTER_SYNC"), _ADDRESS),
}

PROBLEMS = {loaded.folder.name: loaded for loaded in load_corpus(ROOT / "corpora" / "hopper")}
# Edits of the CUDA sources of the corpus.
WRONG_PIPELINES = {
    "wrong phase": ("gemm", "phase ^ 1);", "phase);", _HANG),
    "stage never released": ("gemm", "step > 0 && lane < CLUSTER", "false", _HANG),
    "arrival at a barrier that counts bytes": (
        "gemm",
        "step > 0 && lane < CLUSTER",
        "lane < CLUSTER",
        _BARRIER,
    ),
    "matrix beyond shared memory": ("gemm", "1024 >> 4", "65536 >> 4", _ADDRESS),
    "multicast beyond the cluster": ("gemm", "(1 << CLUSTER) - 1", "7", _ADDRESS),
    "warp leaves its warpgroup": ("attention", "mbarrier_wait(&q_full, 0);", "if (warp == 1) return;", _HANG),
    "lane leaves its warp": ("attention", "mbarrier_wait(&q_full, 0);", "if (lane == 1) return;", "wgmma"),
}
