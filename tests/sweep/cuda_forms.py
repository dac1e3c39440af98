"""CUDA's functions. Those with plain types come from its headers; `cuda_templates` has the others."""

import re
from dataclasses import dataclass

import torch

from mutkern.compile import nvrtc
from mutkern.device.arguments import bind
from mutkern.device.base import RunOptions, Trace
from sweep import results
from sweep.values import values

_HEADERS = {
    "math": ("crt/math_functions.h", "crt/device_functions.h", "crt/device_double_functions.h"),
    "half": ("cuda_fp16.h",),
    "bf16": ("cuda_bf16.h",),
    "warp, atomic and other": (
        *(f"sm_{version}_intrinsics.h" for version in (20, 30, 32, 61)),
        *(f"{prefix}_atomic_functions.h" for prefix in ("device", "sm_20", "sm_32", "sm_60")),
        *("crt/sm_70_rt.h", "crt/sm_80_rt.h"),
    ),
}
_INTEGERS = {"char": 8, "short": 16, "int": 32, "long": 64, "long long": 64}
TYPES = {"bool": "int1", "float": "float32", "double": "float64", "signed char": "int8"}
TYPES |= {"__half": "float16", "__nv_bfloat16": "bfloat16"}
TYPES |= {name: f"int{bits}" for name, bits in _INTEGERS.items()}
TYPES |= {f"unsigned {name}": f"uint{bits}" for name, bits in _INTEGERS.items()}
_VECTORS = {"__half2": "float16", "__nv_bfloat162": "bfloat16", "double2": "float64", "ulong2": "uint64"}
_VECTORS |= {"long2": "int64", "longlong2": "int64", "ulonglong2": "uint64"}
_VECTORS |= {
    f"{u}{n}{k}": f"{u}int{_INTEGERS[n]}" for u in ("", "u") for n in ("char", "short", "int") for k in "24"
}
TYPES |= _VECTORS | {"float2": "float32", "float4": "float32"}
# Parameters that take only certain values.
_FIXED = {"mask": "0xffffffffu", "width": "16", "dim": "1", "id": "1", "cnt": "64", "ns": "100"}
_COUNTS = ("srcLane", "delta", "laneMask", "base")
# These stop the GPU, give other results each time, or are not for kernels.
_NOT_RECORDED = re.compile(
    r"__trap|__brkpt|__prof_trigger|__pm\d|clock(64)?|_[^_].*|__(host|internal).*|char|short|int|long|__(FLOAT|DOUBLE)_BITS"
    r"|(__)?(any|all|ballot|shfl(_up|_down|_xor)?)"  # without _sync, these end at sm_62
)
_DECLARATION = re.compile(r"\b([\w \t]+?)\s+(\w+)\s*\(([^()]*)\)")

_PUT = """
template <class T> struct element { static constexpr int bytes = sizeof(T), fraction = 0; };
#define ELEMENT(T, b, f) template <> struct element<T> { static constexpr int bytes = b, fraction = f; };
ELEMENT(__half, 2, 10) ELEMENT(__half2, 2, 10) ELEMENT(__nv_bfloat16, 2, 7) ELEMENT(__nv_bfloat162, 2, 7)
ELEMENT(float, 4, 23) ELEMENT(float2, 4, 23) ELEMENT(float4, 4, 23)
ELEMENT(double, 8, 52) ELEMENT(double2, 8, 52)
template <class T> __device__ void put_at(unsigned char* out, int i, T value) {
  out[0] = element<T>::bytes > 8 ? 64 : 8 * element<T>::bytes;
  out[1] = element<T>::fraction;
  ((T*)(out + HEADER_BYTES))[i] = value;
}
#define PUT(k, ...) put_at(out + k * OUTPUT_BYTES, t, __VA_ARGS__)
"""


