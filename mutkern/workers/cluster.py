"""Runs workers on a Ray cluster. If a node is lost, its jobs run again on another node."""

import collections
import contextlib
import logging
import math
import os
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayActorError, RayError

from mutkern import cache, cache_size
from mutkern.errors import IncompleteError, MutkernError, describe
from mutkern.workers import file_transfer
from mutkern.workers.capacity import MAX_WORKERS_PER_GPU, WORKER_BYTES
from mutkern.workers.local import LocalPool
from mutkern.workers.pool import Pool, Progress, Step

_WAIT_SECONDS, _CONNECT_SECONDS = 600, 20

# Called on each node. It returns LocalPool's `warm_up` and `is_spent`, and the node's traits: the
# properties, such as versions and the device, that must be equal on all nodes.
NodeSetup = Callable[[], tuple[Callable[[], None], Callable[[], bool], dict[str, Any]]]


class RayWorker:
    """A Ray actor that manages one worker on a node. The worker is a separate process, as it is locally."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()

    def open(
        self, files: dict[str, bytes], folder: str, set_up_node: NodeSetup
    ) -> dict[str, Any] | MutkernError:
        try:
            self._stack.enter_context(cache_size.in_use())
            self._copy = file_transfer.RemoteCopy(self._stack.enter_context(cache.scratch()).resolve(), files)
            Path(here := self._copy.local_path(folder)).mkdir(parents=True, exist_ok=True)
            os.chdir(here)
            warm_up, is_spent, traits = set_up_node()
        except MutkernError as error:
            return error
        self._pool = self._stack.enter_context(contextlib.closing(LocalPool(1, warm_up, is_spent)))
        return traits

    def run(self, step: bytes, disposable: bool) -> bytes:
        self._pool.start(0, self._copy.receive(step), disposable)
        while not (ended := self._pool.collect()):
            pass
        return self._copy.reply(ended[0][1])

    def stop_workers(self) -> None:
        self._pool.stop_workers()

    def close(self) -> None:
        self._stack.close()


class ClusterPool(Pool):
    """A pool of Ray actors. Each joins when Ray has scheduled it, and all must report the same `traits`."""

    def __init__(self, address: str, progress: Progress | None) -> None:
        super().__init__(progress)
        self._owns_connection = not ray.is_initialized()
        self._actors: list[Any] = []
        self._idle: list[Any] = []
        self._starting: dict[Any, Any] = {}  # actors, by the pending result of their open()
        self._busy: dict[Any, tuple[Any, tuple[int, bytes, bool]]] = {}
        self._waiting = collections.deque[tuple[int, bytes, bool]]()
        self.traits: dict[str, Any] = {}
        try:
            if self._owns_connection:
                _probe_port(address)
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise MutkernError(f"cannot reach a Ray cluster at {address}: {describe(error)}") from None

    @property
    def gpus(self) -> int:
        return int(ray.cluster_resources().get("GPU", 0))

    def open(self, size: int | None, on_gpus: bool, folders: Iterable[Path], set_up_node: NodeSetup) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.size = size or max(1, sum(_capacity(node, on_gpus) for node in nodes))
        # Ray counts in ten-thousandths, and rounding up would leave an actor without a GPU.
        share = math.floor(1e4 / math.ceil(self.size / self.gpus)) / 1e4 if on_gpus else 0
        needs = {"num_cpus": 1, "num_gpus": share, "scheduling_strategy": "SPREAD"}
        self._actors = [ray.remote(RayWorker).options(**needs).remote() for _ in range(self.size)]
        files = ray.put(file_transfer.pack(folders))
        folder = str(Path.cwd())
        self._starting = {actor.open.remote(files, folder, set_up_node): actor for actor in self._actors}
        while not self._idle:
            self.collect()

    def start(self, index: int, step: Step, disposable: bool) -> None:
        self._waiting.append((index, file_transfer.dumps(step), disposable))
        self._assign()

    def _assign(self) -> None:
        while self._waiting and self._idle:
            actor, job = self._idle.pop(0), self._waiting.popleft()
            self._busy[actor.run.remote(*job[1:])] = actor, job

    def collect(self) -> list[tuple[int, Any]]:
        if not (self._busy or self._starting):
            raise IncompleteError("every worker on the Ray cluster has been lost")
        ready, _ = ray.wait([*self._busy, *self._starting], timeout=None if self._busy else _WAIT_SECONDS)
        if not ready:
            raise IncompleteError(f"the Ray cluster has had no room for a worker for {_WAIT_SECONDS} s")
        ended = []
        if (answer := ready[0]) in self._starting:
            self._register(self._starting.pop(answer), answer)
        else:
            actor, job = self._busy.pop(answer)
            try:
                ended.append((job[0], file_transfer.loads(ray.get(answer))))
                self._idle.append(actor)
            except RayActorError:
                self._waiting.appendleft(job)
            except RayError as error:
                raise IncompleteError(f"on the Ray cluster: {_last_line(error)}") from None
        self._assign()
        return ended

    def _register(self, actor: Any, answer: Any) -> None:
        try:
            traits = ray.get(answer)
        except RayError as error:
            if isinstance(error, RayActorError) and (self._starting or self.traits):
                return
            raise MutkernError(f"mutkern cannot start on the Ray cluster: {_last_line(error)}") from None
        if isinstance(traits, MutkernError):
            raise MutkernError(f"on the Ray cluster: {traits}")
        self.traits = self.traits or traits
        for name, value in traits.items():
            if value != self.traits[name]:
                raise MutkernError(f"the Ray nodes differ in their {name}: {self.traits[name]} and {value}")
        self._idle.append(actor)

    def stop_workers(self) -> None:
        self._call_idle_actors("stop_workers")

    def close(self) -> None:
        try:
            self._call_idle_actors("close")
            for actor in self._actors:
                ray.kill(actor)
        finally:
            if self._owns_connection:
                ray.shutdown()

    def _call_idle_actors(self, method: str) -> None:
        if answers := [getattr(actor, method).remote() for actor in self._idle]:
            ray.wait(answers, num_returns=len(answers), timeout=30)


def _probe_port(address: str) -> None:
    """Fails early if nothing listens at the address. Ray would retry silently for many minutes."""
    if (url := urlsplit(address if "//" in address else f"//{address}")).port:
        socket.create_connection((url.hostname, url.port), _CONNECT_SECONDS).close()


def _capacity(node: dict[str, float], on_gpus: bool) -> int:
    """Returns how many workers fit on a node with these Ray resources."""
    limits = [node.get("CPU", 0), max(1, node.get("memory", 0) // WORKER_BYTES)]
    return int(min(*limits, node.get("GPU", 0) * MAX_WORKERS_PER_GPU if on_gpus else math.inf))


def _last_line(error: BaseException) -> str:
    return str(error).strip().rpartition("\n")[2]
