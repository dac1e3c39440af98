"""Draws accepted KernelBench solutions from clones of two public repositories, and prints them as CSV.

    python benchmarks/solutions/draw.py FOLDER --sample second

FOLDER holds the clones, as `LLMKernel` and `KernelBench`. Each repository's solutions are shuffled once, and
the samples are disjoint runs of that order.
"""

import argparse
import csv
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

SEED = 19
# The positions of each sample in the shuffled Triton and CUDA solutions.
SAMPLES = {
    "development": (slice(0, 60), slice(0, 20)),
    "first": (slice(60, 300), slice(20, 100)),
    "second": (slice(300, 540), slice(100, 180)),
}


def triton_solutions(clone: Path) -> Iterator[tuple[Path, Path]]:
    for file in clone.glob("results/level[123]/*/evaluation/eval_*.json"):
        verdict, task = json.loads(file.read_text("utf-8")), file.parents[1]
        if verdict.get("runnable") and verdict.get("candidate_file"):
            problem = clone / "KernelBench" / task.parent.name / f"{task.name}.py"
            yield task / "code" / Path(verdict["candidate_file"]).name, problem


def cuda_solutions(clone: Path) -> Iterator[tuple[Path, Path]]:
    for file in clone.glob("runs/*_l[123]/eval_results.json"):
        level = file.parent.name[-1]
        for number, (verdict, *_) in json.loads(file.read_text("utf-8")).items():
            if verdict["correctness"]:
                (problem,) = clone.glob(f"KernelBench/level{level}/{number}_*.py")
                yield file.with_name(f"level_{level}_problem_{number}_sample_0_kernel.py"), problem


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", choices=SAMPLES, default="second")
    arguments = parser.parse_args()
    folder, writer = arguments.folder, csv.writer(sys.stdout, lineterminator="\n")
    sources = {
        "triton": triton_solutions(folder / "LLMKernel"),
        "cuda": cuda_solutions(folder / "KernelBench"),
    }
    writer.writerow(["language", "solution", "problem"])
    for (language, found), part in zip(sources.items(), SAMPLES[arguments.sample], strict=True):
        pairs = sorted({pair for pair in found if all(path.is_file() for path in pair)})
        print(f"{language}: {len(pairs)} accepted solutions", file=sys.stderr)
        random.Random(SEED).shuffle(pairs)
        writer.writerows([language, *(path.relative_to(folder) for path in pair)] for pair in pairs[part])


if __name__ == "__main__":
    main()
