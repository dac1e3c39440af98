// Comes before the host code that the C++ compiler builds. It is precompiled.
// The compiler instantiates its templates again in every build, so it has only as much of torch as is needed.
#if defined(MUTKERN_ALL_OF_TORCH)
#include <torch/extension.h>
#elif defined(MUTKERN_NONE_OF_TORCH)
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
namespace py = pybind11;
#else
#include <torch/types.h>
#include <torch/cuda.h>
#include <torch/version.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <ATen/Parallel.h>
namespace torch {
using NoGradGuard = at::NoGradGuard;
}
#endif
#include <cfloat>
#include <climits>
#include <cstring>
#include <iostream>
#include <math.h>
#include <cuda.h>
#include <cuda_runtime.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define MUTKERN_CUDACC 1
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __maxnreg__
#define __maxnreg__(...)
#undef __grid_constant__
#define __grid_constant__
namespace nvcuda::wmma {}
namespace cooperative_groups {}
namespace cub {}

// nvcc gives host code these functions too.
template <class A, class B, class = std::enable_if_t<std::is_scalar_v<A> && std::is_scalar_v<B>>>
constexpr auto min(const A& a, const B& b) { using C = decltype(a + b); return C(b) < C(a) || a != a ? C(b) : C(a); }
template <class A, class B, class = std::enable_if_t<std::is_scalar_v<A> && std::is_scalar_v<B>>>
constexpr auto max(const A& a, const B& b) { using C = decltype(a + b); return C(a) < C(b) || a != a ? C(b) : C(a); }
#if !__GLIBC_PREREQ(2, 42)
inline float rsqrtf(float x) { return 1 / std::sqrt(double(x)); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }
#endif

// cuda_runtime.h has these overloads only for nvcc.
#define MUTKERN_COPY(name, parameters, ...)                                                              \
  template <class T> cudaError_t name##Async parameters { return name(__VA_ARGS__, size, offset, kind); } \
  template <class T> cudaError_t name parameters { return name(__VA_ARGS__, size, offset, kind); }
MUTKERN_COPY(cudaMemcpyToSymbol,
             (const T& symbol, const void* from, size_t size, size_t offset = 0,
              cudaMemcpyKind kind = cudaMemcpyHostToDevice, cudaStream_t = nullptr),
             (const void*)&symbol, from)
MUTKERN_COPY(cudaMemcpyFromSymbol,
             (void* to, const T& symbol, size_t size, size_t offset = 0,
              cudaMemcpyKind kind = cudaMemcpyDeviceToHost, cudaStream_t = nullptr),
             to, (const void*)&symbol)
template <class T> cudaError_t cudaGetSymbolAddress(void** address, const T& symbol) {
  return cudaGetSymbolAddress(address, (const void*)&symbol);
}
template <class T> cudaError_t cudaFuncSetAttribute(T* kernel, cudaFuncAttribute name, int value) {
  return cudaFuncSetAttribute((const void*)kernel, name, value);
}
template <class T> cudaError_t cudaFuncSetCacheConfig(T* kernel, cudaFuncCache choice) {
  return cudaFuncSetCacheConfig((const void*)kernel, choice);
}
template <class T> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, T* kernel) {
  return cudaFuncGetAttributes(attributes, (const void*)kernel);
}

namespace mutkern {
// hook.cpp has these.
const void* here();
void begin_arguments(const void* kernel);
void add_argument(const volatile void* value, size_t size);
void launch_kept(const unsigned* shape, size_t shared);
[[noreturn]] void exit(int status);
[[noreturn]] void unsupported(const char* what);

template <class... Values> void keep(const void* kernel, const Values&... values) {
  begin_arguments(kernel);
  (add_argument(__builtin_addressof(values), sizeof(values)), ...);
}

inline void launch(dim3 grid, dim3 block, size_t shared = 0, cudaStream_t = nullptr) {
  const unsigned shape[] = {grid.x, grid.y, grid.z, block.x, block.y, block.z};
  launch_kept(shape, shared);
}
}  // namespace mutkern
