"""Runs a KernelBench problem and its solutions as the evaluator would."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from mutkern.corpus import parameters
from mutkern.corpus.calling import as_tuple
from mutkern.corpus.modules import compile_as
from mutkern.imported import kernelbench_inputs
from mutkern.imported import kernelbench_problem as kb
from mutkern.imported import kernelbench_weights as weights
from mutkern.imported.declaration import in_float64
from mutkern.imported.kernelbench_problem import SEED as SEED
from mutkern.imported.kernelbench_weights import Pairing
from mutkern.private_api import own_torch_modes, without_dispatch_modes, without_torch_modes

_DEFAULT_TF32 = (True, "highest")


@functools.lru_cache(maxsize=1)
def initial_model(source: str, device: str) -> Any:
    """The problem's `Model` in float32. It must not be run or changed."""
    return _new_model(source, device)


def _new_model(source: str, device: str) -> Any:
    # A mode chooses the device, and with it the generator, so the caller's must not change the weights.
    with own_torch_modes(), kb.on_device(device):
        problem = kb.execute_problem(source)
        return kb.build_model(problem["Model"], kb.init_inputs(problem), device)


def _arguments(template: list[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
    rest = iter(tensors)
    return [next(rest) if fixed is None else fixed[0] for fixed in template]


class Reference(parameters.ModuleReference):
    """The `Model` of a problem. A call runs it in float64."""

    def __init__(self, origin: Mapping[str, Any]) -> None:
        self.source, self.varied, self._origin = origin["source"], origin["varied"], origin
        self.device: str = origin["runs_on"]
        self._model = functools.lru_cache(maxsize=3)(self._build)

    def _build(self, dtype: torch.dtype, kind: str) -> Any:
        with without_torch_modes(), without_dispatch_modes():
            # A copy is quicker, but its functions would still refer to the layers of the original.
            given = self.source, self._origin["builds_on"]
            members = (x for layer in initial_model(*given).modules() for x in vars(layer).values())
            has_functions = any(isinstance(x, FunctionType) and x.__closure__ for x in members)
            model = _new_model(*given) if has_functions else copy.deepcopy(initial_model(*given))
            if kind:
                weights.vary_model(model, self.varied, kind)
            return model.to(self.device, dtype)

    def model(self, dtype: torch.dtype) -> Any:
        return (self._build if self._origin["keeps_state"] else self._model)(dtype, parameters.current())

    def varied_values(self) -> dict[str, torch.Tensor]:
        model = self.model(torch.float32)
        return {name: model.get_parameter(name).detach().cpu() for name in self.varied}

    def run(self, model: Any, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Runs one of its models, and leaves the outputs on its device."""
        arguments = _arguments(self._origin["template"], [x.to(self.device) for x in inputs])
        with kb.on_device(self.device), torch.no_grad():
            return as_tuple(model(*arguments))

    def __call__(self, *inputs: torch.Tensor) -> Any:
        model = self.model(torch.float64)
        if next(model.parameters(), None) is not None:
            inputs = tuple(x.double() if x.is_floating_point() else x for x in inputs)
        with in_float64(is_on_cpu=self.device == "cpu"):
            outputs = self.run(model, inputs)
        outputs = tuple(y.to(inputs[0].device) if self.device != "cpu" else y for y in outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    def made_input(self, *recipe: Any) -> Callable[..., Any]:
        return kernelbench_inputs.maker(self.source, *recipe)


class SolutionModule:
    """The executed source of a solution. As in the evaluator, it sees the problem's names."""

    def __init__(self, source: str, text: str, path: Path, device: str) -> None:
        self._source, self._device = source, device
        namespace = kb.execute_problem(source)
        self._settings = kb.init_inputs(namespace)
        namespace["__file__"] = str(path)
        exec(compile_as(text, str(path)), namespace)
        if not isinstance(kind := namespace.get("ModelNew"), type):
            raise NameError("a KernelBench solution defines the class ModelNew, and this does not")
        self._kind = kind

    def _new(self) -> Any:
        return kb.build_model(self._kind, copy.deepcopy(self._settings), self._device)

    def pair(self, copies: bool) -> Pairing:
        with weights.registrations((order := list[torch.Tensor]()).append):
            solution = self._new()
        with without_torch_modes():
            return weights.pair(initial_model(self._source, self._device), solution, order, copies)

    def _placed(self, pairing: Pairing) -> Pairing:
        """A mutant may register more or fewer tensors than the solution that was paired."""
        with weights.registrations((order := list[torch.Tensor]()).append):
            named = weights.tensors_of(self._new())
        places = {id(x): place for place, x in enumerate(order)}
        varied = [(n, value, places.get(id(named.get(n)), -1), size) for n, value, _, size in pairing.varied]
        return replace(pairing, varied=varied)

    def build(self, pairing: Pairing, kind: str) -> Any:
        solution = weights.build_varied(self._new, self._placed(pairing), kind) if kind else self._new()
        model = initial_model(self._source, self._device) if pairing.copied else None
        with without_torch_modes():
            if model is not None:
                weights.copy_weights(model, solution, pairing.copied)
            if kind:
                weights.vary(
                    weights.tensors_of(solution), {n: value for n, value, *_ in pairing.varied}, kind
                )
        return solution.to("cuda")


def solution_kernel(
    module: SolutionModule, origin: Mapping[str, Any], pairing: Pairing
) -> Callable[..., Any]:
    build = functools.partial(module.build, pairing)
    model = build if origin["keeps_state"] else functools.cache(build)
    model(parameters.current())

    def kernel(*inputs: torch.Tensor) -> Any:
        # A solution may overwrite the inputs that the model overwrites.
        own = [x.clone() if index in origin["overwritten"] else x for index, x in enumerate(inputs)]
        solution = model(parameters.current())
        with torch.no_grad():
            return solution(*_arguments(origin["template"], own))

    return kernel


def load_solution(root: Path, origin: Mapping[str, Any], details: Mapping[str, Any]) -> Callable[..., Any]:
    path = root / details["file"]
    _set_tf32(*_DEFAULT_TF32)
    module = SolutionModule(origin["source"], path.read_text("utf-8"), path, origin["builds_on"])
    run, own = solution_kernel(module, origin, Pairing(**details["pairing"])), _tf32()

    def kernel(*inputs: torch.Tensor) -> Any:
        _set_tf32(*own)  # many solutions change these settings, and a worker runs one after another
        return run(*inputs)

    return kernel


def _tf32() -> tuple[bool, str]:
    try:
        return torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    except RuntimeError:  # a solution has used torch's newer interface
        return _DEFAULT_TF32


def _set_tf32(in_convolutions: bool, matmul_precision: str) -> None:
    if _tf32() != (in_convolutions, matmul_precision):
        torch.backends.cudnn.allow_tf32 = in_convolutions
        torch.set_float32_matmul_precision(matmul_precision)


def as_files(origin: Mapping[str, Any], details: Mapping[str, Any], texts: Mapping[str, str]) -> Any:
    """The names and texts of the solution file and the problem file, as the benchmark reads them."""
    return (Path(details["file"]).name, texts[details["file"]]), ("problem.py", origin["source"])
