"""The forms of CUDA's templates and operators, whose uses cannot be read from a declaration."""

import itertools
import re

from sweep.cuda_forms import CudaForm

_GROUP_HEADERS = tuple(f"cooperative_groups{part}.h" for part in ("", "/reduce", "/scan", "/memcpy_async"))
_BLOCK = "namespace cg = cooperative_groups; auto block = cg::this_thread_block();"
_GROUPS = {
    **{f"tile<{size}>": f"auto g = cg::tiled_partition<{size}>(block);" for size in (4, 32, 64)},
    "coalesced": "if (t % 3 == 0) return; auto g = cg::coalesced_threads();",
    "labeled": "auto g = cg::labeled_partition(cg::tiled_partition<32>(block), t % 3);",
    "binary": "auto g = cg::binary_partition(cg::tiled_partition<32>(block), t % 5 < 2);",
}
# The methods that a kind of group lacks. Only a tile within a warp has shfl_xor.
_LACKS = {"tile<4>": "", "tile<32>": "", "tile<64>": r"shfl_\w+|ballot|match_\w+"}
_OF_ANY_GROUP = ["g.thread_rank()", "g.num_threads()", "(g.sync(), t)", "(cg::sync(g), t)"]
_OF_TILES = ["g.meta_group_rank()", "g.meta_group_size()", "g.any(a > 2)", "g.all(a > -3)", "g.ballot(a > 0)"]
_OF_TILES += ["g.match_any(a)", "g.match_all(a / 3, b)", "cg::invoke_one_broadcast(g, [] { return 7; })"]
_OF_TILES += [f"cg::reduce(g, a, cg::bit_{name}<int>())" for name in ("and", "or", "xor")]
_OF_VALUES = ["g.shfl(a, 2)", "g.shfl_up(a, 1)", "g.shfl_down(a, 2)", "g.shfl_xor(a, 3)"]
_OF_VALUES += [f"cg::reduce(g, a, cg::{name}<decltype(a)>())" for name in ("plus", "less", "greater")]
_OF_VALUES += ["cg::inclusive_scan(g, a)", "cg::exclusive_scan(g, a)"]
_STAGE = "__shared__ __align__(16) int s[128];"
_WHOLE = {
    "block indices": "PUT(0, block.group_index().x + block.thread_index().x + block.dim_threads().x);",
    "block.sync": f"{_STAGE} s[t] = a; block.sync(); PUT(0, s[127 - t]);",
    "block.barrier_arrive": f"{_STAGE} s[t] = a; auto token = block.barrier_arrive(); "
    "block.barrier_wait(static_cast<decltype(token)&&>(token)); PUT(0, s[127 - t]);",
    "tiled_partition at run time": "auto g = cg::tiled_partition(block, 8); g.sync(); "
    "PUT(0, g.thread_rank());",
    "this_thread": "PUT(0, cg::this_thread().num_threads());",
    "memcpy_async": f"{_STAGE} cg::memcpy_async(block, s, A, sizeof(s)); cg::wait(block); "
    f"PUT(0, s[127 - t]);",
}
_GRID = {
    "grid indices": "auto g = cg::this_grid(); PUT(0, g.thread_rank() + g.num_blocks() + g.block_rank());",
    "grid.sync": "auto g = cg::this_grid(); B[t] = a; g.sync(); int v = B[255 - t]; g.sync(); B[t] = v + 1; "
    "g.sync(); PUT(0, B[(t + 64) % 256]);",
}


def _cooperative_groups():
    def form(label, body, type="int", grid=1, block=128):
        operands = ((type, "small"), ("int", "small"))
        return CudaForm(
            "cooperative groups", label, f"{_BLOCK} {body}", operands, _GROUP_HEADERS, grid, block
        )

    for group, make in _GROUPS.items():
        offers = re.compile(f"(?!g.({_LACKS.get(group, 'shfl_xor')})\\()").match
        for use in filter(offers, (*_OF_ANY_GROUP, *_OF_TILES)):
            yield form(f"{group} {use}", f"{make} PUT(0, {use});")
        for use, type in itertools.product(
            filter(offers, _OF_VALUES), ("int", "long long", "float", "double", "__half")
        ):
            yield form(f"{group} {use} [{type}]", f"{make} PUT(0, {use});", type)
    yield from (form(label, body) for label, body in _WHOLE.items())
    yield from (form(label, body, grid=8, block=32) for label, body in _GRID.items())


_SHAPES = ((16, 16, 16), (32, 8, 16), (8, 32, 16))
# The shapes, the type of a fragment's elements, that of the array it is loaded from, and the accumulator's.
_PRODUCTS = [
    *((_SHAPES, "__half", "__half", sums) for sums in ("float", "__half")),
    (_SHAPES, "__nv_bfloat16", "__nv_bfloat16", "float"),
    *((_SHAPES, type, type, "int") for type in ("signed char", "unsigned char")),
    (((16, 16, 8),), "precision::tf32", "float", "float"),
    (((8, 8, 4),), "double", "double", "double"),
    *((((8, 8, 32),), f"experimental::precision::{type}", "int", "int") for type in ("s4", "u4")),
    (((8, 8, 128),), "experimental::precision::b1", "int", "int"),
]


