"""What a form writes, how it is stored, and when two results agree."""

import re

import numpy as np
import torch

# A form has three outputs. Each starts with its elements' bits, and their fraction's bits or 0 for integers.
OUTPUTS, HEADER_BYTES, OUTPUT_BYTES = 3, 16, 16 + 4096
_FLOATS = {3: torch.float8_e4m3fn, 2: torch.float8_e5m2, 10: torch.float16, 7: torch.bfloat16}
_FLOATS |= {23: torch.float32, 52: torch.float64}
# PTX leaves the last bits of these open. The assembler may fuse a product that names no rounding mode.
_INEXACT = re.compile(r"\.approx|div\.full|\bmul\.(ftz\.)?b?f\d")
_ULPS = 4
# The absolute or relative errors that the PTX specification allows, where they exceed that.
_ABSOLUTE = {"sin.approx": 2**-20, "cos.approx": 2**-20, "lg2.approx": 2**-22}
_RELATIVE = {"tanh.approx": 2**-11}


def empty():
    return torch.zeros((OUTPUTS, OUTPUT_BYTES), dtype=torch.uint8)


def save(path, results, hardware):
    names = sorted(results)
    data = np.array([results[name] for name in names])
    np.savez_compressed(path, hardware=hardware, names="\n".join(names).encode(), data=data)


def load(path):
    with np.load(path) as stored:
        return dict(zip(stored["names"].item().decode().split("\n"), stored["data"], strict=True))


def difference(ours, recorded, ptx):
    """Describes the first element that differs, if one does. All NaNs count as equal.

    Results must have the same bits, unless the PTX has an instruction whose result is not fully specified.
    """
    for number, (a, b) in enumerate(zip(ours, recorded, strict=True)):
        bits, fraction = map(int, b[:2])
        if (a[:2] != b[:2]).any():
            return f"output {number} has another type"
        x, y = (row[HEADER_BYTES:].view(f"u{max(1, bits // 8)}") for row in (a, b))
        agree = x == y
        if fraction:
            x, y = (torch.tensor(r[HEADER_BYTES:]).view(_FLOATS[fraction]).double().numpy() for r in (a, b))
            agree |= np.isnan(x) & np.isnan(y) | _is_close(x, y, _FLOATS[fraction], ptx)
        if not agree.all():
            i = agree.argmin()
            return f"{(~agree).sum()} differ: element {i} of output {number} is {x[i]}, and {y[i]} on the GPU"
    return None


def _is_close(x, y, dtype, ptx):
    if not _INEXACT.search(ptx):
        return False
    info = torch.finfo(dtype)
    relative = max([_ULPS * info.eps, *(error for name, error in _RELATIVE.items() if name in ptx)])
    absolute = max([_ULPS * info.eps * info.tiny, *(e for name, e in _ABSOLUTE.items() if name in ptx)])
    return np.isclose(x, y, rtol=relative, atol=absolute)
