"""Records what a GPU computes, for the tests that hold the simulator to it: python tests/record_on_gpu.py"""

import sys
from pathlib import Path

import instruction_cases
import mma_cases
import numpy as np

from mutkern.corpus.loader import load_corpus
from mutkern.corpus.recipe import Recipe, TensorFill
from mutkern.device import choose, open_device
from mutkern.device.base import RunOptions
from mutkern.device.runner import Runner

RECORDED = Path(__file__).parent / "recorded"


def _kda(B, T, H, K, V, **fills):
    return Recipe(tuple({"B": B, "T": T, "H": H, "K": K, "V": V}.items()), tuple(fills.items()))


KDA_INPUTS = {
    "smallest": _kda(1, 1, 1, 16, 16),
    "mild decay": _kda(1, 130, 1, 37, 35, g=TensorFill(scale=0.02)),
    "strong decay": _kda(2, 66, 2, 20, 16, g=TensorFill("extreme")),
    "banded decay": _kda(1, 150, 1, 16, 16, g=TensorFill("bands", axis=1, period=40)),
    "strided": _kda(
        1,
        20,
        2,
        128,
        17,
        q=TensorFill(layout="reversed"),
        v=TensorFill(layout="stepped"),
        g=TensorFill(scale=0.1),
    ),
}


def kda_outputs(device):
    (kda,) = load_corpus("kda")
    return {
        f"{original.name}, {label}, {name}": output.numpy()
        for original in kda.originals
        for label, recipe in KDA_INPUTS.items()
        for name, output in zip(
            kda.problem.outputs,
            Runner(original, device)(recipe.build(kda.problem), RunOptions())[0],
            strict=True,
        )
    }


def record(folder):
    target = choose("cuda")
    gpu = open_device(target)
    cases = (*instruction_cases.EXACT, *instruction_cases.APPROXIMATE)
    results = {case: instruction_cases.run(case, gpu) for case in cases}
    np.savez_compressed(folder / "instructions.npz", hardware=target.hardware, **results)
    products = {case: mma_cases.run(case, gpu) for case in mma_cases.CASES}
    np.savez_compressed(folder / "mma.npz", hardware=target.hardware, **products)
    np.savez_compressed(folder / "kda.npz", hardware=target.hardware, **kda_outputs(gpu))


if __name__ == "__main__":
    record(Path(sys.argv[1]) if sys.argv[1:] else RECORDED)
