"""Runs a KernelBench problem and its solutions as the evaluator would."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from mutkern.corpus.modules import compile_as, execute
from mutkern.imported.declaration import in_float64

# The evaluator's seed. Weights are not copied: the two models get the same ones by being built with it.
SEED = 42


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(SEED)
        yield


def execute_problem(source: str) -> dict[str, Any]:
    return vars(execute(source, "<problem>", "mutkern_kernelbench"))


def build_model(kind: Any, get_init_inputs: Callable[[], list[Any]]) -> Any:
    with seeded():
        settings = get_init_inputs()
    with seeded(), torch.no_grad():
        return kind(*settings)


def _arguments(template: list[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
    rest = iter(tensors)
    return [next(rest) if fixed is None else fixed[0] for fixed in template]


class Reference:
    """The `Model` of a problem, run in float64."""

    def __init__(self, origin: Mapping[str, Any]) -> None:
        self.source, self._template = origin["source"], origin["template"]

    @functools.cached_property
    def _model(self) -> Any:
        problem = execute_problem(self.source)
        return build_model(problem["Model"], problem["get_init_inputs"]).double()

    def __call__(self, *inputs: torch.Tensor) -> Any:
        model = self._model  # built in float32, like the solution's, so that it draws the same weights
        with in_float64():
            return model(*_arguments(self._template, inputs))


def load_solution(root: Path, origin: Mapping[str, Any], details: Mapping[str, Any]) -> Callable[..., Any]:
    namespace, path = execute_problem(origin["source"]), root / details["file"]
    get_init_inputs = namespace["get_init_inputs"]
    namespace["__file__"] = str(path)
    exec(compile_as(path.read_text("utf-8"), str(path)), namespace)
    model = build_model(namespace["ModelNew"], get_init_inputs).to("cuda")

    def kernel(*inputs: torch.Tensor) -> Any:
        with torch.no_grad():
            return model(*_arguments(origin["template"], inputs))

    return kernel


def as_files(origin: Mapping[str, Any], details: Mapping[str, Any], texts: Mapping[str, str]) -> Any:
    """The names and texts of the solution file and the problem file, as the benchmark reads them."""
    return (Path(details["file"]).name, texts[details["file"]]), ("problem.py", origin["source"])
