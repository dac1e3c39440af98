"""Gives device code the C and C++ libraries that nvcc takes from the host, and that NVRTC lacks.

`std` is NVIDIA's libcu++. One of its headers takes fifty times as long to compile as a small kernel, so the
usual header names are cheap, and a source gets libcu++ only if it uses a name from it.
"""

import functools
import re

_C_HEADER, _STD_MATH = "mutkern_c.h", "mutkern_std_math.h"
# These headers of the runtime insist that uint64_t is an `unsigned long long`.
_LONG_LONG, _NEED_LONG_LONG = "mutkern_long_long.h", r"(cuda_pipeline|cuda_awbarrier|memcpy_async)\w*\.h"

_SIZES = {8: "char", 16: "short", 32: "int", 64: "long"}
_TYPES = {
    f"{prefix}int{width}_t": f"{sign} {_SIZES[bits]}"
    for prefix, sign in (("", "signed"), ("u", "unsigned"))
    for width, bits in (
        *((f"{kind}{bits}", bits) for kind in ("", "_least", "_fast") for bits in _SIZES),
        ("ptr", 64),
        ("max", 64),
    )
}
_MACROS = dict(
    pair.split("=")
    for pair in """
    CHAR_BIT=8 SCHAR_MAX=127 SCHAR_MIN=(-128) UCHAR_MAX=255 SHRT_MAX=32767 SHRT_MIN=(-32768) USHRT_MAX=65535
    INT_MAX=2147483647 INT_MIN=(-INT_MAX-1) UINT_MAX=4294967295u
    LONG_MAX=9223372036854775807l LONG_MIN=(-LONG_MAX-1) ULONG_MAX=18446744073709551615ul
    LLONG_MAX=9223372036854775807ll LLONG_MIN=(-LLONG_MAX-1) ULLONG_MAX=18446744073709551615ull
    INT8_MAX=127 INT8_MIN=(-128) UINT8_MAX=255 INT16_MAX=32767 INT16_MIN=(-32768) UINT16_MAX=65535
    INT32_MAX=INT_MAX INT32_MIN=INT_MIN UINT32_MAX=UINT_MAX INT64_MAX=LONG_MAX INT64_MIN=LONG_MIN
    UINT64_MAX=ULONG_MAX SIZE_MAX=ULONG_MAX PTRDIFF_MAX=LONG_MAX PTRDIFF_MIN=LONG_MIN INTMAX_MAX=LONG_MAX
    INTPTR_MAX=LONG_MAX UINTPTR_MAX=ULONG_MAX UINTMAX_MAX=ULONG_MAX
    INT32_C(n)=n UINT32_C(n)=n##u INT64_C(n)=n##l UINT64_C(n)=n##ul
    FLT_MAX=3.40282347e38f FLT_MIN=1.17549435e-38f FLT_EPSILON=1.19209290e-7f
    DBL_MAX=1.7976931348623157e308 DBL_MIN=2.2250738585072014e-308 DBL_EPSILON=2.220446049250313e-16
    HUGE_VALF=INFINITY HUGE_VAL=((double)INFINITY)
    M_E=2.7182818284590452354 M_LOG2E=1.44269504088896340736 M_LOG10E=0.43429448190325182765
    M_LN2=0.69314718055994530942 M_LN10=2.30258509299404568402 M_PI=3.14159265358979323846
    M_PI_2=1.57079632679489661923 M_PI_4=0.78539816339744830962 M_1_PI=0.31830988618379067154
    M_2_PI=0.63661977236758134308 M_2_SQRTPI=1.12837916709551257390 M_SQRT2=1.41421356237309504880
    M_SQRT1_2=0.70710678118654752440
    """.split()  # noqa: SIM905
)
_ALIASES = {"uint": "unsigned", "ushort": "unsigned short", "ssize_t": "long"}  # from <sys/types.h>
_C_NAMES = (*_TYPES, *(name.partition("(")[0] for name in _MACROS))
_TYPEDEFS = " ".join(f"typedef {type} {name};" for name, type in _TYPES.items())
# libcu++ would make int64_t a `long long`, where nvcc has a `long`. Whichever header comes first decides.
_C_LIBRARY = f"""#pragma once
#ifndef _CUDA_STD_CSTDINT
#define _CUDA_STD_CSTDINT
#ifndef MUTKERN_LONG
#define MUTKERN_LONG long
#endif
{_TYPEDEFS.replace("unsigned long", "unsigned MUTKERN_LONG")}
namespace cuda {{ namespace std {{ inline namespace __4 {{
{" ".join(f"using ::{name};" for name in _TYPES)}
}} }} }}
#endif
""" + "".join(f"#ifndef {n.partition('(')[0]}\n#define {n} {value}\n#endif\n" for n, value in _MACROS.items())

