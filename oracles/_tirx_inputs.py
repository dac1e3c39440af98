"""The inputs of TIRx's KDA task. They are sampled as raw values, and then activated and made legal."""

import math
import random
from collections.abc import Callable
from dataclasses import replace

import torch
from _inputs import NORMAL, Shape
from _shapes import Sizes

from mutkern import Problem

Raw = dict[str, torch.Tensor]

STRESS = ("saturated", "strong", "mixed_depth", "switch", "boundary", "correlated", "random_depth")
HOLDOUT = ("ordinary", "repeated", "deep_channels", "deep_bands", "deep", "random_depth")
# In these regimes the keys repeat and the state hardly decays, so even a correct kernel loses accuracy.
ILL_CONDITIONED = ("correlated", "repeated")

_DISTRIBUTIONS: tuple[Callable[[Shape], torch.Tensor], ...] = (
    torch.randn,
    lambda shape: _between(shape, -1, 1),
    lambda shape: torch.randn(shape).sign(),
    lambda shape: torch.empty(shape).exponential_() * torch.randn(shape).sign(),
)


def is_kda(problem: Problem) -> bool:
    """Whether a problem has KDA's inputs.

    It needs a gate for each key channel of [B, T, H, K], and either all inputs of the fused gate or none.
    """
    specs = problem.inputs
    if not {"q", "k", "v", "g", "beta"} <= specs.keys() or ("A_log" in specs) != ("dt_bias" in specs):
        return False
    return len(specs["g"].axes) == 4 and specs["q"].axes == specs["k"].axes == specs["g"].axes


def standard(problem: Problem, sizes: Sizes, regime: str) -> Raw:
    raw = {name: 0.5 * torch.randn(shape) for name, shape in _shapes(problem, sizes).items()}
    if is_kda(problem):
        if "initial_state" in raw:
            raw["initial_state"] /= 2
        _set_regime(raw, regime, _gate_parameters(raw, (1, 16), (1e-3, 0.1)))
    return raw


def holdout(problem: Problem, sizes: Sizes, regime: str) -> Raw:
    """Samples each tensor with a different kind of distribution, centre and spread."""
    raw, first = {}, random.randrange(len(_DISTRIBUTIONS))
    for number, (name, shape) in enumerate(_shapes(problem, sizes).items(), first):
        values = random.uniform(0.12, 0.75) * _DISTRIBUTIONS[number % len(_DISTRIBUTIONS)](shape)
        raw[name] = (values + random.uniform(-0.35, 0.35)).clamp(-3, 3)
    if is_kda(problem):
        rates = random.uniform(0.5, 3), random.uniform(10, 24)
        steps = 10 ** random.uniform(-4, -2.7), 10 ** random.uniform(-1.5, -0.6)
        _set_regime(raw, regime, _gate_parameters(raw, rates, steps))
    return raw


def disturbed(raw: Raw) -> Raw:
    """Adds noise of a quarter of each tensor's standard deviation. Scalars are unchanged."""
    spreads = {name: float(x.std()) or float(x.abs().mean()) or 1 for name, x in raw.items() if x.numel() > 1}
    return raw | {name: raw[name] + size / 4 * torch.randn(raw[name].shape) for name, size in spreads.items()}


def legal(problem: Problem, sizes: Sizes, raw: Raw) -> list[torch.Tensor]:
    """Turns raw values into legal inputs. It applies the activations if the kernel has no fused gate."""
    if is_kda(problem):
        raw = raw | {"scale": torch.tensor(raw["k"].shape[-1] ** -0.5)}
        if "A_log" not in problem.inputs:
            logits = raw["A_log"].exp() * (raw["g"] + raw["dt_bias"])
            raw |= {"g": -5 * logits.sigmoid(), "beta": raw["beta"].sigmoid()}
        values = replace(NORMAL, special=lambda name, spec, shape: raw[name].reshape(shape))
        return values.draw(problem, sizes)
    in_order = iter(raw.values())
    return replace(NORMAL, sample=lambda shape: next(in_order), reach=1.5).draw(problem, sizes)


def _shapes(problem: Problem, sizes: Sizes) -> dict[str, Shape]:
    specs = problem.inputs.items()
    return {name: spec.sizes(sizes) or (1,) for name, spec in specs if spec.dtype.is_floating_point}


def _between(shape: Shape, low: float, high: float) -> torch.Tensor:
    return torch.empty(shape).uniform_(low, high)


def _gate_parameters(raw: Raw, rates: tuple[float, float], steps: tuple[float, float]) -> Raw:
    """Initialises the gate as a layer does. The bias is the inverse softplus of a log-uniform step."""
    heads, channels = raw["g"].shape[2:]
    step = _between((heads, channels), math.log(steps[0]), math.log(steps[1])).exp()
    return {"A_log": _between((heads, 1), *rates).log(), "dt_bias": step.expm1().log()}


def _set_regime(raw: Raw, regime: str, parameters: Raw) -> None:
    raw |= parameters
    g, bias, (_, tokens, heads, channels) = raw["g"], raw["dt_bias"], raw["g"].shape
    steep, changes = math.log(16), dict[str, torch.Tensor | float]()
    deep_gate, deep_bias = _between(g.shape, 2, 3), _between(bias.shape, -0.5, 0)

    def bands(length: int) -> torch.Tensor:
        return (torch.arange(tokens) // max(length, 1) % 2 == 0)[:, None, None]

    match regime:
        case "saturated":
            changes = {"A_log": steep, "dt_bias": 0, "g": 3}
        case "strong":
            changes = {"A_log": 0, "dt_bias": 0}
        case "boundary":
            changes = {"A_log": 0, "dt_bias": 0, "g": -0.5}
        case "mixed_depth":
            deep = torch.rand(bias.shape) < 0.5
            changes = {"A_log": steep, "dt_bias": bias.masked_fill(deep, 0), "g": g.masked_fill(deep, 3)}
        case "switch":
            changes = {"A_log": steep, "g": g.masked_fill(bands(min(128, tokens // 2)), 10)}
        case "correlated":
            key = torch.eye(channels)[0]
            changes = {"q": key, "k": key, "beta": 3, "A_log": steep, "dt_bias": 0, "g": -3}
        case "random_depth":
            changes = {name: torch.randn(raw[name].shape) for name in ("A_log", "dt_bias", "g", "beta")}
        case "repeated":
            keys = torch.randn(random.randint(1, 3), heads, channels)
            key = keys[torch.randint(len(keys), (tokens,))]
            changes = {"q": key, "k": key, "beta": _between(raw["beta"].shape, 2, 4)}
            changes["g"] = _between(g.shape, -3, -1.5)
        case "deep_channels":
            deep = torch.rand(bias.shape) < random.uniform(0.1, 0.6)
            changes = {"g": deep_gate.where(deep, g), "dt_bias": deep_bias.where(deep, bias)}
        case "deep_bands":
            length = random.randrange(48, 200) * min(tokens, 256) // 256
            changes = {"g": deep_gate.where(bands(length), g), "dt_bias": deep_bias}
        case "deep":
            changes = {"g": deep_gate, "dt_bias": deep_bias}
    for name, values in changes.items():
        raw[name][...] = values
