"""What a worker has found out about a candidate so far."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mutkern.corpus.recipe import Recipe
from mutkern.model import SEVERE, CandidateVerdict, FaultKind, Obstacle, Symptom
from mutkern.report.schema.verification import Verified

if TYPE_CHECKING:
    from mutkern.verification.benchmark import Fitted
    from mutkern.verification.own_inputs import OwnInput


@dataclass
class Finding:
    """A `wrong` result is provisional until its input has been run in a new process."""

    result: Verified
    witness: Recipe | OwnInput | None = None
    fitted: Fitted | None = None  # how a KernelBench solution was run
    stray: Recipe | None = None  # an input on which it reads out of bounds
    files: dict[str, bytes] = field(default_factory=dict)  # of the reproducer
    severity: float = 0.0
    counted: list[OwnInput] = field(default_factory=list)  # in `inputs_tried`

    def become(self, other: Finding) -> None:
        vars(self).update(vars(other))

    def note(self, sentence: str) -> None:
        if sentence not in self.result.notes:
            self.result.notes.append(sentence)

    def unknown(self, reason: str, obstacle: Obstacle = Obstacle.MACHINE) -> Finding:
        self.result.obstacle = obstacle
        self.result.verdict, self.result.detail = CandidateVerdict.UNKNOWN, reason
        self.result.symptom = self.result.kind = self.result.witness = self.witness = None
        return self

    def wrong(
        self, witness: Recipe | OwnInput, symptom: Symptom, detail: str, severity: float, kind: FaultKind
    ) -> Finding:
        """Keeps the first witness that is severe, or else the worst. The benchmark's own input says more."""
        says_more = kind is FaultKind.OWN_INPUTS is not self.result.kind and severity > SEVERE
        if self.witness is None or says_more or (self.severity < severity and self.severity <= SEVERE):
            self.witness, self.severity = witness, severity
            self.result.verdict, self.result.symptom, self.result.detail = (
                CandidateVerdict.WRONG,
                symptom,
                detail,
            )
            self.result.kind = kind if severity > SEVERE else FaultKind.LESS_PRECISE
        return self

    @property
    def is_settled(self) -> bool:
        return self.result.verdict is CandidateVerdict.UNKNOWN or self.severity > SEVERE
