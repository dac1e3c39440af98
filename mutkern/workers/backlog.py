"""Which job a free worker gets."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence


class Backlog:
    """Keeps each worker on one topic, such as a problem, whose references and kernels it has at hand.

    Workers share a topic only once all have been begun. The largest are begun first.
    """

    def __init__(self, order: Iterable[int], topics: Sequence[int]) -> None:
        self._topics = topics
        queues = collections.defaultdict[int, collections.deque[int]](collections.deque)
        for index in order:
            queues[topics[index]].append(index)
        self._untouched = collections.deque(sorted(queues.items(), key=lambda item: -len(item[1])))
        self._begun: dict[int, collections.deque[int]] = {}
        self._workers = collections.Counter[int]()
        self._vacated: list[int] = []
        self.running = 0

    @property
    def is_empty(self) -> bool:
        return not (self._untouched or self._begun)

    def take(self) -> int:
        topic = self._next_topic()
        index = self._begun[topic].popleft()
        if not self._begun[topic]:
            del self._begun[topic]
        self._workers[topic] += 1
        self.running += 1
        return index

    def finish(self, index: int) -> None:
        self._vacated.append(topic := self._topics[index])
        self._workers[topic] -= 1
        self.running -= 1

    def _next_topic(self) -> int:
        while self._vacated:
            if (topic := self._vacated.pop()) in self._begun:
                return topic
        if self._untouched:
            topic, queue = self._untouched.popleft()
            self._begun[topic] = queue
            return topic
        return max(self._begun, key=lambda topic: len(self._begun[topic]) / (self._workers[topic] + 1))
