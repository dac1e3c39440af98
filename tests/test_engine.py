"""A new kind of checker, or of subject, is one module. This one has both."""

import torch
from conftest import SOFTMAX, statuses

from mutkern.api.common import workers
from mutkern.api.request import Request
from mutkern.api.session import Session
from mutkern.audit.checker import Checker, Trial
from mutkern.audit.events import Events, Outcome, VariantCalled
from mutkern.audit.events import TestEnded as Ended
from mutkern.audit.recorder import Recorder
from mutkern.audit.subject import Original, Planner, Subject
from mutkern.corpus.program import Program
from mutkern.device import open_device
from mutkern.device.base import RunOptions
from mutkern.device.runner import Runner
from mutkern.mutate.mutants import mutate
from mutkern.mutate.rule import Context
from mutkern.mutate.rule_files import load_rules
from mutkern.report.schema import to_json
from mutkern.subjects.corpus.subject import CorpusSubject
from mutkern.witness.state import Classification

RULES = ["gain-error", "half-exp"]


class RowsSumToOne(Checker):
    name = label = text = "rows sum to one"
    words, runs_in_worker = (), True

    def run(self, trial):
        events, x = Events(), torch.linspace(-3, 3, 200).view(2, 100)
        with Recorder(trial.recording, events).recording({"x": x}) as call:
            call.result, call.trace = Runner(trial.program, open_device(trial.target))([x], RunOptions())
        events.add(VariantCalled())
        is_right = (call.result.sum(1) - 1).abs().max() < 1e-3
        events.add(Ended(Outcome.ACCEPTED if is_right else Outcome.REJECTED))
        return events


class TrustedFile(Subject, Planner):
    """One file, all of whose mutants are taken to be faults."""

    root, name, words = SOFTMAX, "row.py", ()

    def __init__(self):
        program = Program(SOFTMAX, (("row.py", (SOFTMAX / "row.py").read_text()),))
        self.originals, self.settings = [Original(program)], {"corpus": None}
        self.rules = {rule.name: rule for rule in load_rules()}
        self.mutants = mutate("row", program, Context(frozenset(["float32"]), {}), [*self.rules.values()])

    def start(self, chosen, target, pool):
        self.target = target
        return "row.py"

    def planner(self, trials, likely):
        self.trials = trials
        return self

    def classify(self, mutants, elsewhere):
        return [Classification(mutant) for mutant in mutants]

    def changed(self, changes, chosen, global_files):
        return changes.touching(chosen), None

    def original_of(self, mutant):
        return self.originals[0]

    def trial(self, original, classified, seed, is_first):
        return Trial(original.program, self.target, seed, classified and classified.mutant)


def audit(subject, **options):
    with workers("cpu", None, None) as (target, pool):
        session = Session({"": RowsSumToOne()}, subject, Request.of({"rule": RULES, **options}))
        session.run(target, pool)
    return to_json(session.reports[""])


def test_a_new_checker_gets_rates_and_causes():
    mutants = audit(CorpusSubject(SOFTMAX, ()))["mutants"]
    found = [(m["rule"], m["status"], m["cause"]) for m in mutants if m["file"] == "row.py"]
    assert found == [("half-exp", "missed", "tolerance"), ("gain-error", "detected", None)]


def test_a_new_subject_gets_rates_and_repeats():
    report = audit(TrustedFile(), repeats=2)
    assert statuses(report) == {(11, "half-exp"): "missed", (12, "gain-error"): "detected"}
    assert [mutant["repeats"]["rejections"] for mutant in report["mutants"]] == [0, 2]
