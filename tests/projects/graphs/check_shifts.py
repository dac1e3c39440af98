import torch
from shifts import shift


def test_only_in_a_graph():
    x = torch.zeros(100, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = shift(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x + 0.5)


def test_on_a_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(100, device="cuda")
        torch.testing.assert_close(shift(x), x + 0.5)
