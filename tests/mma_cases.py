"""One kernel for each form of mma. Each warp multiplies matrices of its own."""

import numpy as np
import torch
from instruction_cases import forms

from mutkern.compile.kernel import Kernel, Parameter
from mutkern.device.arguments import bind
from mutkern.device.base import RunOptions, Trace

WARPS = 24
CASES = [
    *forms("m16n8k<>.row.col.<>", "8 16", "f32.f16.f16.f32 f16.f16.f16.f16 f32.bf16.bf16.f32"),
    *forms("m16n8k<>.row.col.f32.tf32.tf32.f32", "4 8"),
    *forms("m16n8k32.row.col.f32.<>.f32", "e4m3.e4m3 e5m2.e5m2 e4m3.e5m2"),
    *forms("m16n8k<>.row.col.<>.s32", "16 32", "s32.s8.s8 s32.u8.s8 satfinite.s32.s8.u8"),
]
_DTYPES = {
    "f32": torch.float32,
    "tf32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "s32": torch.int32,
    "s8": torch.int8,
    "u8": torch.uint8,
}


def dtypes(case):
    """Of A, B and C."""
    return [_DTYPES[name] for name in case.split(".")[-3:]]


def _registers(case):
    depth = int(case.partition(".")[0].rpartition("k")[2])
    return [
        n * dtype.itemsize // 128 for n, dtype in zip((16 * depth, 8 * depth, 128), dtypes(case), strict=True)
    ]


def _fragment(dtype, registers, seed):
    """Warps in turn get: like sizes, spread sizes, subnormals, huge values, and a few special values."""
    shape = (WARPS, 32 * registers * 4 // dtype.itemsize)
    draws = np.random.PCG64(seed).random_raw((3, *shape))
    if not dtype.is_floating_point:
        numbers = torch.from_numpy(draws[0].view(np.int64)).to(dtype)
        if dtype == torch.int32:  # near the ends, where a sum overflows
            numbers[::2] = (numbers[::2] >> 16) ^ 0x7FFFFFFF
        return numbers.view(torch.int32).reshape(WARPS * 32, registers)
    info, kind = torch.finfo(dtype), np.arange(WARPS)[:, None] % 6
    unit, exponent = (draws[0] >> np.uint64(11)) * 2.0**-52 - 1, (draws[1] % np.uint64(16)).astype(int) - 10
    special = np.array([0.0, -0.0, 0.0, info.tiny * info.eps, info.max, -np.inf, np.inf, np.nan])[
        draws[1] % 8
    ]
    numbers = np.select(
        [kind == 1, (kind == 2) & (seed != 1), kind == 3, kind == 4, (kind == 5) & (draws[2] % 40 == 0)],
        [
            np.ldexp(unit, exponent),
            unit * 2 * info.tiny,
            unit * info.max ** (1 if seed == 2 else 0.5),
            unit * (draws[2] % 4 == 0),
            special,
        ],
        unit,
    )
    if dtype == torch.float8_e4m3fn:  # versions of torch differ on what stands for its infinity
        numbers[np.isinf(numbers)] = np.nan
    return torch.from_numpy(numbers).float().to(dtype).view(torch.int32).reshape(WARPS * 32, registers)


def inputs(case):
    return [
        _fragment(*pair, seed) for seed, pair in enumerate(zip(dtypes(case), _registers(case), strict=True))
    ]


def run(case, device):
    """The result, as the accumulator's dtype."""
    counts = _registers(case)
    names = [[f"%{letter}{i}" for i in range(count)] for letter, count in zip("abc", counts, strict=True)]
    loads = "".join(
        f"ld.global.b32 {name}, [%rd0+{4 * i}];" for i, name in enumerate(n for g in names for n in g)
    )
    stores = "".join(f"st.global.b32 [%rd1+{4 * i}], {name};" for i, name in enumerate(names[2]))
    a, b, c = ("{" + ", ".join(group) + "}" for group in names)
    ptx = f"""
        .version 8.4
        .target sm_89
        .address_size 64
        .visible .entry product(.param .u64 source, .param .u64 target) {{
        .reg .b64 %rd<2>; .reg .b32 %r<1>, %a<4>, %b<2>, %c<4>;
        ld.param.u64 %rd0, [source]; ld.param.u64 %rd1, [target]; mov.u32 %r0, %tid.x;
        mad.wide.u32 %rd0, %r0, {4 * sum(counts)}, %rd0; mad.wide.u32 %rd1, %r0, {4 * counts[2]}, %rd1;
        {loads} mma.sync.aligned.{case} {c}, {a}, {b}, {c}; {stores}
        ret;
        }}"""
    kernel = Kernel("product", ptx, (Parameter("void", 1, pointer=True),) * 2)
    result = torch.zeros((WARPS * 32, counts[2]), dtype=torch.int32)
    launch = bind(kernel, (1, 1, 1), (WARPS * 32, 1, 1), 0, [torch.cat(inputs(case), 1), result])
    device.load(kernel)(launch, RunOptions(), Trace())
    return result.view(dtypes(case)[2]).numpy()
