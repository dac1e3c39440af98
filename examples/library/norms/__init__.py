"""A small kernel library that knows nothing of mutkern."""

from norms.ops import RmsNorm, scale

__all__ = ["rms_norm", "scale"]


def rms_norm(x, weight, eps=1e-6):
    return RmsNorm.apply(x, weight, eps)
