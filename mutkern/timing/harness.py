"""What the presets of other projects' timers share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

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
    kernel: Kernel, inputs: Iterable[torch.Tensor], inspect: Callable[[torch.Tensor], object] = id
) -> torch.Tensor:
    """Stands for a harness's trials of correctness, for which it gets credit. Returns the last input."""
    for trial, x in enumerate(inputs):
        y = kernel(x)
        torch.cuda.synchronize()
        if not trial:
            inspect(y)
        if not torch.allclose(y, reference(x)):
            raise AssertionError("it fails the trials of correctness")
    return x
