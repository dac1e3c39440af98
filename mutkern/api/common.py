"""What the functions share: checking arguments, and starting workers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from mutkern import cache
from mutkern.device import Target, any_broken, choose
from mutkern.errors import MutkernError
from mutkern.files import require_writable
from mutkern.workers.pool import Pool, Progress, default_size

Json = dict[str, Any]


def require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            raise MutkernError(f"{name} must be above zero, not {value}")


def require_one_of(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise MutkernError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _warm_up(target: Target) -> None:
    import mutkern.audit.run
    import mutkern.library.stage  # noqa: F401
    from mutkern.witness.bench import warm_up

    warm_up(target)


@contextlib.contextmanager
def workers(device: str, jobs: int | None, progress: Progress | None) -> Iterator[tuple[Target, Pool]]:
    require_positive(jobs=jobs)
    target = choose(device)
    require_writable(cache.root())
    pool = Pool(jobs or default_size(), functools.partial(_warm_up, target), any_broken, progress)
    with contextlib.closing(pool):
        yield target, pool
