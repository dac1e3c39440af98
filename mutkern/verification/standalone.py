"""Shows that a kernel is wrong, with nothing but its own packages. It exits with 1 if the failure is there.

    python reproduce.py [FILE]

FILE is another version of the kernel, to be run instead of candidate.py. Without a GPU, Triton interprets it,
and the exit code is 2 if that fails. A kernel that calls `mutkern.launch` needs mutkern for that alone.
"""

import contextlib
import functools
import math
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).parent
PROBLEM = HERE / "problem.py"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RUNS = 20  # a race may not show in each


class OnCpu(torch.overrides.TorchFunctionMode):
    """Lets code that asks for CUDA tensors run without a GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(x: Any) -> Any:
            return "cpu" if isinstance(x, str | torch.device) and str(x).startswith("cuda") else x

        if func == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return True
        if func is torch.Tensor.cuda:
            return args[0]
        return func(*map(moved, args), **{name: moved(x) for name, x in (kwargs or {}).items()})


def take_first_that_fits(tuner: Any) -> None:
    """Timing could choose any configuration of an autotuned kernel. The failure was seen with this one."""
    real, chosen = tuner._bench, list[Any]()

    def bench(*args: Any, config: Any, **kwargs: Any) -> Any:
        if chosen and config is not chosen[0]:
            return [math.inf] * 3
        times = real(*args, config=config, **kwargs)
        chosen.extend([config] * (times[0] < math.inf))
        return times

    tuner._bench = bench
    if DEVICE == "cpu":
        tuner.configs = tuner.configs[:1]


@functools.cache  # a file may register an operator, which can be done only once
def run_file(path: Path, after: Path | None = None) -> dict[str, Any]:
    names = (run_file(after) if after else {}) | {"__name__": path.stem, "__file__": str(path)}
    exec(compile(path.read_text("utf-8-sig"), path, "exec"), names)
    for value in names.values():
        if type(value).__name__ == "Autotuner":
            take_first_that_fits(value)
    return names


def seeded(make: Callable[[], Any], seed: int = 42, device: str = "cpu") -> Any:
    torch.manual_seed(seed)
    with torch.device(device):
        return make()


def tensor_named(model: torch.nn.Module, name: str) -> Any:
    owner, _, last = name.rpartition(".")
    return getattr(model.get_submodule(owner), last).detach()


def build_models(problem: dict[str, Any], path: Path, witness: dict[str, Any]) -> tuple[Any, Any]:
    """Builds a KernelBench problem's model and its solution from one seed, and sets their weights."""
    settings = seeded(problem.get("get_init_inputs", list)) or []
    args, kwargs = ((), settings) if isinstance(settings, dict) else (settings, {})
    kinds = problem["Model"], run_file(path, PROBLEM)["ModelNew"]
    model, solution = (seeded(lambda: kind(*args, **kwargs), 42, witness["builds_on"]) for kind in kinds)  # noqa: B023
    for theirs, ours, is_swapped in witness["copied"]:
        target, source = tensor_named(solution, theirs), tensor_named(model, ours)
        target.copy_((source.transpose(0, 1) if is_swapped else source).reshape(target.shape))
    for module, values in ((model, witness["in_model"]), (solution, witness["in_solution"])):
        for name, x in values.items():
            tensor_named(module, name).copy_(x.view_as(tensor_named(module, name)))
    return model.to(DEVICE, witness["reference_dtype"]), solution.to(DEVICE)


def draw(
    problem: dict[str, Any], seed: int, device: str, ranges: dict[int, tuple[float, float]]
) -> list[Any]:
    drawn = [x for x in seeded(problem["get_inputs"], seed, device) if torch.is_tensor(x)]
    drawn = [x.to(device, torch.float32 if x.is_floating_point() else x.dtype) for x in drawn]
    torch.manual_seed(seed)
    for index, (low, high) in ranges.items():
        drawn[index].uniform_(low, high)
    return drawn


def on_device(x: Any, address: int | None, memory: dict[int, torch.Tensor]) -> Any:
    """Copies a tensor with its strides. Tensors that had one address get the same memory again."""
    if not torch.is_tensor(x):
        return x
    data = torch.zeros(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()).to(DEVICE, copy=True)
    if address is not None:
        data = memory.setdefault(address, data).copy_(data)
    return data.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def listed(result: Any) -> list[Any]:
    return [y for y in (result if isinstance(result, tuple | list) else [result]) if y is not None]


def compare(actual: Any, expected: torch.Tensor, slack: Any, limits: list[float], tests_bias: bool) -> str:
    """Returns what is wrong with one output, if anything."""
    wide = torch.float32 if expected.numel() > 2**26 else torch.float64
    actual, expected = actual.to(wide), expected.to(actual.device, wide)
    if count := int((actual.isfinite() != expected.isfinite()).sum()):
        return f"{count} of {actual.numel()} elements are wrongly finite, NaN or infinite"
    if not expected.numel():
        return ""
    difference, expected = (actual - expected).nan_to_num_(0.0, 0.0, 0.0), expected.nan_to_num(0.0, 0.0, 0.0)
    size, norm = max(float(expected.abs().max()), 1e-24), max(float(expected.norm()), 1e-24)
    bias = abs(float((difference * expected).sum())) / norm**2 if tests_bias else 0.0
    excess = difference.abs_().sub_(torch.as_tensor(slack).to(difference)).clamp_(min=0)
    errors = float(excess.norm()) / norm, float(excess.max()) / size, bias
    if not (over := [(error, limit) for error, limit in zip(errors, limits, strict=True) if error > limit]):
        return ""
    worst = torch.unravel_index(excess.argmax(), excess.shape) if excess.ndim else ()
    print(f"at {[*map(int, worst)]}: expected {float(expected[worst]):.9g}, got {float(actual[worst]):.9g}")
    return "the error is {:.1e} of the size, and the limit {:.1e}".format(*over[0])


