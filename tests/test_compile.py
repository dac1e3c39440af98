"""NVRTC in batches, the cache, and checking arguments."""

import ctypes

import numpy as np
import pytest
import torch

from mutkern import cache
from mutkern.compile import nvrtc, prelude
from mutkern.compile.kernel import CompileError
from mutkern.corpus.loader import load_corpus
from mutkern.device.arguments import bind
from mutkern.mutate.mutants import make_mutants
from mutkern.mutate.rule_files import load_rules
from mutkern.ptx import syntax
from mutkern.ptx.extract import extract, fingerprint


def unit(body, before="", name="k"):
    return nvrtc.Unit("k.cu", f"{before}\n__global__ void k(float* x) {{ {body} }}", name, 89)


@pytest.fixture
def nvrtc_calls(monkeypatch, tmp_path):
    monkeypatch.setenv("MUTKERN_CACHE", str(tmp_path))
    calls, run = [], nvrtc._run_nvrtc
    monkeypatch.setattr(nvrtc, "_run_nvrtc", lambda *arguments: calls.append(arguments[1]) or run(*arguments))
    return calls


def test_a_broken_mutant_does_not_cost_its_batch(nvrtc_calls):
    units = [unit(f"x[0] = {i};") for i in range(8)]
    units[3] = unit("x[0] = missing;")
    results = nvrtc.compile_batch(units)
    assert [isinstance(result, CompileError) for result in results] == [i == 3 for i in range(8)]
    assert str(results[3]) == 'k.cu(2): error: identifier "missing" is undefined'
    assert sorted(map(len, nvrtc_calls)) == [1, 1, 7, 8]


def test_a_mutant_that_swallows_its_neighbours_does_not_cost_them(nvrtc_calls):
    results = nvrtc.compile_batch(
        [unit("x[0] = 1; {"), unit("x[0] = 2; /*"), unit("x[0] = 3;"), unit("x[0] = 4;")]
    )
    assert [isinstance(result, CompileError) for result in results] == [True, True, False, False]


def test_a_batch_gives_the_same_code_as_compiling_alone(nvrtc_calls, monkeypatch, tmp_path):
    (kda,) = load_corpus("kda")
    mutants = [m for m in make_mutants(kda, load_rules()) if m.language == "cuda"][1::40]
    units = [
        nvrtc.Unit("chunked.cu", dict(m.program.sources)["chunked.cu"], "kda_chunked<64, 4>", 89)
        for m in mutants
    ]
    units += [unit("x[0] = N;", f"#define N {i}") for i in range(2)]
    units += [unit(f"x[1] = {i};", 'extern "C"') for i in range(2)]
    units += [
        unit("x[0] = table[int(x[1])];", f"__constant__ float table[2] = {{{i}, 5}};") for i in range(2)
    ]
    together = [getattr(kernel, "ptx", None) for kernel in nvrtc.compile_batch(units)]  # a few are unviable
    assert sum(map(bool, together)) > 0.8 * len(units)
    assert len(nvrtc_calls) < len(units)
    monkeypatch.setenv("MUTKERN_CACHE", str(tmp_path / "empty"))
    assert [getattr(nvrtc.compile_batch([one])[0], "ptx", None) for one in units] == together
    assert len(set(filter(None, together[-6:]))) == 6


def test_an_overload_keeps_its_meaning_in_a_batch(nvrtc_calls):
    overload = "__device__ short max(short a, short b) { return 7; }"
    kernels = nvrtc.compile_batch([unit(f"x[0] = max(x[1], x[{i}]);", overload) for i in (2, 3)])
    assert all("max.f32" in kernel.ptx for kernel in kernels)


def test_the_cache_is_keyed_by_content_and_repairs_itself(nvrtc_calls):
    first = nvrtc.compile_batch([unit("x[0] = 1;")])
    assert nvrtc.compile_batch([unit("x[0] = 1;")]) == first
    assert len(nvrtc_calls) == 1
    (entry,) = [path for path in cache.root().rglob("*") if path.is_file()]
    entry.write_bytes(entry.read_bytes()[:-9])
    assert nvrtc.compile_batch([unit("x[0] = 1;")]) == first
    assert len(nvrtc_calls) == 2


def test_fingerprints_follow_the_compiled_code_not_the_source():
    bodies = (
        "x[0] = x[1] * 2;",
        "float a = x[1]; /* same */ x[0] = a + a;",
        "x[0] = x[1] * 3;",
        "x[1] = x[0] * 2;",
    )
    prints = [fingerprint(kernel.ptx) for kernel in nvrtc.compile_batch([unit(body) for body in bodies])]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


NAMED = """
.version 8.4
.target sm_89
.address_size 64
.global .u32 {variable};
.global .u64 pointer = generic({variable});
.entry {other}() {{ ret; }}
.entry {kernel}(.param .u64 x) {{
  .reg .b64 %rd<2>;
  .pragma "nounroll";
  {{ .reg .pred p; .reg .b32 r<2>;
    setp.eq.u32 p|_, r1, WARP_SZ;
    @!p add.s32 r0, r1, 1;
    ld.shared::cta.u32 r1, [r0]; }}
{label}:
  ld.global.u64 %rd1, [pointer];
  st.global.u32 [{variable}], 1;
  bra {label};
  ret;
}}
"""
WORDS = ("add", "ret", "bra", "cta", "sm_89", "generic", "nounroll", "p", "r", "r1", "global")