@dataclass(frozen=True)
class CudaForm:
    """`body` reads the arrays A to D, or their elements a to d, and calls `PUT(output, value)`."""

    family: str
    label: str
    body: str
    operands: tuple[tuple[str, str], ...]  # the C++ type and the kind of values of each
    includes: tuple[str, ...] = ()
    grid: int = 1
    block: int = 64

    @property
    def name(self):
        return f"{self.family}: {self.label}"

    @property
    def unit(self):
        includes = "".join(f"#include <{name}>\n" for name in ("cuda_fp16.h", "cuda_bf16.h", *self.includes))
        sizes = f"constexpr int HEADER_BYTES = {results.HEADER_BYTES}, OUTPUT_BYTES = {results.OUTPUT_BYTES};"
        operands = list(zip("abcd", (type for type, _ in self.operands), strict=False))
        arrays = "".join(f"{type}* {name.upper()}, " for name, type in operands)
        loads = " ".join(f"{type} {name} = {name.upper()}[t];" for name, type in operands)
        kernel = f"""__global__ void form({arrays}unsigned char* out) {{
            int t = blockIdx.x * blockDim.x + threadIdx.x; {loads} {self.body} }}"""
        return nvrtc.Unit("form.cu", f"{includes}{sizes}{_PUT}{kernel}", "form", 89)

    def run(self, device):
        kernel, out = nvrtc.compile_unit(self.unit), results.empty()
        tensors = [values(TYPES[type], kind, i) for i, (type, kind) in enumerate(self.operands)]
        tensors = [t.view(torch.uint8) if t.dtype == torch.bool else t for t in tensors]
        launch = bind(kernel, (self.grid, 1, 1), (self.block, 1, 1), 0, [*tensors, out])
        device.load(kernel)(launch, RunOptions(), Trace())
        return out.numpy()


def _type(text):
    """The type among the words of a declaration, in the spelling of TYPES."""
    known = {"void", "unsigned", "signed", *TYPES}
    words = " ".join(word for word in re.findall(r"\w+", text) if word in known)
    words = re.sub(r"(?<=short) int|(?<=long) int|\bsigned (?!char)", "", words)
    return "unsigned int" if words == "unsigned" else words


def _declarations(header):
    path = next(folder / header for folder in nvrtc.search_path() if (folder / header).is_file())
    text = re.sub(
        r"/\*.*?\*/|//[^\n]*|^\s*#(?:\\\n|[^\n])*", " ", path.read_text("latin-1"), flags=re.S | re.M
    )
    text = re.sub(r"__\w*(DEPRECATED|SPECIFIER|WSB)\w*\((?:[^()]|\([^()]*\))*\)", " ", text)
    for result, name, parameters in _DECLARATION.findall(text):
        parameters = [p.partition("=")[0] for p in parameters.split(",") if p.strip() not in ("", "void")]
        is_plain = all(_type(parameter) in TYPES for parameter in parameters)
        if is_plain and _type(result) in (*TYPES, "void") and not _NOT_RECORDED.fullmatch(name):
            yield _type(result), name, parameters


def _form(family, result, name, parameters):
    operands, arguments, changed = [], [], []
    has_float = any("float" in TYPES[_type(parameter)] for parameter in parameters)
    for parameter in parameters:
        type, word, letter = _type(parameter), re.findall(r"\w+", parameter)[-1], "abcde"[len(operands)]
        if word in _FIXED and name != "__fns":
            arguments.append(f"({type}){_FIXED[word]}")
            continue
        is_count = word in _COUNTS or (has_float and "int" in TYPES[type])
        is_fast_angle = re.fullmatch(r"(__|h2?)(sin|cos|tan|sincos)f?", name)
        is_count |= name.startswith("__match") or (name == "__fns" and word == "offset")
        operands.append((type, "counts" if is_count else "angles" if is_fast_angle else "edges"))
        arguments.append(f"{letter.upper()} + t" if "*" in parameter else letter)
        if "*" in parameter and not re.match(r"\s*const", parameter):
            changed.append(f"PUT({1 + len(changed)}, {letter.upper()}[t]);")
    call = f"{name}({', '.join(arguments)})"
    body = f"{call}; PUT(0, t);" if result == "void" else f"PUT(0, {call});"
    label = f"{name}({', '.join(_type(p) + '*' * ('*' in p) for p in parameters)})"
    return CudaForm(f"CUDA {family}", label, " ".join((body, *changed)), tuple(operands))


def forms():
    found = [
        _form(family, *declaration)
        for family, headers in _HEADERS.items()
        for header in headers
        for declaration in _declarations(header)
    ]
    return list({form.label: form for form in found}.values())