def failure(path: Path, witness: dict[str, Any]) -> str:
    keywords, calls = witness.get("keywords", []), witness.get("calls", [])
    if "template" in witness:
        model, solution = build_models(problem := run_file(PROBLEM), path, witness)
        calls = calls or [[(x, None) for x in draw(problem, *witness["drawn"])]]

        def call(module: Any, *tensors: torch.Tensor) -> Any:
            rest = iter(tensors)
            return module(*(next(rest) if fixed is None else fixed[0] for fixed in witness["template"]))

        def kernel(*tensors: torch.Tensor) -> Any:
            return call(solution, *tensors)

        wide = (
            x.to(DEVICE, witness["reference_dtype"] if x.is_floating_point() else x.dtype, copy=True)
            for x, _ in calls[-1]
        )
        torch.set_default_dtype(witness["reference_dtype"])
        expected = listed(call(model, *wide))
        torch.set_default_dtype(torch.float32)
        dtypes = [torch.float32 if y.is_floating_point() else y.dtype for y in expected]
    else:
        if witness["launches"]:
            from mutkern.verification.launcher import load
        kernel = load(path) if witness["launches"] else run_file(path)["kernel"]
        expected, dtypes = witness["expected"], witness["dtypes"]
    # This makes torch.empty return NaN, so that an element which is never written shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    memory: dict[int, torch.Tensor] = {}
    updates, state = witness.get("updates", [None] * len(expected)), dict[int, Any]()
    for arguments in calls:
        inputs = [state[i] if i in state else on_device(x, at, memory) for i, (x, at) in enumerate(arguments)]
        state = {i: inputs[i] for i in updates if i is not None and witness["continues"]}
        split = len(inputs) - len(keywords)
        returned = listed(kernel(*inputs[:split], **dict(zip(keywords, inputs[split:], strict=True))))
    torch.use_deterministic_algorithms(False)
    for index, (x, (before, _)) in enumerate(zip(inputs, calls[-1], strict=True)):
        is_free = index in (*updates, *witness.get("overwritten", ())) or not torch.is_tensor(x)
        if not (is_free or torch.equal(x.float().nan_to_num(), before.to(DEVICE).float().nan_to_num())):
            return f"it writes to its argument {index + 1}"
    new = (y for y in returned if not any(index is not None and y is inputs[index] for index in updates))
    for i, (wanted, dtype) in enumerate(zip(expected, dtypes, strict=True)):
        y = next(new, None) if updates[i] is None else inputs[updates[i]]
        if type(y) is not torch.Tensor or (y.shape, y.dtype) != (wanted.shape, dtype):
            return f"output {i + 1} is not a plain tensor of {dtype} and shape {tuple(wanted.shape)}"
        slack = witness.get("slack", [0.0] * len(expected))[i]
        limits = witness["limits"][i] if i < len(witness["limits"]) else [1e-2] * 3
        if wrong := compare(y, wanted, slack, limits, any(witness["tests_bias"][i : i + 1])):
            return f"in output {i + 1}, {wrong}"
    return ""


def main() -> int:
    witness = torch.load(HERE / "witness.pt")
    is_interpreted = DEVICE == "cpu" and not witness.get("launches")
    if is_interpreted:
        os.environ["TRITON_INTERPRET"] = "1"
        vars(torch.cuda).update(synchronize=lambda device=None: None, device=contextlib.nullcontext)
    torch.backends.cudnn.allow_tf32 = False
    path, runs = Path(sys.argv[1]) if sys.argv[1:] else HERE / "candidate.py", 1 if is_interpreted else RUNS
    installed = [entry for entry in sys.path if Path(entry).resolve() != HERE.resolve()]
    sys.path[:] = [*installed, str(path.parent), str(HERE), witness["folder"]]  # for its helper modules
    try:
        with torch.no_grad(), OnCpu() if is_interpreted else contextlib.nullcontext():
            found = next(filter(None, (failure(path, witness) for _ in range(runs))), "")
    except Exception as error:
        traceback.print_exc()
        if is_interpreted and not witness["raises"]:
            print("The kernel could not be run here, which shows nothing. Try it on a GPU.")
            return 2
        found = f"it raises {type(error).__name__}"
    if found:
        print(f"WRONG: {found}")
    elif is_interpreted:
        print("The kernel is right on this input.")
        print("There is no GPU, so Triton's interpreter ran any kernel. That hides some faults.")
    else:
        print(f"The kernel was right on this input in {runs} runs. A race can need more.")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
