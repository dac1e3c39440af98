import torch


def check(kernel, problem):
    a, b, a_lse, b_lse = torch.randn(12, 20), torch.randn(12, 20), torch.randn(12), torch.randn(12)
    a_lse[:3], b_lse[3:6] = -torch.inf, -torch.inf  # one side empty, never both
    expected = problem.reference(a.double(), a_lse.double(), b.double(), b_lse.double())
    for got, want in zip(kernel(a, a_lse, b, b_lse), expected, strict=True):
        torch.testing.assert_close(got, want.float())
