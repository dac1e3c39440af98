"""C++ code that mutkern puts before a source."""

import re

KINDS = ("other", "float", "bfloat", "int", "uint", "bool", "void")

# PTX gives only the size of a parameter, so the compiler is made to write the C++ types into a
# global array: a number for each, as size * 16 + kind * 2 + is-pointer.
# Its short names end in an underscore, so that a flag such as -DT=float does not change them.
REFLECTION = """
struct __half; struct __nv_bfloat16;
namespace mutkern {
template <class T_> struct code { static constexpr int value = sizeof(T_) * 16; };
template <class T_> struct code<const T_> : code<T_> {};
template <class T_> struct code<volatile T_> : code<T_> {};
template <class T_> struct code<const volatile T_> : code<T_> {};
template <class T_> struct code<T_*> {  // a pointer to a pointer is one to 8 opaque bytes
  static constexpr int value = (code<T_>::value % 2 ? 8 * 16 : code<T_>::value) + 1;
};
#define MUTKERN_CODE(T_, kind, size) \\
  template <> struct code<T_> { static constexpr int value = size * 16 + kind * 2; };
MUTKERN_CODE(__half, 1, 2) MUTKERN_CODE(float, 1, 4) MUTKERN_CODE(double, 1, 8)
MUTKERN_CODE(__nv_bfloat16, 2, 2)
MUTKERN_CODE(char, 3, 1) MUTKERN_CODE(signed char, 3, 1) MUTKERN_CODE(short, 3, 2) MUTKERN_CODE(int, 3, 4)
MUTKERN_CODE(long, 3, 8) MUTKERN_CODE(long long, 3, 8) MUTKERN_CODE(unsigned char, 4, 1)
MUTKERN_CODE(unsigned short, 4, 2) MUTKERN_CODE(unsigned, 4, 4) MUTKERN_CODE(unsigned long, 4, 8)
MUTKERN_CODE(unsigned long long, 4, 8) MUTKERN_CODE(bool, 5, 1) MUTKERN_CODE(void, 6, 1)
template <class F_> struct signature;
template <class... A_> struct signature<void (*)(A_...)> {
  int codes[sizeof...(A_) + 1] = {code<A_>::value..., -1};
};
}
"""
# Rules round values to these types, so a source that names one gets its header.
IMPLIED_HEADERS = {"__half": "cuda_fp16.h", "2half": "cuda_fp16.h", "bfloat16": "cuda_bf16.h"}

# NVRTC has no C library. nvcc gives every source these two. `standard_library` has the rest.
MACROS = """
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
"""


def standard_library(source: str) -> str:
    """What nvcc includes in every source. It goes before the source's first line."""
    types = "#include <driver_types.h>\n" if re.search(r"\bcuda[A-Z]\w*_t\b", source) else ""
    return f"#include <cuda_runtime.h>\n{types}#line 1\n"
