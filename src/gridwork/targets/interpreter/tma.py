"""A model of the tensor memory accelerator, and of the fence that it and `wgmma` need.

A store, like a `wgmma`, may touch memory at any time until it is waited for. So it counts as an access at both ends.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gridwork.ir.nodes import Op
from gridwork.targets.interpreter import mbarriers, reports
from gridwork.targets.interpreter.accesses import access, store_in_block
from gridwork.targets.interpreter.arithmetic import all_within
from gridwork.targets.interpreter.cfg import as_lanes, element_type
from gridwork.targets.interpreter.lanes import Group
from gridwork.targets.interpreter.tensor_cores import each_repeated

if TYPE_CHECKING:
    from gridwork.targets.interpreter.operations import Executor

Replay = Callable[[], Any]


class Bulk:
    def __init__(self) -> None:
        self.fenced = {"shared": 0, "global": 0}  # The time of any thread's last `fence_async`.
        # By (kind, lane): the groups of accesses that have not been waited for. The last is still open.
        self.unfinished: dict[tuple[str, int], list[list[Replay]]] = defaultdict(lambda: [[]])

    def begin(self, kind: str, lane: Group, replay: Replay) -> Any:
        self.unfinished[kind, int(lane.lanes[0])][-1].append(replay)
        return replay()

    def commit(self, kind: str, lanes: np.ndarray) -> None:
        for lane in lanes.tolist():
            self.unfinished[kind, lane].append([])

    def finish(self, kind: str, lanes: np.ndarray, pending: int) -> None:
        for groups in (self.unfinished[kind, lane] for lane in lanes.tolist()):
            while len(groups) > pending + 1:
                for replay in groups.pop(0):
                    replay()


def swizzled(byte: np.ndarray, swizzle: int) -> np.ndarray:
    """A swizzled address: runs of 16 bytes change places, by the address's bits from 128 up."""
    return byte ^ (byte >> 3 & max(swizzle - 16, 0))


def each_lane(group: Group, positions: Any, *operands: Any) -> Any:
    """A group of one for each of those places, with its operands."""
    columns = [as_lanes(value, group.size) for value in operands]
    return ((group.only(np.array([index])), *(column[index] for column in columns)) for index in positions)


