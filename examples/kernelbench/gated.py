"""A problem in KernelBench's format."""

import torch

batch_size = 4096
features = 16384


class Model(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.randn(features))

    def forward(self, x):
        return torch.relu(x) * torch.sigmoid(x + self.bias)


def get_inputs():
    return [torch.rand(batch_size, features)]


def get_init_inputs():
    return [features]
