"""Happens-before through fences and ordered atomics.

An atomic write publishes, at its element, what its thread has released. An atomic read picks that up, and the thread
knows it once it acquires. Each of these is kept twice: for the thread's own block, and for the grid.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gridwork.targets.interpreter import clocks
from gridwork.targets.interpreter.clocks import Clock, join
from gridwork.targets.interpreter.lanes import Batch, Group

if TYPE_CHECKING:
    from gridwork.targets.interpreter.ordering import Order

_LEVELS = {"block": (0,), "grid": (0, 1)}


class Handoffs:
    def __init__(self, order: Order, blocks: int) -> None:
        self.order, self.shape = order, clocks.Shape(blocks)
        self.published: list[dict[Any, Clock]] = [{}, {}]

    def begin(self, batch: Batch) -> None:
        self.batch = batch
        self.published[0] = {}
        self.known = np.full(batch.size, None)
        self.seen = np.full((2, batch.size), None)  # By relaxed reads. The next fence makes it known.
        # As of the last fence: what was known, and the times of the thread, its warp and its block.
        self.fenced = np.full((2, batch.size), None)
        self.fence_times = np.zeros((2, 3, batch.size), np.int64)
        self.has_news = {scope: np.zeros(batch.size, bool) for scope in ("warp", "block")}  # For the next barrier.

    def _times(self, group: Group) -> np.ndarray:
        synced = self.order.synced
        now = np.full(group.size, self.order.tick())
        return np.stack([now, synced["warp"][group["warp"]], synced["block"][group["block"]]])

    def _note_news(self, lanes: Any) -> None:
        for flags in self.has_news.values():
            flags[lanes] = True

    def fence(self, group: Group, scope: str) -> None:
        lanes, times, joiner = group.lanes, self._times(group), np.frompyfunc(_Joiner(), 2, 1)
        for level in _LEVELS[scope]:
            self.known[lanes] = joiner(self.known[lanes], self.seen[level, lanes])
        for level in _LEVELS[scope]:
            self.fenced[level, lanes] = self.known[lanes]
            self.fence_times[level][:, lanes] = times
        self._note_news(lanes)

    def barrier(self, group: Group, scope: str) -> None:
        """Threads that meet pool what they know. A fence on one side of the barrier serves an atomic on the other."""
        news = self.has_news[scope]
        if not news.any():
            return
        for unit in np.intersect1d(self.batch.columns[scope][news], group[scope]).tolist():
            lanes = self.batch.lanes_of(scope, unit)
            for row in (self.known, *self.seen, *self.fenced):
                row[lanes] = clocks.join_all(row[lanes])
            for own, warp, block in self.fence_times[:, :, lanes]:
                (warp if scope == "warp" else block)[:] = own.max()
            news[lanes] = False

    def atomic(self, group: Group, elements: list[Any], wrote: np.ndarray, reads: bool, order: str, scope: str) -> None:
        """The lanes take their turns in order, as they did for the values."""
        acquires, releases = order in ("acquire", "acq_rel"), order in ("release", "acq_rel")
        gives = wrote if releases else wrote & self.fence_times[0, :, group.lanes].any(axis=1)
        if not gives.any() and not (reads and any(self.published)):
            return
        times = self._times(group).T.tolist() if releases else []
        joiner, levels = _Joiner(), _LEVELS[scope]
        rows = zip(group.lanes.tolist(), group["thread"].tolist(), group["block"].tolist(), elements, strict=True)
        for index, (lane, thread, block, element) in enumerate(rows):
            keys = (element, block), element
            for level in levels if reads else ():
                if (found := self.published[level].get(keys[level])) is not None:
                    row = self.known if acquires else self.seen[level]
                    row[lane] = joiner(row[lane], found)
            for level in levels if gives[index] else ():
                moments = times[index] if releases else self.fence_times[level, :, lane].tolist()
                if any(moments):
                    knowledge = self.known[lane] if releases else self.fenced[level, lane]
                    earlier = join(self.published[level].get(keys[level]), knowledge)
                    self.published[level][keys[level]] = join(earlier, self.shape.single(thread, *moments))
        if reads:
            self._note_news(group.lanes)

    def knows(self, lanes: np.ndarray, threads: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Whether each lane has acquired what that thread did at that time."""
        # A wide access asks the same question for many cells in a row.
        is_new = np.concatenate([[True], (lanes[1:] != lanes[:-1]) | (threads[1:] != threads[:-1])])
        answers = np.array(list(map(self.shape.time_of, self.known[lanes[is_new]], threads[is_new].tolist())))
        return times < answers[np.cumsum(is_new) - 1]


class _Joiner:
    """`join`, for many lanes that mostly have the same two clocks."""

    def __init__(self) -> None:
        self.done: dict[tuple[int, int], tuple[Clock, Clock, Clock]] = {}  # Holding the two keeps their ids apart.

    def __call__(self, a: Clock, b: Clock) -> Clock:
        if a is None or b is None:
            return a or b
        if (key := (id(a), id(b))) not in self.done:
            self.done[key] = join(a, b), a, b
        return self.done[key][0]
