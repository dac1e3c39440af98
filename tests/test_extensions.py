"""C++ extensions: the build of their host code, and the interception of their launches.

Precompiling torch's headers takes most of a minute, so the tests that need them are slow ones.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import time
from pathlib import Path

import pytest
import torch
from conftest import TOOLS, needs
from torch.utils import cpp_extension

from mutkern.compile.kernel import CompileError
from mutkern.corpus.program import Program
from mutkern.device import choose, open_device
from mutkern.device.base import InvalidLaunch, RunOptions, cannot_judge
from mutkern.device.interop import extensions, host_build, host_source
from mutkern.device.interop.runtime_calls import NotFollowed
from mutkern.device.runner import Runner
from mutkern.errors import MachineError

NEEDS_NVCC = """
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = '''
template <typename T>
__global__ void scale(const T* x, T* y, T factor) {
  y[blockIdx.x * 4 + threadIdx.x] = x[threadIdx.x] * factor;
}
#define SHAPE <<<2, 4>>>  // only nvcc can read this
void run(size_t x, size_t y) { scale SHAPE ((const float*)x + 1, (float*)y, 3.0f); }
'''
MODULE = '''
#include <pybind11/pybind11.h>
void run(size_t x, size_t y);
PYBIND11_MODULE(scaling, m) { m.def("run", [](size_t x, size_t y, pybind11::list) { run(x, y); }); }
'''
extension = load_inline("scaling", MODULE, SOURCE)


def kernel(x):
    y = torch.empty(8)
    extension.run(x.data_ptr(), y.data_ptr(), [x, y])
    return y
"""


WITHOUT_TORCH = r"""
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
#define DEVICE __device__ __forceinline__
#define DEFINE_KERNEL(name, op) \
  __global__ void name(const float* x, float* y) { \
    y[threadIdx.x] = x[threadIdx.x] op 2; \
  }