# The functions of <cmath>, by their number of arguments. NVRTC has them for float and for double.
_MATH = {
    1: "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor ilogb "
    "isfinite isinf isnan lgamma llrint llround log log10 log1p log2 logb lrint lround nearbyint rint round "
    "signbit sin sinh sqrt tan tanh tgamma trunc",
    2: "atan2 copysign fdim fmax fmin fmod hypot nextafter pow remainder",
    3: "fma",
}
_ARITIES = {name: count for count, names in _MATH.items() for name in names.split()}
_WITH_SUFFIX = [f"{name}f" for name in _ARITIES if not name.startswith(("is", "signbit"))]
_OTHERS = "abs frexp ldexp modf scalbn memcpy memset printf size_t ptrdiff_t"
_GLOBAL_IN_STD = (*_ARITIES, *_WITH_SUFFIX, *_OTHERS.split(), *_TYPES)

# C++ computes in double if an argument is an integer, or if the arguments' types differ.
_PROMOTION = """namespace mutkern {
template <class T_> struct number { static constexpr int kind = __is_enum(T_) ? 1 : 0; };
#define MUTKERN_NUMBER(T_, k) template <> struct number<T_> { static constexpr int kind = k; };
#define MUTKERN_INTEGER(T_) MUTKERN_NUMBER(signed T_, 1) MUTKERN_NUMBER(unsigned T_, 1)
MUTKERN_INTEGER(char) MUTKERN_INTEGER(short) MUTKERN_INTEGER(int) MUTKERN_INTEGER(long)
MUTKERN_INTEGER(long long) MUTKERN_NUMBER(char, 1) MUTKERN_NUMBER(bool, 1)
MUTKERN_NUMBER(float, 2) MUTKERN_NUMBER(double, 4)
template <bool> struct only_if {};
template <> struct only_if<true> { using type = int; };
template <class A_, class B_ = A_, class C_ = A_, int a_ = number<A_>::kind, int b_ = number<B_>::kind,
          int c_ = number<C_>::kind>
using if_promoted = typename only_if<(a_ * b_ * c_ != 0 && (a_ | b_ | c_) != 2 && (a_ | b_ | c_) != 4)>::type;
}
"""

# The names in `std` that each header of libcu++ gives.
_LIBCUDACXX = {
    "type_traits": r"is_\w+|(enable_if|conditional|decay|common_type|underlying_type|invoke_result|void)(_t)?"
    r"|(remove|add|make)_(c?v(ref)?|const|volatile|\w*reference|pointer|extent|(un)?signed)(_t)?"
    r"|(true|false)_type|(integral|bool)_constant|((con|dis)junction|negation|alignment_of|extent)(_v)?",
    "limits": "numeric_limits",
    "utility": r"swap|pair|make_pair|declval|exchange|as_const|\w*(index|integer)_sequence\w*",
    "cstddef": "byte|nullptr_t|max_align_t",
    "algorithm": r"min|max|minmax|clamp|(min|max)_element|(lower|upper)_bound|fill|fill_n|copy|copy_n",
    "functional": "plus|minus|multiplies|less|greater|less_equal|greater_equal|equal_to|invoke",
    "tuple": r"tuple\w*|make_tuple|tie|apply",
    "bit": r"bit_(cast|ceil|floor|width)|popcount|count[lr]_(zero|one)|has_single_bit",
    "numeric": "accumulate|gcd|lcm|iota",
    **{name: name for name in ("array", "complex", "optional", "span")},
}
_CUB = {
    "block": "adjacent_difference discontinuity exchange histogram load merge_sort radix_rank radix_sort "
    "reduce scan shuffle store",
    "warp": "exchange load merge_sort reduce scan store",
    "thread": "load operators reduce store",
}


