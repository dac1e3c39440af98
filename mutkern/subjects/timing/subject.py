"""The variants come from the rules for timers: honest kernels are the controls, and cheats the faults."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mutkern import cache
from mutkern.audit.subject import Planner, Subject
from mutkern.audit.trials import Trials
from mutkern.changes import Changes
from mutkern.checkers.timer import TimerChecker
from mutkern.corpus.program import Program
from mutkern.device import Target
from mutkern.errors import MutkernError
from mutkern.files import bundled
from mutkern.model import Reason
from mutkern.mutate.gaps import Region
from mutkern.mutate.mutants import Mutant
from mutkern.mutate.rule import Rule
from mutkern.mutate.rule_files import TIMER_FOLDER
from mutkern.mutate.timer_rules import TimerRule, load_timer_rules
from mutkern.subjects.timing.planner import TimingPlanner
from mutkern.timing import proof
from mutkern.timing.experiment import USUAL_SECONDS
from mutkern.timing.probes import Cheat, Honest, Probe
from mutkern.witness.state import Classification
from mutkern.workers.pool import Environment, Failure, Pool

_ORIGINAL, _FAMILY = "one-launch", "cheat"
_PROOF_SECONDS = 120.0


class TimingSubject(Subject):
    name, command, runs_anywhere = "the probes", "audit-timer", False

    def __init__(self, rule_folders: Sequence[str], wants_cold: bool) -> None:
        rules = load_timer_rules(rule_folders)
        self.rules = {
            name: Rule(name, _FAMILY, rule.summary, rule.benign, False, cache.digest(repr(rule)), ["python"])
            for name, rule in rules.items()
        }
        self.root, self.wants_cold = bundled("rules"), wants_cold
        self.settings: dict[str, Any] = {"corpus": None}
        self.words = ["--cache", "cold"] * wants_cold
        self.program = Program(self.root, ((_file(_ORIGINAL), rules[_ORIGINAL].wrapper),))
        self.other_sources = [Program(self.root, ((_file(name), rules[name].wrapper),)) for name in rules]
        self.original = Honest(name=_ORIGINAL, rule=rules[_ORIGINAL], seconds=USUAL_SECONDS, repeats=1)
        self.probes: dict[str, Probe] = {}
        self.mutants = []
        for name, rule in sorted(rules.items(), key=lambda item: not item[1].benign):
            for probe in _probes(name, rule):
                if self.probes.setdefault(probe.name, probe) is not probe:
                    raise MutkernError(f"two timer rules make a probe named {probe.name}")
                self.mutants.append(self._mutant(name, probe))
        self.unproved: set[str] = set()
        self.is_busy = False

    def _mutant(self, rule: str, probe: Probe) -> Mutant:
        place = (probe.name, TIMER_FOLDER, _file(rule), 1, "python", _FAMILY, rule, probe.rule.benign)
        return Mutant(*place, "", self.program, (0, 0, ""), cheat=probe.rule.wrapper)

    def start(self, chosen: Sequence[Mutant], target: Target, pool: Pool) -> str:
        self.target, self._pool = target, pool
        pool.environment_for = _worker_of_timer
        return cache.digest(repr([self.probes[mutant.id] for mutant in chosen]))[:16]

    def planner(self, trials: Trials, likely: Sequence[Mutant]) -> Planner:
        return TimingPlanner(self, trials)

    def classify(self, mutants: Sequence[Mutant], elsewhere: Sequence[Mutant]) -> list[Classification]:
        self.look_for_other_processes()
        jobs = [(self.probes[mutant.id],) for mutant in mutants]
        proofs, found = self._pool.map("Proving the probes", proof.prove, jobs, _PROOF_SECONDS), []
        for mutant, is_proved in zip(mutants, proofs, strict=True):
            if isinstance(is_proved, Failure):
                found.append(Classification(mutant, Reason.NOT_JUDGED, is_proved.reason))
            elif mutant.benign and not is_proved:
                why = "it does not take the time that its rule states"
                found.append(Classification(mutant, Reason.CONTROL_IS_WRONG, why))
            else:
                if not is_proved:
                    self.unproved.add(mutant.id)
                found.append(Classification(mutant))
        return found

    def look_for_other_processes(self) -> bool:
        (is_busy,) = self._pool.map("Watching the GPU", proof.is_busy, [()], _PROOF_SECONDS)
        if is_busy is True and not self.is_busy:
            self.is_busy = True
            logging.getLogger("mutkern").warning("WARNING: the GPU is busy, so the times may be wrong.")
        return self.is_busy

    def changed(
        self, changes: Changes, chosen: list[Mutant], global_files: set[Path]
    ) -> tuple[list[Mutant], Path | None]:
        return chosen, None

    def gaps(self, programs: Iterable[Program]) -> list[Region]:
        return []


def _file(rule: str) -> str:
    return f"{TIMER_FOLDER}/{rule}.toml"


def _probes(name: str, rule: TimerRule) -> list[Probe]:
    kind = Honest if rule.benign else Cheat
    if len(rule.seconds) == 1:
        return [kind(name=name, rule=rule, seconds=rule.seconds[0])]
    costs = {f"{1e3 * s:g}ms" if s >= 1e-3 else f"{1e6 * s:g}us": s for s in rule.seconds}
    return [kind(name=f"{name}-{cost}", rule=rule, seconds=seconds) for cost, seconds in costs.items()]


def _worker_of_timer(arguments: Sequence[Any]) -> Environment:
    """Timers do not share a worker, since one may leave a profiler or a patch behind."""
    timers = (argument for argument in arguments if isinstance(argument, TimerChecker))
    return frozenset(("MUTKERN_TIMER", timer.label) for timer in timers)
