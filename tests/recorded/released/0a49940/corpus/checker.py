import torch


def check(kernel):
    x = torch.randn(8, 256)
    torch.testing.assert_close(kernel(x), torch.softmax(x, dim=-1))
