"""A Ray actor: one worker's place on a node. The worker is a process of its own, as it is locally."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mutkern import cache, cache_size
from mutkern.errors import MutkernError
from mutkern.workers.local import LocalPool
from mutkern.workers.parcel import Copy

# Gives the warm-up and the test for a spent worker, and whatever must be alike on all nodes.
Arrival = Callable[[], tuple[Callable[[], None], Callable[[], bool], dict[str, Any]]]


class Seat:
    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()

    def open(self, files: dict[str, bytes], folder: str, arrive: Arrival) -> dict[str, Any] | MutkernError:
        try:
            self._stack.enter_context(cache_size.in_use())
            self._copy = Copy(self._stack.enter_context(cache.scratch()).resolve(), files)
            Path(here := self._copy.place(folder)).mkdir(parents=True, exist_ok=True)
            os.chdir(here)
            warm_up, is_spent, traits = arrive()
        except MutkernError as error:
            return error
        self._pool = self._stack.enter_context(contextlib.closing(LocalPool(1, warm_up, is_spent)))
        return traits

    def run(self, step: bytes, disposable: bool) -> bytes:
        self._pool.start(0, self._copy.receive(step), disposable)
        while not (ended := self._pool.collect()):
            pass
        return self._copy.reply(ended[0][1])

    def dismiss(self) -> None:
        self._pool.dismiss()

    def close(self) -> None:
        self._stack.close()
