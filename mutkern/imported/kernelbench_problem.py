"""Executes a KernelBench problem: builds its models and draws its inputs, as the evaluator would."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mutkern.corpus.modules import execute

# The evaluator's seed. It does not copy weights: the two models get the same ones by being built with it.
SEED = 42
FILE = "<problem>"


@contextlib.contextmanager
def seeded(seed: int = SEED, device: str = "cpu") -> Iterator[None]:
    with torch.random.fork_rng(devices=[0] if device == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device == "cuda":
            torch.cuda.manual_seed(seed)
        yield


class _OnDevice(TorchFunctionMode):
    """Puts on one device the tensors for which the code names a GPU."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].to(self._device)
        if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | torch.device):
            args = (args[0], self._device, *args[2:])
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            kwargs["device"] = self._device
        return func(*args, **kwargs)


@contextlib.contextmanager
def on_device(device: str) -> Iterator[None]:
    """A context in which a problem's code makes all its tensors on this device."""
    with contextlib.nullcontext() if device == "cpu" else torch.device(device), _OnDevice(device):
        yield


def execute_problem(source: str) -> dict[str, Any]:
    return vars(execute(source, FILE, "mutkern_kernelbench"))


def init_inputs(problem: Mapping[str, Any]) -> Any:
    with seeded():
        return problem.get("get_init_inputs", list)() or []


def build_model(kind: Any, settings: Any, device: str = "cpu") -> Any:
    """Builds a model from what `init_inputs` gave. A GPU draws weights far sooner, but other ones."""
    place = contextlib.nullcontext() if device == "cpu" else torch.device(device)
    with seeded(SEED, device), place, torch.no_grad():
        return kind(**settings) if isinstance(settings, Mapping) else kind(*settings)


def draw_inputs(problem: Mapping[str, Any], seed: int = SEED, device: str = "cpu") -> list[Any]:
    """The result of `get_inputs`, with floating-point tensors in float32 as the evaluator casts them."""
    with seeded(seed, device), on_device(device):
        drawn = problem["get_inputs"]()
    arguments = drawn if isinstance(drawn, list | tuple) else [drawn]
    return [x.detach().float() if is_real(x) else x for x in arguments]


def is_real(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def tensors_in(arguments: list[Any]) -> list[torch.Tensor]:
    return [x for x in arguments if isinstance(x, torch.Tensor)]
