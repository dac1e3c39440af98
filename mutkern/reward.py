"""Rewards for models that write kernels, in the forms that TRL and verl call.

A reply's code runs with your permissions. It has a process and a time limit of its own, but no sandbox.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mutkern.api.common import require_one_of, require_positive
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike
from mutkern.imported.settings import Imported
from mutkern.model import PRECISIONS, CandidateVerdict, Obstacle
from mutkern.report.schema import to_json
from mutkern.report.schema.verification import Verified

__all__ = ["Reward", "compute_score"]

_FROM_VERL = ("reward_router_address", "reward_model_tokenizer")  # it adds these if there is a reward model


@dataclass(frozen=True, kw_only=True)
class Reward:
    """A reward function for TRL: `GRPOTrainer(reward_funcs=Reward(), ...)`.

    The dataset's `column` has each prompt's problem: the source or the path of a KernelBench problem, or the
    folder of a declared one, such as "core/softmax". `broken` is the score of a reply whose code is missing,
    or does not compile, run or end. `unjudged` is the score if the machine has failed. The options from
    `require_kernel` on are those of `mutkern.verify`. Rewards with one `device` and `jobs` share workers.
    """

    passed: float = 1.0
    wrong: float = 0.0
    broken: float = 0.0
    unjudged: float | None = None
    column: str = "reference"
    require_kernel: bool = True
    precision: str | None = None
    budget: int | None = None
    timeout: float = 300.0
    device: str = "auto"
    jobs: int | None = None

    def __post_init__(self) -> None:
        require_positive(budget=self.budget, timeout=self.timeout, jobs=self.jobs)
        require_one_of("precision", self.precision or "float32", PRECISIONS)
        object.__setattr__(self, "__name__", "mutkern")  # TRL logs a reward under this name

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        if self.column not in columns:
            raise MutkernError(
                f"the dataset has no column {self.column!r}. Name the one that has the problems with "
                f"Reward(column=); there are: {', '.join(columns)}"
            )
        # In a dataset of several tasks, the rows of the other tasks have no problem.
        rows = [row for row, problem in enumerate(columns[self.column]) if problem is not None]
        results = self.judge([completions[row] for row in rows], [columns[self.column][row] for row in rows])
        scores = {row: result["score"] for row, result in zip(rows, results, strict=True)}
        return [scores.get(row) for row in range(len(completions))]

    def judge(
        self, replies: Sequence[Any], problems: PathLike | Imported | Sequence[PathLike | Imported]
    ) -> list[Json]:
        """Judges replies, which are strings or lists of chat messages, on one problem or on one each.

        Each result is as in verify.json, with a `score`. Its `message` is meant for the model's next turn.
        """
        from mutkern.api.rewarding import judge_replies
        from mutkern.verification.task import Rules

        if isinstance(replies, str):
            raise MutkernError("judge takes a list of replies")
        each = (
            [problems] * len(replies) if isinstance(problems, str | os.PathLike | Imported) else [*problems]
        )
        if len(each) != len(replies):
            raise MutkernError(f"there are {len(replies)} replies, but {len(each)} problems")
        rules = Rules(self.require_kernel, self.budget, self.precision, self.timeout, keeps_files=False)
        results = judge_replies(replies, each, rules, self.device, self.jobs)
        return [to_json(result) | {"score": self._score(result)} for result in results]

    def _score(self, result: Verified) -> float | None:
        if result.obstacle is Obstacle.MACHINE:
            return None if self.unjudged is None else float(self.unjudged)
        scores = {CandidateVerdict.PASSED: self.passed, CandidateVerdict.WRONG: self.wrong}
        return float(scores.get(result.verdict, self.broken))


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: PathLike | Imported,
    extra_info: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Json:
    """A reward function for verl. `ground_truth` is the problem, and the `settings` are those of `Reward`.

    Returns the `score`, the `verdict`, the `message`, and whether the reply was `judged`. verl cannot leave a
    reply out, so by default one that was not gets the score `broken`.
    """
    reward = Reward(**{name: value for name, value in settings.items() if name not in _FROM_VERL})
    (result,) = reward.judge([solution_str], [ground_truth])
    return {
        "score": float(reward.broken) if result["score"] is None else result["score"],
        "judged": result["obstacle"] != Obstacle.MACHINE,
        "verdict": result["verdict"],
        "message": result["message"],
    }
