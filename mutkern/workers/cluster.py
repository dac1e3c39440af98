"""Workers on a Ray cluster. A job whose node is lost goes to another."""

from __future__ import annotations

import collections
import logging
import math
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayActorError, RayError

from mutkern.errors import IncompleteError, MutkernError, describe
from mutkern.workers import parcel
from mutkern.workers.capacity import MOST_FOR_A_GPU, WORKER_BYTES
from mutkern.workers.pool import Pool, Progress, Step
from mutkern.workers.seat import Arrival, Seat

_PATIENCE_SECONDS, _KNOCK_SECONDS = 600, 20


class ClusterPool(Pool):
    """Seats join as Ray finds room for them, and must all have the same `traits`."""

    def __init__(self, address: str, progress: Progress | None) -> None:
        super().__init__(progress)
        self._is_ours = not ray.is_initialized()
        self._seats: list[Any] = []
        self._idle: list[Any] = []
        self._opening: dict[Any, Any] = {}  # seats, by the answer that is awaited from each
        self._busy: dict[Any, tuple[Any, tuple[int, bytes, bool]]] = {}
        self._waiting = collections.deque[tuple[int, bytes, bool]]()
        self.traits: dict[str, Any] = {}
        try:
            if self._is_ours:
                _knock(address)
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise MutkernError(f"cannot reach a Ray cluster at {address}: {describe(error)}") from None

    @property
    def gpus(self) -> int:
        return int(ray.cluster_resources().get("GPU", 0))

    def open(self, size: int | None, on_gpus: bool, folders: Iterable[Path], arrive: Arrival) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.size = size or max(1, sum(_room(node, on_gpus) for node in nodes))
        # Ray counts in ten-thousandths, and rounding up would leave a seat without a place.
        share = math.floor(1e4 / math.ceil(self.size / self.gpus)) / 1e4 if on_gpus else 0
        needs = {"num_cpus": 1, "num_gpus": share, "scheduling_strategy": "SPREAD"}
        self._seats = [ray.remote(Seat).options(**needs).remote() for _ in range(self.size)]
        files = ray.put(parcel.pack(folders))
        self._opening = {seat.open.remote(files, str(Path.cwd()), arrive): seat for seat in self._seats}
        while not self._idle:
            self.collect()

    def start(self, index: int, step: Step, disposable: bool) -> None:
        self._waiting.append((index, parcel.dumps(step), disposable))
        self._assign()

    def _assign(self) -> None:
        while self._waiting and self._idle:
            seat, job = self._idle.pop(0), self._waiting.popleft()
            self._busy[seat.run.remote(*job[1:])] = seat, job

    def collect(self) -> list[tuple[int, Any]]:
        if not (self._busy or self._opening):
            raise IncompleteError("every worker on the Ray cluster has been lost")
        ready, _ = ray.wait([*self._busy, *self._opening], timeout=None if self._busy else _PATIENCE_SECONDS)
        if not ready:
            raise IncompleteError(f"the Ray cluster has had no room for a worker for {_PATIENCE_SECONDS} s")
        ended = []
        if (answer := ready[0]) in self._opening:
            self._admit(self._opening.pop(answer), answer)
        else:
            seat, job = self._busy.pop(answer)
            try:
                ended.append((job[0], parcel.loads(ray.get(answer))))
                self._idle.append(seat)
            except RayActorError:
                self._waiting.appendleft(job)
            except RayError as error:
                raise IncompleteError(f"on the Ray cluster: {_cause(error)}") from None
        self._assign()
        return ended

    def _admit(self, seat: Any, answer: Any) -> None:
        try:
            traits = ray.get(answer)
        except RayError as error:
            if isinstance(error, RayActorError) and (self._opening or self.traits):
                return
            raise MutkernError(f"mutkern cannot start on the Ray cluster: {_cause(error)}") from None
        if isinstance(traits, MutkernError):
            raise MutkernError(f"on the Ray cluster: {traits}")
        self.traits = self.traits or traits
        for name, value in traits.items():
            if value != self.traits[name]:
                raise MutkernError(f"the Ray nodes differ in their {name}: {self.traits[name]} and {value}")
        self._idle.append(seat)

    def dismiss(self) -> None:
        self._tell("dismiss")

    def close(self) -> None:
        try:
            self._tell("close")
            for seat in self._seats:
                ray.kill(seat)
        finally:
            if self._is_ours:
                ray.shutdown()

    def _tell(self, method: str) -> None:
        if answers := [getattr(seat, method).remote() for seat in self._idle]:
            ray.wait(answers, num_returns=len(answers), timeout=30)


def _knock(address: str) -> None:
    """Ray itself would try a wrong address for many minutes, in silence."""
    if (place := urlsplit(address if "//" in address else f"//{address}")).port:
        socket.create_connection((place.hostname, place.port), _KNOCK_SECONDS).close()


def _room(node: dict[str, float], on_gpus: bool) -> int:
    limits = [node.get("CPU", 0), max(1, node.get("memory", 0) // WORKER_BYTES)]
    return int(min(*limits, node.get("GPU", 0) * MOST_FOR_A_GPU if on_gpus else math.inf))


def _cause(error: BaseException) -> str:
    return str(error).strip().rpartition("\n")[2]
