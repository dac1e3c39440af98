"""CUDA as it is written for nvcc: its standard library, NVIDIA's headers, host code and flags."""

import math

import pytest
import torch

from mutkern.compile import nvrtc, standard_library
from mutkern.device import choose, open_device
from mutkern.device.arguments import bind
from mutkern.device.base import RunOptions, Trace
from mutkern.device.interop.device_code import device_unit
from mutkern.device.interop.launcher import make_unit
from mutkern.errors import MachineError


def run(unit, x, threads=1):
    kernel = nvrtc.compile_unit(unit)
    launch = bind(kernel, (1, 1, 1), (threads, 1, 1), 0, [x])
    open_device(choose("cpu")).load(kernel)(launch, RunOptions(), Trace())
    return x.tolist()


def test_math_on_mixed_types_is_done_in_double_as_by_nvcc():
    source = """#include <cmath>
    __global__ void k(double* y) {
      float x = y[0];
      y[0] = pow(x, 2.0); y[1] = fmax(x, 0.1); y[2] = std::sqrt(threadIdx.x + 2); y[3] = M_SQRT2;
      y[4] = sizeof(pow(x, x)) + sizeof(fma(x, 2, x));
    }"""
    x = 2.0**-4 + 2.0**-27
    y = run(nvrtc.Unit("k.cu", source, "k", 89), torch.full((5,), x, dtype=torch.float64))
    assert y == [pytest.approx(x * x, rel=1e-15), 0.1, math.sqrt(2), math.sqrt(2), 12]


def test_std_cub_and_cooperative_groups_work_together():
    source = """
    #include <cstdint>
    #include <type_traits>
    #include <cooperative_groups.h>
    #include <cub/cub.cuh>
    #include <cuda/std/array>
    static_assert(std::is_same_v<int64_t, long> && std::is_same_v<cuda::std::uint32_t, unsigned>);
    __global__ void k(float* x) {
      using Scan = cub::BlockScan<float, 64>;
      __shared__ Scan::TempStorage space;
      auto tile = cooperative_groups::tiled_partition<64>(cooperative_groups::this_thread_block());
      cuda::std::array<float, 1> v{std::max(x[tile.thread_rank()], 1.f)};
      Scan(space).InclusiveSum(v[0], v[0]);
      x[tile.thread_rank()] = v[0] + tile.shfl(v[0], 63);
    }"""
    assert run(nvrtc.Unit("k.cu", source, "k", 89), torch.zeros(64), 64) == [*range(65, 129)]


def test_wmma_multiplies_matrices():
    source = """#include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void k(float* x) {
      __shared__ __align__(32) __half h[512];
      for (int i = threadIdx.x; i < 512; i += 32) h[i] = x[i];
      __syncwarp();
      fragment<matrix_a, 16, 16, 16, __half, row_major> a; load_matrix_sync(a, h, 16);
      fragment<matrix_b, 16, 16, 16, __half, row_major> b; load_matrix_sync(b, h + 256, 16);
      fragment<accumulator, 16, 16, 16, float> c; fill_fragment(c, 1);
      mma_sync(c, a, b, c);
      store_matrix_sync(x, c, 16, mem_row_major);
    }"""
    x = (torch.arange(512.0) ** 2 % 11).reshape(2, 16, 16)
    expected = (x[0] @ x[1] + 1).tolist()
    assert run(nvrtc.Unit("k.cu", source, "k", 89), x, 32)[0] == expected


def test_only_a_source_that_uses_libcudacxx_gets_it():
    includes = "#include <algorithm>\n#include <limits>\n#include <type_traits>\n"
    assert standard_library.implied_headers(f"{includes}float f(float x);") == ()
    assert standard_library.implied_headers(f"{includes}auto y = std::exp(x);") == ("mutkern_std_math.h",)


def test_a_source_may_define_the_standard_names_itself():
    source = """typedef long long int64_t; constexpr float M_PI = 3;
    __global__ void k(float* x) { *x = M_PI * sizeof(int64_t); }"""
    assert run(nvrtc.Unit("k.cu", source, "k", 89), torch.zeros(1)) == [24]


def test_a_kernel_is_compiled_without_the_hosts_declarations_and_headers(tmp_path):
    (tmp_path / "common.h").write_text("""
    #include <cublas_v2.h>
    #define API extern
    #define INLINE __device__ __forceinline__
    #define SCALER(name, factor) INLINE float name(float x) { return x * factor; }
    extern "C" { API void print(FILE* file); typedef enum { HALF = 2, FULL } precision; }
    static cublasHandle_t handle;
    struct Timer { cudaEvent_t event; ~Timer() { cudaEventDestroy(event); } };
    template <class T, int N = 2> struct Pack { T v[N]; constexpr int size() const { return N; } };
    INLINE float operator+(Pack<float> p, float x) { return p.v[0] + x; }
    SCALER(triple, 3)
    """)
    source = """#include <omp.h>
    #include "common.h"
    namespace ops { __global__ void k(float* x) { Pack<float> p{{*x}}; *x = triple(p + p.size()) + FULL; } }
    int main() { Timer timer; ops::k<<<1, 1>>>(nullptr); }"""
    assert run(device_unit(make_unit(source, "ops::k", 89, [], [tmp_path])), torch.ones(1)) == [12]


def test_a_header_with_two_names_is_included_once(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "one.h").write_text("#pragma once\n__device__ float one() { return 1; }")
    source = '#include "one.h"\n#include "lib/one.h"\n__global__ void k(float* x) { *x = one(); }'
    assert run(make_unit(source, "k", 89, [], [tmp_path, tmp_path / "lib"]), torch.zeros(1)) == [1]


def test_flags_reach_the_compiler_in_each_spelling(tmp_path):
    (tmp_path / "first.h").write_text("#define C 100")
    flags = ["-D", "A=1", "-DB=10", "-I", str(tmp_path), "-include", "first.h", "-std", "c++20", "--ftz=true"]
    flags += [
        "-O3",
        "-Xptxas",
        "-v",
        "-gencode=arch=compute_80,code=sm_80",
        "-Xcompiler",
        "-DA=2",
        "-lineinfo",
    ]
    source = "__global__ void k(float* x) { x[0] = A + B + C; x[1] = __cplusplus / 100; x[2] *= 2; }"
    assert run(make_unit(source, "k", 89, flags), torch.full((3,), 1e-40)) == [111, 2020, 0]


@pytest.mark.parametrize("flags", [["--made-up"], ["-Xptxas", "--fmad=false"], ["-std=c++99"]])
def test_a_flag_that_cannot_be_followed_is_named(flags):
    with pytest.raises(MachineError, match=flags[-1].lstrip("-").partition("=")[0]):
        nvrtc.compile_unit(make_unit("__global__ void k() {}", "k", 89, flags))
