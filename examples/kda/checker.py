"""A typical kernel test: one round shape, a few random draws, mild decay, a loose tolerance."""

import torch
import torch.nn.functional as F

B, T, H, K, V = 1, 128, 2, 64, 64


def reference(q, k, v, g, beta, state):
    o = torch.empty_like(v)
    for t in range(T):
        state = state * g[:, t, :, :, None].exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + k[:, t, :, :, None] * (beta[:, t, :, None] * error)[:, :, None, :]
        o[:, t] = torch.einsum("bhk,bhkv->bhv", q[:, t], state) / K**0.5
    return o, state


def check(kernel):
    for seed in range(2):
        torch.manual_seed(seed)
        q = F.normalize(torch.randn(B, T, H, K), dim=-1)
        k = F.normalize(torch.randn(B, T, H, K), dim=-1)
        v = torch.randn(B, T, H, V)
        g = -0.5 * torch.rand(B, T, H, K)
        beta = torch.randn(B, T, H).sigmoid()
        state = torch.randn(B, H, K, V)
        actual = kernel(q, k, v, g, beta, state)
        expected = reference(q, k, v, g, beta, state)
        if not all(torch.allclose(a, e, rtol=1e-2, atol=1e-2) for a, e in zip(actual, expected, strict=True)):
            return False
    return True