def _from_libcudacxx(header: str) -> str:
    # Before CUDA 13.2 the algorithms were there, but had no public header.
    old = f"#if !__has_include(<cuda/std/{header}>)\n#include <cuda/std/__{header}_>\n#else\n"
    include = f"#include <cuda/std/{header}>\n"
    text = f"{old}{include}#endif\n" if header == "algorithm" else include
    return f"#pragma once\n#include <{_C_HEADER}>\n{text}namespace std {{ using namespace cuda::std; }}\n"


_C_HEADERS = "assert float inttypes limits math stdbool stddef stdint stdio stdlib string"
_CHEAP_HEADERS = (
    *(spelling for name in _C_HEADERS.split() for spelling in (f"{name}.h", f"c{name}")),
    *("cuda_runtime.h", "initializer_list", *_LIBCUDACXX),
)
HEADERS = {
    **dict.fromkeys(_CHEAP_HEADERS, f"#include <{_C_HEADER}>\n"),
    **{f"mutkern_std_{header}.h": _from_libcudacxx(header) for header in _LIBCUDACXX},
    **{f"mutkern_{name}.h": f"typedef {type} {name};\n" for name, type in _ALIASES.items()},
    "cuda.h": f"#pragma once\n#include <{_C_HEADER}>\n"
    "typedef struct alignas(64) CUtensorMap_st { unsigned long long opaque[16]; } CUtensorMap;\n",
    _C_HEADER: _C_LIBRARY,
    _LONG_LONG: "#define MUTKERN_LONG long long\n",
    _STD_MATH: f"#pragma once\n#include <{_C_HEADER}>\n"
    f"namespace std {{ {' '.join(f'using ::{name};' for name in _GLOBAL_IN_STD)} }}\n",
    # The real one refuses NVRTC, because it also has the algorithms that the host launches.
    "cub/cub.cuh": "".join(
        f"#include <cub/{level}/{level}_{name}.cuh>\n" for level in _CUB for name in _CUB[level].split()
    ),
}


@functools.lru_cache(maxsize=1024)
def implied_headers(text: str) -> tuple[str, ...]:
    """The headers for the standard names that a source uses. It may define such names itself instead."""
    words = set(re.findall(r"\w+", text))
    headers = [_LONG_LONG] if re.search(_NEED_LONG_LONG, text) else []
    if not words.isdisjoint(_C_NAMES) and not _declares(text, "|".join(_C_NAMES)):
        headers.append(_C_HEADER)
    headers += [f"mutkern_{name}.h" for name in _ALIASES if name in words and not _declares(text, name)]
    if "std" in words and not re.search(r"namespace\s+std\s*\{", text):
        names = set(re.findall(r"(?<!cuda::)\bstd\s*::\s*(\w+)", text))
        if re.search(r"using\s+namespace\s+std\b", text):  # then a name with `_` is unlikely to be its own
            names |= set(re.findall(r"(?<!::)\b([a-z]+_[a-z_]+)\s*<", text))
        used = (
            header
            for header, pattern in _LIBCUDACXX.items()
            if any(map(re.compile(pattern).fullmatch, names))
        )
        headers += [_STD_MATH, *(f"mutkern_std_{header}.h" for header in used)]
    return tuple(headers)


def _declares(text: str, names: str) -> bool:
    named = f"(?:{names})\\b"
    declaration = rf"\b(?:typedef\b[^;]*\b{named}\s*;|(?:using|float|double|int|auto|long)\s+{named})"
    return bool(re.search(declaration, text) or re.search(r"#\s*define\s+u?int\d+_t\b", text))


def promoting_overloads(text: str) -> str:
    """The overloads that make `pow(x, 2.0)` and `sqrt(n)` legal, for the functions that a source calls."""
    lines = []
    for name in sorted(_ARITIES.keys() & set(re.findall(r"\w+", text))):
        types = ("A_", "B_", "C_")[: _ARITIES[name]]
        template = f"{', '.join(f'class {t}' for t in types)}, mutkern::if_promoted<{', '.join(types)}> = 0"
        call = f"{name}({', '.join(f'double({t.lower()})' for t in types)})"
        parameters = ", ".join(f"{t} {t.lower()}" for t in types)
        lines.append(
            f"template <{template}> __device__ inline auto {name}({parameters}) {{ return {call}; }}\n"
        )
    return _PROMOTION + "".join(lines) if lines else ""
