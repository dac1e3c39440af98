"""A typical checker for any problem: three random inputs of one round shape, and a tolerance of 1%."""

import torch

from mutkern import Range


def draw(problem, seed):
    """Two tiles in each tiled dimension, and standard normal values wherever the range has both signs."""
    sizes = {name: dim.nearest(2 * dim.tile if dim.tile else 2) for name, dim in problem.dims.items()}
    inputs = problem.sample(seed, **sizes)
    for i, spec in enumerate(problem.inputs.values()):
        legal = spec.values
        if isinstance(legal, Range) and legal.low < 0 < legal.high and spec.dtype.is_floating_point:
            inputs[i] = torch.randn(inputs[i].shape).clamp(legal.low, legal.high).to(spec.dtype)
    return inputs


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def check(kernel, problem):
    for seed in range(3):
        inputs = draw(problem, seed)
        wide = [x.double() if x.is_floating_point() else x.clone() for x in inputs]
        expected, actual = as_tuple(problem.reference(*wide)), as_tuple(kernel(*inputs))
        for spec, got, wanted in zip(problem.outputs.values(), actual, expected, strict=True):
            if spec.compare_by:
                got, wanted = spec.compare_by(got, *wide), spec.compare_by(wanted.to(spec.dtype), *wide)
            # Eight bits are coarser than the tolerance, so they are allowed one step.
            rtol = 0.13 if spec.dtype.is_floating_point and spec.dtype.itemsize == 1 else 0.01
            sizes = wanted.double().abs()
            scale = sizes.mean() if problem.precision.arithmetic == "float32" else sizes.max()
            atol = 1 if spec.quantised else 0.01 * max(1.0, float(scale))
            torch.testing.assert_close(got.double(), wanted.double(), rtol=rtol, atol=atol)