def _wmma():
    """A fragment's layout is not documented, but kernels rely on it. So the fragments are outputs too."""
    layouts = itertools.product(("row", "col"), repeat=2)
    for (shapes, element, stored, sums), (left, right) in itertools.product(_PRODUCTS, list(layouts)):
        for shape in shapes:
            size = ", ".join(map(str, shape))
            stride = 128 if element.endswith("b1") else 32
            start = f"""using namespace nvcuda::wmma;
                __shared__ __align__(32) {stored} p[1024], q[1024]; __shared__ __align__(32) {sums} r[1024];
                for (int i = t; i < 1024; i += 32) {{ p[i] = A[i]; q[i] = B[i]; r[i] = C[i]; }}
                __syncwarp();
                fragment<matrix_a, {size}, {element}, {left}_major> x; load_matrix_sync(x, p, {stride});
                fragment<matrix_b, {size}, {element}, {right}_major> y; load_matrix_sync(y, q, {stride});
                fragment<accumulator, {size}, {sums}> z; load_matrix_sync(z, r, 32, mem_{left}_major);"""
            product = f"""{"bmma" if element.endswith("b1") else "mma"}_sync(z, x, y, z);
                store_matrix_sync(r, z, {max(shape[:2])}, mem_{right}_major); __syncwarp();
                for (int i = t; i < {max(shape[:2]) ** 2}; i += 32) put_at(out, i, r[i]);"""
            fragments = " ".join(
                f"for (int i = 0; i < sizeof({name}.x) / 4; i++) "
                f"put_at(out + {k} * OUTPUT_BYTES, 32 * i + t, ((unsigned*){name}.x)[i]);"
                for k, name in enumerate("xyz")
            )
            kind = "edges" if sums == "int" else "angles"
            operands = ((stored, kind), (stored, kind), (sums, "small" if sums == "int" else "angles"))
            label = f"{size} {element} {sums} {left} {right}"
            yield CudaForm("wmma", f"product {label}", start + product, operands, ("mma.h",), block=32)
            if left == right:
                yield CudaForm(
                    "wmma", f"fragments {label}", start + fragments, operands, ("mma.h",), block=32
                )


# Each with the number of registers of A, B and C. tests/mma_cases.py has the usual shapes.
_RARE_PRODUCTS = {
    "m8n8k4.row.col.f64.f64.f64.f64": ("double", 1, 1, 2),
    "m8n8k16.row.col.s32.s8.u8.s32": ("int", 1, 1, 2),
    "m8n8k32.row.col.s32.s4.u4.s32": ("int", 1, 1, 2),
    "m16n8k32.row.col.s32.s4.s4.s32": ("int", 2, 1, 4),
    "m16n8k64.row.col.s32.u4.s4.s32": ("int", 4, 2, 4),
    "m8n8k128.row.col.s32.b1.b1.s32.and.popc": ("int", 1, 1, 2),
    "m16n8k256.row.col.s32.b1.b1.s32.xor.popc": ("int", 4, 2, 4),
}


def _mma():
    for opcode, (type, *counts) in _RARE_PRODUCTS.items():
        letter, numbers = "d" if type == "double" else "r", itertools.count()
        c, a, b = ("{" + ", ".join(f"%{next(numbers)}" for _ in range(counts[k])) + "}" for k in (2, 0, 1))
        sums = ", ".join(f'"+{letter}"(C[32 * {i} + t])' for i in range(counts[2]))
        given = ", ".join(
            f'"{letter}"({x}[32 * {i} + t])' for k, x in enumerate("AB") for i in range(counts[k])
        )
        body = f"""asm("mma.sync.aligned.{opcode} {c}, {a}, {b}, {c};" : {sums} : {given});
            for (int i = 0; i < {counts[2]}; i++) put_at(out, 32 * i + t, C[32 * i + t]);"""
        yield CudaForm(
            "wmma", f"mma {opcode}", body, ((type, "angles" if type == "double" else "edges"),) * 3, block=32
        )


def _small_floats():
    uses = ["a + b", "a - b", "a * b", "a / b", "-a", "++a", "a *= b", "a == b", "a != b", "a < b", "a >= b"]
    for type in ("__half", "__half2", "__nv_bfloat16", "__nv_bfloat162"):
        family = "CUDA half" if "half" in type else "CUDA bf16"
        yield from (
            CudaForm(family, f"{use} [{type}]", f"PUT(0, {use});", ((type, "edges"),) * 2) for use in uses
        )
    sources = ("float", "double", "__half", "__nv_bfloat16", "int")
    pairs = [(f"__nv_fp8_{f}", type, "float") for f in ("e4m3", "e5m2") for type in sources]
    pairs += [(f"__nv_fp8x2_{f}", type, "float2") for f in ("e4m3", "e5m2") for type in ("float2", "__half2")]
    for narrow, type, wide in pairs:
        body = f"{narrow} v(a); PUT(0, v.__x); PUT(1, {wide}(v));"
        yield CudaForm("CUDA half", f"{narrow}({type})", body, ((type, "edges"),), ("cuda_fp8.h",))