def read(executor: Executor, part: Op, lane: Group, pointer: Any, indices: np.ndarray) -> np.ndarray:
    """One lane's load of many elements, by a unit that sees ordinary writes only after a fence."""
    buffer, order = executor.launch.buffers[pointer], executor.order
    found = access(executor, part, each_repeated(lane, len(indices)), np.True_, pointer, indices)
    shadow, size, window = buffer.backing.shadow, element_type(part).itemsize, buffer.window(part)
    if shadow and all_within(indices, window.low, window.high):
        start = lane["block"][0] * buffer.pitch if buffer.space == "shared" else buffer.offset
        stamps = shadow.last_write[shadow.slots((start + indices * size) // shadow.granule)]
        is_ordinary = np.array([False, *("is_async" not in op.attrs for op in executor.cfg.accesses)])
        is_late = is_ordinary[order.site_of(stamps)] & (
            stamps >> order.time_shift >= executor.bulk.fenced[buffer.space]
        )
        if is_late.any():
            stamp = int(stamps[index := is_late.argmax()])
            write = executor.cfg.accesses[order.site_of(stamp) - 1], order.thread_of(stamp)
            acts = write, (part, lane.first_thread)
            executor.launch.stop(reports.unfenced(executor.batch, buffer, int(indices[index]) * size, *acts))
    return found


def _box(executor: Executor, op: Op, byte: Any, corner: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    """Which of the box's elements are inside the tensor, and their indices there; and its words in shared memory."""
    item, launch = op.attrs["map"], executor.launch
    offset, *layout = (
        part.evaluate(launch.arguments, launch.grid, launch.block) for part in (item.offset, *item.shape, *item.strides)
    )
    shape, strides = np.array(layout[: len(corner)]), np.array([*layout[len(corner) :], 1])
    points = np.indices(item.box).reshape(len(corner), -1).T + np.array(corner, np.int64)
    inside = ((points >= 0) & (points < shape)).all(axis=1)
    words = swizzled(byte + np.arange(0, len(points) * item.dtype.itemsize, 4), item.swizzle) // 4
    return inside, offset + points[inside] @ strides, words


def tma_load(executor: Executor, op: Op, group: Group, *operands: Any) -> None:
    (source, target), item = executor.cfg.parts[op], op.attrs["map"]
    for lane, predicate, pointer, index, tensor, *rest in each_lane(group, range(group.size), *operands):
        (barrier, position, mask, *corner), blocks = rest, [int(lane["block"][0])]
        if op.attrs["multicast"]:
            first = mbarriers.first_of_cluster(executor, blocks[0])
            blocks = [first + rank for rank in range(executor.launch.host.plan.cluster) if mask >> rank & 1]
        keys = [(block, int(barrier), int(position)) for block in blocks]
        counters = executor.barriers.valid(executor, op, each_repeated(lane, len(keys)), keys)
        inside, indices, words = _box(executor, op, index * op.attrs["unit"], corner)
        data, buffer = np.zeros(len(inside), element_type(source).dtype), executor.launch.buffers[pointer]
        if predicate and len(indices):
            data[inside] = read(executor, source, lane, tensor, indices)
        if item.rounds_to_tf32:
            data = np.where(data & 0x7F800000 == 0x7F800000, data, data + 0x1000 & 0xFFFFE000)
        lanes, backing = each_repeated(lane, len(words)), buffer.backing
        if backing.arriving is None:
            backing.arriving = np.zeros(len(backing.data) // 4, np.int64)
        for block, counter in zip(blocks, counters, strict=True):
            if predicate and 0 <= words.min() <= words.max() < buffer.size // 4:
                store_in_block(executor, target, lanes, block, pointer, words, data.view(np.uint32))
                positions = block * (buffer.pitch // 4) + words
                backing.arriving[positions] = executor.order.stamps(lanes, executor.cfg.sites[target])
                counter.copies.append((counter.phase, backing.arriving, positions))
            mbarriers.signal(executor, op, lane, [counter], [(0, -data.nbytes)])


def tma_store(executor: Executor, op: Op, group: Group, *operands: Any) -> None:
    source, target = executor.cfg.parts[op]
    for lane, predicate, pointer, index, tensor, *corner in each_lane(group, range(group.size), *operands):
        inside, indices, words = _box(executor, op, index * op.attrs["unit"], corner)
        if predicate and len(indices):
            fetch = functools.partial(read, executor, source, lane, pointer, words)
            data = executor.bulk.begin("tma reads", lane, fetch).view(element_type(target).dtype)[inside]
            write = functools.partial(access, executor, target, each_repeated(lane, len(data)), np.True_, tensor)
            if op.attrs["adds"]:  # Only once.
                write(indices, data)
                data = np.full_like(data, -0.0)
            executor.bulk.begin("tma writes", lane, functools.partial(write, indices, data))


def tma_commit(executor: Executor, op: Op, group: Group) -> None:
    for kind in ("tma reads", "tma writes"):
        executor.bulk.commit(kind, group.lanes)


def tma_wait(executor: Executor, op: Op, group: Group) -> None:
    for kind in ("tma reads",) if op.attrs["reads_only"] else ("tma reads", "tma writes"):
        executor.bulk.finish(kind, group.lanes, op.attrs["pending"])


def fence_async(executor: Executor, op: Op, group: Group) -> None:
    spaces = ("shared",) if op.attrs["shared_only"] else ("shared", "global")
    executor.bulk.fenced.update(dict.fromkeys(spaces, executor.order.tick()))


RULES = {rule.__name__: rule for rule in (tma_load, tma_store, tma_commit, tma_wait, fence_async)}
