import torch


def check(kernel):
    a, x, steps = (1 + torch.rand(6, 6)).tril(), torch.rand(4, 6), torch.zeros(2, dtype=torch.int32)
    y, _ = kernel(a, x, steps=steps)
    torch.testing.assert_close(y, x @ a)
    assert steps.tolist() == [1, 1]