_CUB = {
    "BlockReduce<T, 64>": "T v = Op(s).Sum(a); if (t == 0) PUT(0, v);",
    "BlockScan<T, 64>": "Op(s).InclusiveSum(a, a); PUT(0, a);",
    "BlockRadixSort<T, 64, 2>": "T v[] = {a, b}; Op(s).Sort(v); PUT(0, v[0]); PUT(1, v[1]);",
    "BlockMergeSort<T, 64, 2>": "T v[] = {a, b}; Op(s).Sort(v, [](T x, T y) { return x < y; }); "
    "PUT(0, v[0]);",
    "BlockLoad<T, 64, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>": "T v[4]; Op(s).Load(A, v); PUT(0, v[3]);",
    "WarpReduce<T>": "if (t >= 32) return; T v = Op(s).Sum(a); if (t == 0) PUT(0, v);",
    "WarpScan<T>": "if (t >= 32) return; Op(s).ExclusiveSum(a, a); PUT(0, a);",
}
_BARRIER = f"""{_STAGE} __shared__ cuda::barrier<cuda::thread_scope_block> bar;
    if (t == 0) init(&bar, 64); __syncthreads();"""
_LIBCUDACXX = {
    "barrier": f"{_BARRIER} s[t] = a; bar.arrive_and_wait(); a = s[63 - t]; bar.arrive_and_wait(); "
    f"PUT(0, a);",
    "memcpy_async on a barrier": f"{_BARRIER} cuda::memcpy_async(s + t, A + t, "
    f"cuda::aligned_size_t<4>(4), bar);"
    "bar.arrive_and_wait(); PUT(0, s[63 - t]);",
    "pipeline": f"""{_STAGE} auto p = cuda::make_pipeline(); p.producer_acquire();
        cuda::memcpy_async(s + t, A + t, cuda::aligned_size_t<4>(4), p); p.producer_commit();
        p.consumer_wait();
        __syncthreads(); PUT(0, s[63 - t]);""",
    "atomic_ref": "cuda::atomic_ref<int, cuda::thread_scope_device> r(A[t]); PUT(0, r.fetch_max(b)); "
    "r.store(r.load() + 1); PUT(1, r.exchange(2));",
}
_LANGUAGE = {
    "switch": "switch (t % 16) {"
    + "".join(
        f"case {i}: a = B[{i * i}] * {i} {'+-*^'[i % 4]} A[t + {i}]; B[t + 512] = {i}; break;"
        for i in range(15)
    )
    + "} PUT(0, a);",
    "table of pointers": "static __device__ int u = 3, v = 4; "
    "static __device__ int* p[] = {&u, &v}; PUT(0, *p[t % 2]);",
    "local array": "int v[40]; for (int i = 0; i < 40; i++) v[i] = A[t + i]; PUT(0, v[b + 3]);",
    "division of 64 bits": "PUT(0, ((long long)a << 40) / (b | 1)); "
    "PUT(1, ((long long)a << 40) % (b * 99991 | 1));",
    "address spaces": f"{_STAGE} int* p = a > 0 ? s : A; PUT(0, __isShared(p)); PUT(1, __isGlobal(p));",
    "clock": "long long start = clock64(); PUT(0, clock64() >= start);",
    "__pipeline_memcpy_async": f"{_STAGE} __pipeline_memcpy_async(s + t, A + t, 4); __pipeline_commit(); "
    "__pipeline_wait_prior(0); __syncthreads(); PUT(0, s[63 - t]);",
    "named barriers": f"""{_STAGE} if (t < 32) {{ s[t] = a; asm volatile("bar.arrive 2, 64;" ::: "memory"); }}
        else {{ asm volatile("bar.sync 2, 64;" ::: "memory"); PUT(0, s[t - 32]); }}""",
    **{
        f"%lanemask_{name}": f'unsigned v; asm("mov.u32 %0, %%lanemask_{name};" : "=r"(v)); PUT(0, v);'
        for name in ("eq", "lt", "le", "gt", "ge")
    },
}


def _libraries():
    family, integers = "CUB, libcu++ and the language", (("int", "small"),) * 2
    for (name, use), type in itertools.product(_CUB.items(), ("int", "float", "double")):
        body = f"using T = {type}; using Op = cub::{name}; __shared__ Op::TempStorage s; {use}"
        yield CudaForm(family, f"{name} [{type}]", body, ((type, "small"),) * 2, ("cub/cub.cuh",))
    headers = ("cuda/atomic", "cuda/barrier", "cuda/pipeline")
    yield from (CudaForm(family, label, body, integers, headers) for label, body in _LIBCUDACXX.items())
    yield from (
        CudaForm(family, label, body, integers, ("cuda_pipeline.h",)) for label, body in _LANGUAGE.items()
    )


def forms():
    return [*_cooperative_groups(), *_wmma(), *_mma(), *_small_floats(), *_libraries()]
