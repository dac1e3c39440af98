"""Checks a tensor map as the driver would, and encodes it for the address of a tensor's copy."""

from __future__ import annotations

import ctypes
import operator
from dataclasses import dataclass

from cuda.bindings import driver as cu

from mutkern.compile.tensor_map import TensorMap

SIZE = 128  # of a CUtensorMap
_SWIZZLES = (0, 32, 64, 128)
_FLOATS = {f"torch.{name}": name.upper() for name in ("float16", "bfloat16", "float32", "float64")}
_INTEGERS = {"torch.int32": "INT32", "torch.int64": "INT64"}  # the sign matters to a reduction


@dataclass(frozen=True)
class Layout:
    """A tensor map without its address, in the driver's terms: the innermost axis comes first."""

    element: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all axes but the innermost
    box: tuple[int, ...]
    swizzle: int
    nan_fill: bool

    def encode(self, address: int) -> bytes:
        """Raises ValueError if the driver refuses it."""
        status, encoded = cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{self.element}"),
            len(self.sizes),
            address,
            [*map(cu.cuuint64_t, self.sizes)],
            [*map(cu.cuuint64_t, self.strides or (0,))],
            [*map(cu.cuuint32_t, self.box)],
            [cu.cuuint32_t(1) for _ in self.box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle(_SWIZZLES.index(self.swizzle)),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill(int(self.nan_fill)),
        )
        if status != cu.CUresult.CUDA_SUCCESS:
            raise ValueError(f"the driver reports {status.name}")
        return ctypes.string_at(encoded.getPtr(), SIZE)


def layout_of(given: TensorMap) -> Layout:
    """Raises ValueError, with the reason, for a map that the driver would refuse."""
    tensor, item = given.tensor, given.tensor.element_size()
    shape = tensor.shape if given.shape is None else given.shape
    steps = tensor.stride() if given.strides is None else given.strides
    sizes, steps, box = (tuple(map(operator.index, axes))[::-1] for axes in (shape, steps, given.box))
    if not 1 <= len(sizes) == len(steps) == len(box) <= 5:
        raise ValueError("its shape, strides and box must have the same number of axes, from 1 to 5")
    strides, row, dtype = tuple(step * item for step in steps[1:]), box[0] * item, str(tensor.dtype)
    requirements = {
        "its tensor must be aligned to 16 bytes": tensor.data_ptr() % 16 == 0,
        "its sizes must be from 1 to 2^32": all(1 <= size <= 2**32 for size in sizes),
        "its last axis must be contiguous": steps[0] == 1,
        "its strides must be multiples of 16 bytes": all(0 <= s < 2**40 and s % 16 == 0 for s in strides),
        "the sizes of its box must be from 1 to 256": all(1 <= size <= 256 for size in box),
        "a row of its box must be a multiple of 16 bytes": row % 16 == 0,
        "its swizzle must be 0, 32, 64 or 128": given.swizzle in _SWIZZLES,
        "a row of its box must not be wider than its swizzle": row <= (given.swizzle or row),
        "only floating-point numbers can be filled with NaN": dtype in _FLOATS or not given.nan_fill,
        "only float32 can be rounded to TF32": dtype == "torch.float32" or not given.rounds_to_tf32,
    }
    if broken := next((text for text, holds in requirements.items() if not holds), None):
        raise ValueError(broken)
    element = "TFLOAT32" if given.rounds_to_tf32 else (_FLOATS | _INTEGERS).get(dtype, f"UINT{8 * item}")
    return Layout(element, sizes, strides, box, given.swizzle, given.nan_fill)
