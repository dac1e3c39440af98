"""What the functions share: checking arguments, and starting workers."""

import contextlib
import functools
import gc
import importlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import astuple
from pathlib import Path

from mutkern import cache, cache_size, installation
from mutkern.device import Target, any_broken, choose, free_memory
from mutkern.device.gpu.queues import queues_for
from mutkern.errors import IncompleteError, MutkernError
from mutkern.files import Json, PathLike
from mutkern.report.schema import Environment
from mutkern.workers.capacity import default_size
from mutkern.workers.local import LocalPool
from mutkern.workers.pool import Failure, Pool, Progress


def require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value > 0:
            raise MutkernError(f"{name} must be above zero, not {value}")


def require_one_of(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise MutkernError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def require_shard_and_resume(shard: tuple[int, int] | None, resume: bool, out: PathLike | None) -> None:
    if shard and not 1 <= shard[0] <= shard[1]:
        raise MutkernError("there is no shard {}/{}: K counts from 1 to N".format(*shard))
    if resume and out is None:
        raise MutkernError("resume needs out, the folder of the run to go on with")


def unique_name(stem: str, taken: Collection[str]) -> str:
    names = (f"{stem}-{number}" if number > 1 else stem for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def start_worker(target: Target, pool: Pool) -> Environment:
    """Starts a first worker, and returns the environment that it finds."""
    from mutkern.report.entries import environment

    (found,) = pool.map("Starting workers", environment, [(target,)])
    if isinstance(found, Failure):
        raise IncompleteError(f"cannot start a worker: {found.reason}")
    return found


def _warm_up(target: Target) -> None:
    import mutkern.checkers.command
    import mutkern.checkers.function
    import mutkern.subjects.corpus.recording
    import mutkern.subjects.library.recording  # noqa: F401
    from mutkern.witness.context import warm_up

    warm_up(target)


@functools.cache
def _import_ahead() -> None:
    """Imports what the new workers of each audit would import again. It pays in a program of many audits."""
    # The first is for `torch.testing.assert_close`, and takes seconds. The second is for Triton's launches.
    for name in ("torch.distributed.tensor", "triton.experimental.gluon.nvidia"):
        with contextlib.suppress(Exception):  # then the worker that needs it says why
            importlib.import_module(name)
    gc.freeze()


@contextlib.contextmanager
def workers(
    device: str, jobs: int | None, progress: Progress | None, warm_up: Callable[[], None] | None = None
) -> Iterator[tuple[Target, LocalPool]]:
    require_positive(jobs=jobs)
    installation.require_supported()
    target = choose(device)
    gpus = free_memory(target) if jobs != 1 else {}
    with cache_size.in_use():
        size, warm_up = (
            jobs or default_size(list(gpus.values())),
            warm_up or functools.partial(_warm_up, target),
        )
        pool = LocalPool(size, warm_up, any_broken, progress, list(gpus))
        if target.device == "cuda":
            pool.environment_for = queues_for
        with contextlib.closing(pool):
            if target.device == "cpu" and not pool.is_first:
                pool.prepare(_import_ahead, is_harmless=True)
            yield target, pool


@contextlib.contextmanager
def cluster(
    address: str, device: str, jobs: int | None, progress: Progress | None, folders: Iterable[Path]
) -> Iterator[tuple[Target, Pool]]:
    """Starts workers on a Ray cluster. The device is that of the nodes, whatever this machine has."""
    require_positive(jobs=jobs)
    require_one_of("device", device, ("auto", "cpu", "cuda"))
    try:
        from mutkern.workers.cluster import ClusterPool
    except ImportError:
        raise MutkernError('--ray needs Ray. Install it with the extra: pip install ".[ray]"') from None
    with contextlib.closing(ClusterPool(address, progress)) as pool:
        if device == "cuda" and not pool.gpus:
            raise MutkernError(f"the Ray cluster at {address} has no GPU. Use --device cpu for the simulator")
        on_gpus = device != "cpu" and pool.gpus > 0
        if on_gpus:
            pool.environment_for = queues_for
        pool.open(jobs, on_gpus, folders, functools.partial(_arrive, "cuda" if on_gpus else "cpu"))
        if pool.traits["mutkern"] != own_version():
            raise MutkernError("the Ray nodes have another version of mutkern than this machine")
        yield Target(*pool.traits["device"]), pool


def own_version() -> str:
    return cache.code_version(".")[:16]


def _arrive(device: str) -> tuple[Callable[[], None], Callable[[], bool], Json]:
    from mutkern.compile import versions

    installation.require_supported()
    target = choose(device)
    traits = {"mutkern": own_version(), "device": astuple(target), "versions": versions()}
    return functools.partial(_warm_up, target), any_broken, traits
