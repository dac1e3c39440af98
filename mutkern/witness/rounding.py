"""Runs a PyTorch reference with the rounding errors that a correct kernel of any algorithm could make.

The implementations of a problem show how much their own algorithms err. Another one may add in another order,
or round where they happen to be exact. So each operator's operands and results are moved at random, by as
much as its arithmetic allows. A sum gets the error of adding its terms one after the other.
"""

import math
from typing import Any

import torch

from mutkern.private_api import DispatchMode, tree_leaves, tree_map_only

_ELEMENTWISE_EPSILONS = 2
_MOST_FOR_A_SUM = 2.0**-11
_TF32_EPSILON = 2.0**-10
_CHUNK = 2**24

# Operators that only move, select or make values.
_EXACT = frozenset(
    [
        "_to_copy",
        "_unsafe_view",
        "_local_scalar_dense",
        "abs",
        "amax",
        "amin",
        "aminmax",
        "arange",
        "argmax",
        "argmin",
        "cat",
        "clamp",
        "clamp_max",
        "clamp_min",
        "clone",
        "constant_pad_nd",
        "copy",
        "cummax",
        "cummin",
        "diag_embed",
        "embedding",
        "empty",
        "empty_like",
        "eye",
        "fill",
        "flip",
        "full",
        "full_like",
        "gather",
        "hardtanh",
        "index",
        "index_put",
        "index_select",
        "lift_fresh",
        "masked_fill",
        "max",
        "maximum",
        "min",
        "minimum",
        "neg",
        "new_empty",
        "new_full",
        "new_ones",
        "new_zeros",
        "ones",
        "ones_like",
        "relu",
        "repeat",
        "repeat_interleave",
        "roll",
        "round",
        "floor",
        "ceil",
        "trunc",
        "scalar_tensor",
        "scatter",
        "sign",
        "sort",
        "stack",
        "topk",
        "tril",
        "triu",
        "where",
        "zero",
        "zeros",
        "zeros_like",
        "unsafe_split",
        "max_pool2d_with_indices",
        "max_pool3d_with_indices",
        "adaptive_max_pool2d",
        "adaptive_max_pool3d",
    ]
)
# For each product, the place of its left operand.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_SCANS = ("cumsum", "cumprod", "logcumsumexp", "_softmax", "_log_softmax", "_safe_softmax")
# These subtract their operands before they add, so the error of the sum does not fall on the operands.
_OF_DIFFERENCES = ("_softmax", "_log_softmax", "_safe_softmax", "logsumexp", "logcumsumexp")


def _name(operator: Any) -> str:
    return str(operator.overloadpacket.__name__).removesuffix("_")


def product_length(operator: Any, args: Any) -> int:
    """How many products make one element of an operator's result. It is 0 for most operators."""
    if (name := _name(operator)) in _PRODUCTS:
        return int(args[_PRODUCTS[name]].shape[-1])
    if name == "convolution":
        weight, is_transposed = args[1], args[6]
        return int(weight.numel() // weight.shape[1 if is_transposed else 0])
    return int(args[1].shape[-2] + args[1].shape[-1]) if "scaled_dot_product" in name else 0


class RoundingErrors(DispatchMode):
    """`epsilon` is that of the arithmetic. With `tf32`, the operands of products are also truncated.

    `of_operands` is the epsilon of a 16-bit type to which they may be rounded, as for tensor cores. Such
    arithmetic also flushes what would be a denormal in float32.
    """

    def __init__(self, epsilon: float, tf32: bool, seed: int, of_operands: float = 0.0) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._epsilon, self._tf32, self._seed = epsilon, tf32, seed
        self._of_operands = of_operands
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        if func.is_view or name in _EXACT or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        products, is_in_place = product_length(func, args), func.overloadpacket.__name__.endswith("_")
        terms = products or (args[0].shape[args[1]] if name in _SCANS and args[0].ndim else 1)
        if not (products or is_in_place or name in _SCANS or "out" in kwargs):
            result = func(*args, **kwargs)
            if (terms := _terms(args, result)) == 1 and "rnn" not in name:
                return tree_map_only(torch.Tensor, lambda y: self._moved(y, self._error(1)), result)
            del result
        error = self._error(terms)
        if not (is_in_place or "out" in kwargs):
            if products and self._of_operands:
                args = tree_map_only(torch.Tensor, self._narrowed, args)
            own = self._error(1) if name in _OF_DIFFERENCES else error
            cut = _TF32_EPSILON * (self._tf32 and (products > 0 or "rnn" in name))
            args = tree_map_only(torch.Tensor, lambda x: self._moved(x.clone(), own, cut), args)
        return tree_map_only(torch.Tensor, lambda y: self._moved(y, error), func(*args, **kwargs))

    def _narrowed(self, x: torch.Tensor) -> torch.Tensor:
        """Equal values round alike, which random errors would not show. A kernel may scale them first."""

        def rounded(y: torch.Tensor) -> torch.Tensor:
            fraction, exponent = torch.frexp(y)
            return torch.ldexp(
                (fraction * (2 / self._of_operands)).round() * (self._of_operands / 2), exponent
            )

        if not x.is_floating_point():
            return x
        scale = 1.3**self._seed
        return torch.where(rounded(x) == x, x, rounded(x * scale) / scale)

    def _error(self, terms: int) -> float:
        # Random terms err by the square root of their number. Equal ones all round the same way.
        growth = _ELEMENTWISE_EPSILONS + (math.sqrt(terms) + terms / 32 if terms > 1 else 0)
        return max(self._epsilon, min(self._epsilon * growth, _MOST_FOR_A_SUM))

    def _moved(self, x: torch.Tensor, share: float, cut: float = 0.0) -> torch.Tensor:
        """Moves each element in place by a half to all of `share`, and then towards zero by up to `cut`."""
        if not x.is_floating_point() or not x.numel():
            return x
        if x.device not in self._generators:
            self._generators[x.device] = torch.Generator(x.device).manual_seed(self._seed)
        for part in torch.split(x.view(-1), _CHUNK) if x.is_contiguous() else [x]:
            draws = torch.empty_like(part, dtype=torch.float32).uniform_(
                -1, 1, generator=self._generators[x.device]
            )
            shifts = (draws + draws.sign()) * (share / 2) - (draws.abs() * cut if cut else 0)
            part.add_((part * shifts).nan_to_num_(0.0, 0.0, 0.0))
            if self._of_operands:
                part.masked_fill_(part.abs() < torch.finfo(torch.float32).tiny, 0.0)
        return x


def _terms(args: Any, result: Any) -> int:
    """How many elements of the first operand go into one element of the smallest result."""
    sizes = [y.numel() for y in tree_leaves(result) if isinstance(y, torch.Tensor) and y.numel()]
    first = args[0] if args and isinstance(args[0], torch.Tensor) else None
    return max(1, first.numel() // min(sizes)) if sizes and first is not None else 1
