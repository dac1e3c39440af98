"""Auditing timers."""

from collections.abc import Iterable

from mutkern.api.common import require_one_of, unique_name, workers
from mutkern.api.request import Options, Request
from mutkern.device import why_no_gpu
from mutkern.errors import MutkernError
from mutkern.files import Json, PathLike, as_list
from mutkern.mutate.timer_rules import load_timer_rules
from mutkern.report.schema import to_json
from mutkern.timing.source import TimerSource, read_timer
from mutkern.workers.pool import Progress


def audit_timers(
    timers: PathLike | Iterable[PathLike],
    *,
    out: PathLike | None = None,
    cache: str = "any",
    rule: str | Iterable[str] = (),
    rules: PathLike | Iterable[PathLike] = (),
    explain: bool = True,
    resume: bool = False,
    timeout: float | None = None,
    baseline: PathLike | Json | None = None,
    progress: Progress | None = None,
) -> Json:
    """Hands timers kernels of known cost. Returns a report, or a comparison if there are several timers.

    `out` also gets timers.json. With `cache="cold"`, a timer that leaves inputs in L2 fails every gate.
    """
    options = Options(out=out, rule=rule, rules=rules, explain=explain, resume=resume, timeout=timeout)
    request = Request.of(options | {"baseline": baseline, "progress": progress})
    require_one_of("cache", cache, ("any", "cold"))
    named: dict[str, TimerSource] = {}
    for given in as_list(timers):
        for number, source in enumerate(read_timer(given)):
            named[unique_name(source.stem + f".{source.function}" * number, named)] = source
    if not named:
        raise MutkernError("there are no timers to audit")
    if len(named) > 1 and baseline is not None:
        raise MutkernError(f"a baseline is for one timer, and these are {', '.join(named)}")
    load_timer_rules(request.rules)  # a bad rule is reported even without a GPU
    if why := why_no_gpu():
        raise MutkernError(f"timers can be audited only on a GPU, and there is none: {why}")
    with workers("cuda", 1, progress, _warm_up) as (target, pool):
        from mutkern.api.session import Session
        from mutkern.checkers.timer import TimerChecker
        from mutkern.subjects.timing.subject import TimingSubject

        checkers = {name * (len(named) > 1): TimerChecker(name, source) for name, source in named.items()}
        (session := Session(checkers, TimingSubject(request.rules, cache == "cold"), request)).run(
            target, pool
        )
    return to_json(session.save())


def _warm_up() -> None:
    """Unlike that of other audits, it leaves Triton and CUDA's hardware queues as a user has them."""
    import mutkern.checkers.timer
    import mutkern.subjects.timing.subject  # noqa: F401
