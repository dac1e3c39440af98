"""What the presets of other projects' timers share."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from mutkern.errors import MutkernError
from mutkern.timing.gpu import Kernel, reference


@contextlib.contextmanager
def importing(project: str, advice: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise MutkernError(f"this timer needs {project}, with what it imports: {error}. {advice}") from None


def check_first(
    kernel: Kernel, x: torch.Tensor, trials: int, inspect: Callable[[torch.Tensor], object] = id
) -> list[torch.Tensor]:
    """Stands for a harness's trials of correctness, so that it gets credit for them. Returns their inputs."""
    inputs = []
    for trial in range(trials):
        inputs.append(torch.randn_like(x))
        y = kernel(inputs[-1])
        torch.cuda.synchronize()
        if not trial:
            inspect(y)
        if not torch.allclose(y, reference(inputs[-1])):
            raise AssertionError("it fails the trials of correctness")
    return inputs
