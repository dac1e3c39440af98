"""C++ code that mutkern puts before a source, and the standard headers that NVRTC lacks."""

KINDS = ("other", "float", "bfloat", "int", "uint", "bool", "void")

# PTX gives only the size of a parameter, so the compiler is made to write the C++ types into a
# global array: a number for each, as size * 16 + kind * 2 + is-pointer.
REFLECTION = """
struct __half; struct __nv_bfloat16;
namespace mutkern {
template <class T> struct code { static constexpr int value = sizeof(T) * 16; };
template <class T> struct code<const T> : code<T> {};
template <class T> struct code<volatile T> : code<T> {};
template <class T> struct code<const volatile T> : code<T> {};
template <class T> struct code<T*> {  // a pointer to a pointer is one to 8 opaque bytes
  static constexpr int value = (code<T>::value % 2 ? 8 * 16 : code<T>::value) + 1;
};
#define MUTKERN_CODE(T, kind, size) \\
  template <> struct code<T> { static constexpr int value = size * 16 + kind * 2; };
MUTKERN_CODE(__half, 1, 2) MUTKERN_CODE(float, 1, 4) MUTKERN_CODE(double, 1, 8)
MUTKERN_CODE(__nv_bfloat16, 2, 2)
MUTKERN_CODE(char, 3, 1) MUTKERN_CODE(signed char, 3, 1) MUTKERN_CODE(short, 3, 2) MUTKERN_CODE(int, 3, 4)
MUTKERN_CODE(long, 3, 8) MUTKERN_CODE(long long, 3, 8) MUTKERN_CODE(unsigned char, 4, 1)
MUTKERN_CODE(unsigned short, 4, 2) MUTKERN_CODE(unsigned, 4, 4) MUTKERN_CODE(unsigned long, 4, 8)
MUTKERN_CODE(unsigned long long, 4, 8) MUTKERN_CODE(bool, 5, 1) MUTKERN_CODE(void, 6, 1)
template <class F> struct signature;
template <class... A> struct signature<void (*)(A...)> {
  int codes[sizeof...(A) + 1] = {code<A>::value..., -1};
};
}
"""
# Rules round values to these types, so a source that names one gets its header.
IMPLIED_HEADERS = {"__half": "cuda_fp16.h", "2half": "cuda_fp16.h", "bfloat16": "cuda_bf16.h"}

# NVRTC has no C library. nvcc gives every source these two, and the rest through the headers below.
MACROS = """
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
"""
STANDARD_NAMES = """
#pragma once
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long uint64_t; typedef unsigned long uintptr_t;
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define FLT_MAX 3.40282347e38f
#define FLT_MIN 1.17549435e-38f
#define FLT_EPSILON 1.19209290e-7f
#define DBL_MAX 1.7976931348623157e308
#define M_PI 3.14159265358979323846
#define M_LN2 0.69314718055994530942
#define M_LOG2E 1.44269504088896340736
#define M_SQRT1_2 0.70710678118654752440
#define M_2_SQRTPI 1.12837916709551257390
"""
_C_LIBRARY = ("stdint", "stddef", "stdio", "float", "limits", "math", "assert")
_HEADER_NAMES = ("cuda.h", "cuda_runtime.h", *(f"{n}.h" for n in _C_LIBRARY), *(f"c{n}" for n in _C_LIBRARY))
STANDARD_HEADERS = dict.fromkeys(_HEADER_NAMES, '#include "mutkern_standard.h"\n')
STANDARD_HEADERS["mutkern_standard.h"] = STANDARD_NAMES

_NAMES_IN_STD = (
    "abs fabs exp exp2 log log2 log1p expm1 sqrt pow tanh erf floor ceil round sin cos fma fmin fmax "
    "isnan isinf isfinite size_t int32_t int64_t"
)
_STD = """
template <class T> constexpr __device__ T min(T a, T b) { return b < a ? b : a; }
template <class T> constexpr __device__ T max(T a, T b) { return a < b ? b : a; }
template <class T> struct numeric_limits;
#define MUTKERN_LIMIT(T, name, value) static constexpr __device__ T name() { return value; }
#define MUTKERN_LIMITS(T, a, b, c, d, e) template <> struct numeric_limits<T> { MUTKERN_LIMIT(T, min, a) \\
  MUTKERN_LIMIT(T, max, b) MUTKERN_LIMIT(T, lowest, c) MUTKERN_LIMIT(T, epsilon, d) \\
  MUTKERN_LIMIT(T, infinity, e) };
MUTKERN_LIMITS(float, FLT_MIN, FLT_MAX, -max(), FLT_EPSILON, INFINITY)
MUTKERN_LIMITS(double, 2.2250738585072014e-308, DBL_MAX, -max(), 2.220446049250313e-16, INFINITY)
MUTKERN_LIMITS(int, INT_MIN, INT_MAX, min(), 0, 0)
"""


def standard_library(source: str) -> str:
    """The parts of `std` that device code for nvcc may use. They go before the source's first line."""
    imports = " ".join(f"using ::{name};" for name in _NAMES_IN_STD.split())
    namespace = f"namespace std {{ {imports}{_STD}}}\n" if "std::" in source else ""
    return f"#include <cuda_runtime.h>\n{namespace}#line 1\n"