@pytest.mark.parametrize("role", ["kernel", "other", "variable", "label"])
def test_a_symbol_may_be_named_like_an_opcode_a_register_or_a_directive(role):
    def extracted(**changed):
        names = {name: name for name in ("kernel", "other", "variable", "label")} | changed
        return extract(syntax.parse(NAMED.format(**names)), names["kernel"])

    plain = extracted()
    assert "generic($s0)" in plain and "bra $s4;" in plain and plain.count(".entry") == 1
    words = (*WORDS, "_", "WARP_SZ") if role in ("kernel", "other") else WORDS
    assert [word for word in words if extracted(**{role: word}) != plain] == []


def test_the_headers_that_kernels_usually_include_are_there():
    headers = ("cuda_runtime.h", "cstdint", "float.h", "cmath", "cuda_fp16.h", "cuda_bf16.h")
    body = "constexpr float low = -INFINITY; x[int64_t(x[5])] = low; x[1] = FLT_MAX; x[2] = sizeof(uint16_t);"
    ptx = nvrtc.compile_unit(unit(body, "".join(f"#include <{name}>\n" for name in headers))).ptx
    for value in (-np.inf, np.finfo(np.float32).max, 2):
        assert (
            str(np.float32(value).view(np.int32)) in ptx
            or np.array(value, ">f4").tobytes().hex() in ptx.lower()
        )


TEMPLATE = """
struct Pair { long long a, b; };
template <class T, int N> __global__ void k(const T* __restrict__ x, int n, T scale, Pair pair, bool flag) {}
"""


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int64), ("b", ctypes.c_int64))


def pack(*arguments, name="k<float, 4>"):
    kernel = nvrtc.compile_unit(nvrtc.Unit("k.cu", TEMPLATE, name, 89))
    return bind(kernel, (1, 1, 1), (1, 1, 1), 0, arguments).pack([1024])


@pytest.mark.parametrize("pair", [(1, -2), Pair(1, -2), np.array([(1, -2)], "i8,i8")[0]])
def test_arguments_are_packed_as_the_kernel_declares_them(pair):
    packed = pack(torch.zeros(4, dtype=torch.float64)[1:], np.int64(-7), 2, pair, True, name="k<double, 4>")
    wanted = (np.int64(1032), np.int32(-7), np.float64(2), np.array([1, -2]), np.True_)
    assert packed == [value.tobytes() for value in wanted]


@pytest.mark.parametrize(
    ("position", "value", "complaint"),
    [
        (
            0,
            torch.zeros(1).half(),
            "1 of k<float, 4> must be pointer to float32, but got a torch.float16 tensor",
        ),
        (0, torch.zeros(1).int(), "must be pointer to float32, but got a torch.int32 tensor"),
        (0, 4096, "must be pointer to float32, but got 4096"),
        (1, 1.5, "argument 2 of k<float, 4> must be int32, but got 1.5"),
        (1, 2**31, "must be int32, but got 2147483648"),
        (2, torch.ones(()), "must be float32, but got a torch.float32 tensor"),
        (3, (1, 2, 3), "must be 16-byte struct"),
        (4, 2, "must be bool, but got 2"),
        (5, 0, "takes 5 arguments, but got 6"),
    ],
)
def test_a_wrong_argument_is_named(position, value, complaint):
    arguments = [torch.zeros(1), 1, 1.0, (1, 2), False]
    arguments[position : position + 1] = [value]
    with pytest.raises(TypeError, match=complaint):
        pack(*arguments)


def test_device_code_that_was_written_for_nvcc_finds_its_part_of_std():
    source = """
    template <class T> using limits = std::numeric_limits<T>;
    static_assert(limits<float>::min() == 0x1p-126f && limits<float>::epsilon() == 0x1p-23f);
    static_assert(limits<float>::lowest() == -0x1.fffffep127f && limits<float>::infinity() > 0x1p200);
    static_assert(limits<double>::min() == 0x1p-1022 && limits<double>::epsilon() == 0x1p-52);
    static_assert(limits<double>::lowest() == -0x1.fffffffffffffp1023);
    static_assert(limits<int>::lowest() == -0x80000000ll && limits<int>::max() == 0x7fffffff);
    static_assert(std::min(1, 2) == 1 && std::max(1, 2) == 2 && __LINE__ == 8);
    __global__ void k(float* x, std::int64_t n) { *x = std::isnan(*x) ? n : std::sqrt(*x); }
    """
    kernel = nvrtc.compile_unit(nvrtc.Unit("k.cu", prelude.standard_library(source) + source, "k", 89))
    assert [str(parameter) for parameter in kernel.parameters] == ["pointer to float32", "int64"]