DEFINE_KERNEL(plus_two, +)
DEVICE int rank(cg::thread_block block) { return block.thread_rank(); }
__host__ __device__ int blocks(int n) { return max(1, (n + 1) / 2); }
enum class Sign { plus, minus };
namespace ops { namespace {
template <Sign S, int N, typename T>
static __global__ void __launch_bounds__(64) scale(const T* __restrict__ x, T* y, int, T factor = 3) {
  int i = blockIdx.x * N + rank(cg::this_thread_block());
  y[i] = x[i] * factor * (S == Sign::plus ? 1 : -1);
}
} }
extern "C" __global__ void copy(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x]; }
__constant__ float weights[4];
__device__ float total = 100;
__global__ void weigh(const float* x) { atomicAdd(&total, x[threadIdx.x] * weights[threadIdx.x]); }
__global__ void spread(float* y) { y[threadIdx.x] = total + weights[1]; }
__global__ void staged(const float* x, float* y) {
  extern __shared__ float tile[];
  tile[15000 + threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = tile[15003 - threadIdx.x];
}
struct Pair { const float* x; float* y; };
__global__ void paired(Pair p) { p.y[threadIdx.x] = p.x[threadIdx.x]; }

void run(std::string what, size_t from, size_t to) {
  const float* x = (const float*)from;
  float *y = (float*)to, *scratch, own[4];
  static int calls;
  if (what == "template") ops::scale<Sign::minus, 2><<<blocks(4), dim3(2), 0, 0>>>(x + 1, y, 0);
  if (what == "macro") plus_two<<<1, 8 >> 1>>>(x, y);
  if (what == "by address") {
    void* arguments[] = {&x, &y};
    cudaLaunchKernel((void*)copy, 1, 4, arguments, 0, 0);
  }
  if (what == "extended") {
    cudaLaunchConfig_t configuration = {dim3(1), dim3(3)};
    cudaLaunchKernelEx(&configuration, plus_two, x, y);
  }
  if (what == "malloc") {
    cudaMalloc(&scratch, 32);
    cudaMemset(scratch, 0, 32);
    cudaMemcpy(scratch + 1, x + 1, 8, cudaMemcpyDeviceToDevice);
    plus_two<<<1, 4>>>(scratch + 1, y);
    cudaFree(scratch);
  }
  if (what == "symbols") {
    cudaMemcpyToSymbol(weights, x + 1, 16, 0, cudaMemcpyDeviceToDevice);
    weigh<<<1, 4>>>(x);
    spread<<<1, 3>>>(y);
    cudaMemcpyFromSymbol(own, total, 4);
    cudaMemcpy(y + 3, own, 4, cudaMemcpyHostToDevice);
  }
  if (what == "opt in") cudaFuncSetAttribute(staged, cudaFuncAttributeMaxDynamicSharedMemorySize, 61000);
  if (what == "too little") cudaFuncSetAttribute(staged, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000);
  if (what == "opt in" || what == "too little") staged<<<1, 4, 61000>>>(x, y);
  if (what == "refused" || what == "fallback" || what == "exit") copy<<<1, 2048>>>(x, y);
  if (what == "fallback" && cudaGetLastError() != cudaSuccess) copy<<<1, 4>>>(x, y);
  if (what == "exit" && cudaGetLastError() != cudaSuccess) exit(1);
  if (what == "static") copy<<<1, 4>>>(x + calls++, y);
  if (what == "stack") copy<<<1, 4>>>(own, y);
  if (what == "struct") paired<<<1, 4>>>(Pair{x, y});
}
"""
MODULE = """
void run(std::string what, size_t x, size_t y);
PYBIND11_MODULE(plain, m) { m.def("run", run); }
"""
WITH_TORCH = r"""
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAException.h>
template <typename T> __global__ void add(const T* x, const T* bias, T* y, int64_t n) {
  if (threadIdx.x < n) y[threadIdx.x] = x[threadIdx.x] * FACTOR + bias[threadIdx.x];
}
torch::Tensor forward(torch::Tensor x, c10::optional<torch::Tensor> unused) {
  TORCH_CHECK(x.is_cuda() && x.device().type() == torch::kCUDA, "x must be on the GPU");
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  static auto bias = torch::ones({5}, torch::dtype(x.dtype()).device(torch::kCUDA));
  auto y = torch::empty({x.numel() + 1}, x.options());
  int threads = at::cuda::getCurrentDeviceProperties()->warpSize;
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "add", [&] {
    add<<<1, threads, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.flip(0).data_ptr<scalar_t>(), bias.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.numel());
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  cudaDeviceSynchronize();
  return y;
}
"""
DECLARATION = "torch::Tensor forward(torch::Tensor x, c10::optional<torch::Tensor> unused);"
IMPORTS = "import torch\nfrom torch.utils.cpp_extension import load_inline\n"


@pytest.fixture
def nvcc_builds(monkeypatch):
    """torch's CPU build cannot link CUDA code, so nvcc builds without torch's headers, and torch goes on."""
    path = os.pathsep.join([os.environ["PATH"], str(TOOLS / "cuda" / "nvidia" / "cu13" / "bin")])
    names = []

    def build(name, sources, build_directory, **_):
        nvcc = needs("nvcc", shutil.which("nvcc", path=path))
        names.append(name)
        Path(sources[0]).write_text(Path(sources[0]).read_text().replace("#include <torch/extension.h>", ""))
        for source in sources[1:]:
            Path(source).write_text(Path(source).read_text().replace("#include <torch/types.h>", ""))
        includes = [sysconfig.get_path("include"), *cpp_extension.include_paths()]
        words = [nvcc, "-shared", "-Xcompiler=-fPIC", f"-DTORCH_EXTENSION_NAME={name}", *sources]
        words += [f"-I{folder}" for folder in includes]
        words += [flag.replace("-Wl,", "-Xlinker=") for flag in host_build.LINKER_FLAGS]
        subprocess.run([*words, "-o", Path(build_directory, f"{name}.so")], check=True)

    monkeypatch.setattr(cpp_extension, "_write_ninja_file_and_build_library", build)
    monkeypatch.setattr(host_build, "missing_for_nvcc", lambda is_simulated: [])
    monkeypatch.setattr(extensions, "_CUDA_SYMBOL", re.compile("$^"))
    return names


def load(text, device="cpu"):
    return Runner(Program(Path(), (("solution.py", text),), is_external=True), open_device(choose(device)))


def call(runner, dtype=torch.float32):
    return runner([torch.arange(5, dtype=dtype)], RunOptions())[0].tolist()


def without_torch(what, device, source=WITHOUT_TORCH):
    text = f"""{IMPORTS}
extension = load_inline("plain", {MODULE!r}, [{source!r}], extra_cflags=[""], extra_ldflags=[""])
def kernel(x):
    y = torch.empty(4, device="cuda")
    extension.run({what!r}, x.data_ptr(), y.data_ptr())
    return y
"""
    return load(text, device)


def with_torch(device, cpp=DECLARATION, source=WITH_TORCH):
    text = f"""{IMPORTS}
extension = load_inline(
    name="adding", cpp_sources={cpp!r}, cuda_sources={source!r}, functions=["forward"], verbose=True,
    extra_cuda_cflags=["-O3 -DFACTOR=2", "--use_fast_math"], with_cuda=True, keep_intermediates=False,
)
def kernel(x):
    y = extension.forward(x, None)
    assert y.is_cuda
    return y
"""
    return load(text, device)


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ("template", [-3, -6, -9, -12]),
        ("macro", [2, 3, 4, 5]),
        ("by address", [0, 1, 2, 3]),
        ("extended", [2, 3, 4, 0]),
        ("malloc", [3, 4, 2, 2]),
        ("symbols", [122, 122, 122, 120]),
        ("opt in", [3, 2, 1, 0]),
        ("fallback", [0, 1, 2, 3]),
    ],
)
def test_host_code_reaches_its_kernels(device, what, expected):
    assert call(without_torch(what, device)) == expected


def test_a_variant_shares_the_build_and_has_its_own_kernels_and_statics(device):
    first = without_torch("static", device)
    assert call(first) == [0, 1, 2, 3] and call(first) == [1, 2, 3, 4]
    before = host_build.seconds_spent()
    changed = WITHOUT_TORCH.replace("= x[threadIdx.x]; }", "=\n  -x[threadIdx.x]; }")
    assert call(without_torch("static", device, changed)) == [0, -1, -2, -3]
    assert host_build.seconds_spent() == before > 0


@pytest.mark.parametrize("what", ["refused", "exit", "too little"])
def test_a_launch_that_cuda_would_refuse_is_the_codes_fault(device, what):
    with pytest.raises(InvalidLaunch, match=r"invalid launch of (copy|staged)") as caught:
        call(without_torch(what, device))
    assert not cannot_judge(caught.value)


def test_a_pointer_that_cannot_be_followed_is_no_verdict(device):
    with pytest.raises(NotFollowed, match="argument 1 of copy points neither into a tensor") as caught:
        call(without_torch("stack", device))
    assert cannot_judge(caught.value)
    if device == "cuda":
        assert call(without_torch("struct", device)) == [0, 1, 2, 3]
    else:
        with pytest.raises(NotFollowed, match="paired gets a pointer in a struct"):
            call(without_torch("struct", device))


@pytest.mark.parametrize(
    ("new", "error", "message"),
    [
        ("tile[15003 - lane]", CompileError, r'^cuda.cu\(29\): error: identifier "lane" is undefined$'),
        ("at::Half(1)", NotFollowed, "^NVRTC cannot compile staged, although nvcc might: cuda.cu"),
    ],
)
def test_a_kernel_that_does_not_compile_is_blamed_only_if_nvcc_would_agree(new, error, message):
    with pytest.raises(error, match=message):
        call(without_torch("opt in", "cpu", WITHOUT_TORCH.replace("tile[15003 - threadIdx.x]", new)))


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (
            "calls = n;",
            r"^the extension's host code does not build: cuda.cu:37:\d+: error: 'n' was not [^\n]*$",
        ),
        ("cublasHandle_t handle;", "^the extension's host code uses cublas, which needs a GPU$"),
    ],
)
def test_host_code_that_does_not_build_is_explained_in_one_line(new, message):
    with pytest.raises(MachineError, match=message):
        call(without_torch("", "cpu", WITHOUT_TORCH.replace("int calls;", f"int calls; {new}")))


@pytest.mark.parametrize(
    ("cuda", "cpp"),
    [
        ("k<A<1>><<<f<2>(n), (n >> 1)>>>(g(x), y);", "k<A<1>>(g(x), y), mutkern::launch(f<2>(n), (n >> 1));"),
        ("k << <1, 2 >> > ();", "k  (), mutkern::launch(1, 2 );"),
        ('puts("k<<<1, 1>>>() __global__");', 'puts("k<<<1, 1>>>() __global__");'),
        (
            "struct A { int a; __device__ A(int b) : a{b} { f(); } };",
            "struct A { int a; __device__ A(int b) : a{b} %s };",
        ),
        ("struct F { __device__ int operator()(int a) const { return a; } };", "struct F {  };"),
        ("__device__ int table[2] = {1, 2};", "__device__ int table[2] = {1, 2};"),
        (
            "__global__ void k(const size_t, float (*a)[4], A<int, 2> b, T... c) { f(); }",
            "__global__ void k(const size_t mutkern_0, float (*a)[4], A<int, 2> b, T... c) "
            "{ mutkern::keep(mutkern::here(), mutkern_0, a, b, c...); }",
        ),
    ],
)
def test_cuda_is_rewritten_as_cpp(cuda, cpp):
    assert host_source.as_cpp(cuda, is_simulated=False) == cpp.replace("%s", host_source._DEVICE_BODY)


@pytest.mark.slow
def test_torchs_cuda_interface_works_on_both_devices(device):
    runner = with_torch(device)
    assert call(runner) == call(runner) == [9, 7, 5, 3, 1, 0]
    assert call(with_torch(device), torch.float64) == [9, 7, 5, 3, 1, 0]
    started = time.monotonic()
    with_torch(device).load()
    assert time.monotonic() - started < 0.5


@pytest.mark.slow
def test_extensions_with_and_without_cuda_work_side_by_side(device):
    shared = "struct Step { float by; };\n"
    kernel = "__global__ void step(float* x, Step s) { x[threadIdx.x] += s.by; }\n"
    launch = "void f(at::Tensor x, float by) { step<<<1, 5>>>(x.data_ptr<float>(), {by}); }"
    cpp, cuda = shared + "void f(at::Tensor x, float by);", shared + kernel + launch
    text = f"""{IMPORTS}
first = load_inline("same", {cpp!r}, {cuda!r}, None, "f")
second = load_inline("same", "at::Tensor f(at::Tensor x) {{ TORCH_CHECK(x.is_cuda()); return x * 2; }}",
                     functions={{"f": "doubles"}}, with_pytorch_error_handling=False)
def kernel(x):
    first.f(x, 1)
    return second.f(x)
"""
    assert call(load(text, device)) == [2, 4, 6, 8, 10]


@pytest.mark.slow
def test_a_function_that_is_declared_otherwise_than_defined_is_named():
    with pytest.raises(ImportError, match=r"undefined symbol: forward\(at::Tensor const&"):
        with_torch("cpu", DECLARATION.replace("torch::Tensor x", "const torch::Tensor& x")).load()


@pytest.mark.gpu
def test_host_code_can_call_cublas():
    source = """
    #include <ATen/cuda/CUDAContext.h>
    #include <cublas_v2.h>
    __global__ void add_one(float* x) { x[threadIdx.x] += 1; }
    torch::Tensor forward(torch::Tensor x, c10::optional<torch::Tensor>) {
      const float factor = 3;
      auto y = x.clone();
      cublasSscal(at::cuda::getCurrentCUDABlasHandle(), 5, &factor, y.data_ptr<float>(), 1);
      add_one<<<1, 5>>>(y.data_ptr<float>());
      return y;
    }"""
    assert call(with_torch("cuda", source=source)) == [1, 4, 7, 10, 13]


@pytest.mark.slow
def test_one_build_with_nvcc_launches_each_variants_own_kernel(nvcc_builds):
    assert call(load(NEEDS_NVCC)) == [3, 6, 9, 12] * 2
    assert call(load(NEEDS_NVCC.replace("* factor", "+ factor"))) == [4, 5, 6, 7] * 2
    assert len(nvcc_builds) == 1


@pytest.mark.gpu
@pytest.mark.slow
def test_what_only_nvcc_can_read_is_built_with_it():
    source = WITH_TORCH.replace("add<<<1, threads, 0, at::cuda::getCurrentCUDAStream()>>>", "add SHAPE")
    assert call(with_torch("cuda", source=f"#define SHAPE <<<1, 32>>>\n{source}")) == [9, 7, 5, 3, 1, 0]


def test_an_extension_from_files_says_what_it_needs(tmp_path):
    (path := tmp_path / "k.cu").write_text("__global__ void k() {}")
    with pytest.raises(MachineError, match="needs a GPU, nvcc and ninja, and this run lacks a GPU"):
        load(f"from torch.utils.cpp_extension import load\nload('k', [{str(path)!r}])").load()


def test_an_extension_that_is_no_module_is_refused():
    with pytest.raises(MachineError, match="scaling is not a Python module"):
        load(NEEDS_NVCC.replace("MODULE, SOURCE)", "MODULE, SOURCE, is_python_module=False)")).load()


@pytest.mark.parametrize(
    "complaint",
    [
        "/usr/bin/ld: cannot find -lcudart: No such file or directory",
        "main.cpp:3:1: error: 'gate' was not declared in this scope",
        'cuda.cu(7): error: identifier "n" is undefined',
    ],
)
def test_a_failed_build_gives_the_tools_own_words(complaint):
    log = (
        f"Error building extension 'x': [1/3] c++ -Werror a.o\nFAILED: x.so\n{complaint}\ncollect2: error: 1"
    )
    assert host_build.first_error_line(log) == complaint
