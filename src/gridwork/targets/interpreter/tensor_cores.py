"""Models of `mma`, `ldmatrix`, `stmatrix` and `cp.async`. Lane `4 * g + t` of a warp is at `[g, t]` in the arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gridwork.core import dtypes
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Op
from gridwork.targets.interpreter import reports
from gridwork.targets.interpreter.accesses import access
from gridwork.targets.interpreter.buffers import Buffer
from gridwork.targets.interpreter.cfg import as_lanes, element_type
from gridwork.targets.interpreter.lanes import Group

if TYPE_CHECKING:
    from gridwork.targets.interpreter.operations import Executor

_TF32_BITS = np.uint32(0xFFFFE000)  # The hardware ignores the rest.
_ADA_BITS, _ADA_PRODUCTS = 14, 16  # What its `f8` sums keep, and how many products it adds at a time.


def is_whole(executor: Executor, op: Op, group: Group) -> bool:
    """Whether the group has all 32 lanes of its warps, and a fault if not: these instructions do not wait."""
    if "whole warps" not in group.memo:
        is_short = np.bincount(group["warp"])[group["warp"]] != WARP_SIZE
        if is_short.any():
            warp = group["warp"] == group["warp"][is_short.argmax()]
            executor.launch.stop(reports.partial_warp(executor.batch, op, group["thread"][warp]))
            return False
        group.memo["whole warps"] = True
    return True


def _result(columns: Any) -> Any:
    return tuple(columns) if len(columns) > 1 else columns[0]


def fragment(registers: Any, lanes: int, element: str | None = None) -> np.ndarray:
    """The numbers in some registers, by [register, warp, g, t, place in the register]."""
    numbers = np.empty((len(registers), lanes), registers[0].dtype)
    for row, register in zip(numbers, registers, strict=True):
        row[:] = register
    numbers = unpacked(numbers, element) if element else numbers.astype(np.float64)
    return numbers.reshape(len(registers), lanes // WARP_SIZE, 8, 4, -1)


def unpacked(words: np.ndarray, element: str) -> np.ndarray:
    """The numbers in some `u32`s, as the tensor cores read them."""
    numbers = (words & _TF32_BITS).view(np.float32) if element == "tf32" else words.view(getattr(dtypes, element).dtype)
    return numbers.astype(np.float64)


def mma(executor: Executor, op: Op, group: Group, *registers: Any) -> Any:
    """Multiply and add in `f64`, and round once, unless this GPU `truncates`. A GPU may differ in the last bits."""
    count, depth, element = len(op.results), op.attrs["depth"], op.attrs["element"]
    if not is_whole(executor, op, group):
        return registers[-count:]
    warps, halves = group.size // WARP_SIZE, count // 2
    a, b = (
        fragment(part, group.size, element)
        for part in (registers[: halves * depth], registers[halves * depth : -count])
    )
    # `a` has row `g` of each 8 rows and `b` has column `g`. Both have the t-th part of each `depth`-th part of K.
    a = a.reshape(depth, halves, warps, 8, -1).transpose(2, 1, 3, 0, 4).reshape(warps, 8 * halves, -1)
    b = b.reshape(depth, warps, 8, -1).transpose(1, 0, 3, 2).reshape(warps, -1, 8)
    # The result has columns `2 * t` and the next, in row `g` of each 8 rows.
    c = fragment(registers[-count:], group.size).reshape(halves, 2, warps, 8, 4).transpose(2, 0, 3, 4, 1)
    c = c.reshape(warps, 8 * halves, 8)
    total = _truncated_sum(a, b, c) if "truncates" in op.attrs else a @ b + c
    total = total.reshape(warps, halves, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(count, -1)
    dtype = op.result.type
    return tuple((total.astype(np.int64) if dtype.is_integer else total).astype(dtype.dtype))


def _truncated_sum(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
    """`a @ b + total` as published measurements describe Ada's: the terms lose what is below the largest's 14 bits."""

    def cut(numbers: np.ndarray, like: np.ndarray) -> np.ndarray:
        place = np.ldexp(1.0, np.frexp(np.where(np.isfinite(like), like, 1))[1] - _ADA_BITS)
        return np.trunc(numbers / place) * place

    products = np.einsum("wmk,wkn->kwmn", a, b)
    for start in range(0, len(products), _ADA_PRODUCTS):
        terms = np.concatenate([total[None], products[start : start + _ADA_PRODUCTS]])
        total = cut(terms, abs(terms).max(axis=0)).sum(axis=0)
        total = cut(total, total)
    return total


def each_repeated(group: Group, times: int) -> Group:
    """A group with `times` places for each lane, so that a wide access is checked at one go."""
    if ("repeated", times) not in group.memo:
        group.memo["repeated", times] = group.only(np.repeat(np.arange(group.size), times))
    return group.memo["repeated", times]


def _repeated(value: Any, times: int) -> Any:
    return np.repeat(value, times) if value.ndim else value


def _indices(first_byte: Any, lanes: int, times: int, itemsize: int) -> np.ndarray:
    return (as_lanes(first_byte // itemsize, lanes)[:, None] + np.arange(times)).ravel()


def _matrix_words(op: Op, group: Group, count: int, predicate: Any, pointer: Any, index: Any) -> tuple[Any, ...]:
    """The group, predicate, pointer and index of an access to each word of the rows that the lanes give."""
    if not predicate.all():
        predicate = np.repeat(as_lanes(predicate, group.size).reshape(-1, WARP_SIZE).all(axis=1), WARP_SIZE)
    operands, rows = (predicate, pointer, index), group
    if 8 * count < WARP_SIZE:
        if ("rows", count) not in group.memo:
            is_used = group["rank"] % WARP_SIZE < 8 * count
            group.memo["rows", count] = is_used, group.only(is_used)
        is_used, rows = group.memo["rows", count]
        predicate, pointer, index = (value[is_used] if value.ndim else value for value in operands)
    indices = _indices(index * op.attrs["unit"], rows.size, 4, 4)
    return each_repeated(rows, 4), _repeated(predicate, 4), _repeated(pointer, 4), indices


def _transposed(op: Op, words: np.ndarray) -> np.ndarray:
    if not op.attrs["transpose"]:
        return words
    return words.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1).ravel().view(np.uint32)


def ldmatrix(executor: Executor, op: Op, group: Group, *address: Any) -> Any:
    count, (read,) = len(op.results), executor.cfg.parts[op]
    if not is_whole(executor, op, group):
        return _result([np.uint32(0)] * count)
    words = _transposed(op, access(executor, read, *_matrix_words(op, group, count, *address)))
    return _result(words.reshape(-1, count, WARP_SIZE).transpose(1, 0, 2).reshape(count, -1))


def stmatrix(executor: Executor, op: Op, group: Group, *operands: Any) -> None:
    address, registers, (write,) = operands[:3], operands[3:], executor.cfg.parts[op]
    if is_whole(executor, op, group):
        words = np.stack([as_lanes(register, group.size).reshape(-1, WARP_SIZE) for register in registers], 1).ravel()
        access(executor, write, *_matrix_words(op, group, len(registers), *address), _transposed(op, words))


class _Copy(NamedTuple):
    """What one `cp_async` is moving. Each array has a row for each lane of the group."""

    op: Op
    group: Group
    turn: np.ndarray  # How many groups the lane had committed before it.
    destination: Buffer
    offsets: np.ndarray  # Of words, in the destination's storage.
    source: Any
    first_byte: np.ndarray
    valid: np.ndarray
    words: np.ndarray

    def only(self, which: np.ndarray) -> _Copy:
        parts: list[Any] = [part[which] if isinstance(part, np.ndarray) else part for part in self[2:]]
        return _Copy(self.op, self.group.only(which), *parts)


class Copies:
    """The asynchronous copies of a batch.

    A copy may happen at any time from its start to its wait. So it counts as an access at both, and in between,
    nothing may touch its destination or change its source.
    """

    def __init__(self, lanes: int) -> None:
        self.committed = np.zeros(lanes, np.int64)
        self.unfinished: list[_Copy] = []


def _read_source(executor: Executor, op: Op, group: Group, pointer: Any, first_byte: Any, count: Any) -> np.ndarray:
    """Each lane's row of words."""
    read, size = executor.cfg.parts[op][0], op.attrs["size"]
    itemsize = element_type(read).itemsize
    times, is_cut = size // itemsize, (count != size).any()
    wanted = (np.arange(0, size, itemsize) < count[:, None]).ravel() if is_cut else np.True_
    indices = _indices(first_byte, group.size, times, itemsize)
    data = access(executor, read, each_repeated(group, times), wanted, pointer, indices).view(np.uint8)
    data = data.reshape(group.size, size)
    return (data * (np.arange(size) < count[:, None]) if is_cut else data).view(np.uint32)


def cp_async(executor: Executor, op: Op, group: Group, *operands: Any) -> None:
    predicate, pointer, index, source, source_index, count = operands
    if not predicate.all() or pointer.ndim or source.ndim:
        keys = as_lanes(np.where(predicate, pointer * len(executor.launch.buffers) + source, -1)[()], group.size)
        for key in np.unique(keys[keys >= 0]):
            which, (pointer, source) = keys == key, divmod(key, len(executor.launch.buffers))
            numbers = [value[which] if value.ndim else value for value in (index, source_index, count)]
            cp_async(executor, op, group.only(which), np.True_, pointer, numbers[0], source, *numbers[1:])
        return
    write, times, buffer = executor.cfg.parts[op][1], op.attrs["size"] // 4, executor.launch.buffers[pointer]
    first_byte, count = as_lanes(source_index * op.attrs["source_unit"], group.size), as_lanes(count, group.size)
    words = _read_source(executor, op, group, source, first_byte, count)
    indices, lanes = _indices(index * op.attrs["unit"], group.size, times, 4), each_repeated(group, times)
    access(executor, write, lanes, np.True_, pointer, indices, words.ravel())
    if executor.launch.error:
        return  # Some of it may be outside the memory, and only the first error is reported.
    backing, offsets = buffer.backing, lanes["block"] * (buffer.pitch // 4) + indices
    if backing.arriving is None:
        backing.arriving = np.zeros(len(backing.data) // 4, np.int64)
    backing.arriving[offsets] = executor.order.stamps(lanes, executor.cfg.sites[write])
    turn = executor.copies.committed[group.lanes]
    copy = _Copy(op, group, turn, buffer, offsets.reshape(-1, times), source, first_byte, count, words)
    executor.copies.unfinished.append(copy)


def cp_async_commit(executor: Executor, op: Op, group: Group) -> None:
    executor.copies.committed[group.lanes] += 1


def cp_async_wait(executor: Executor, op: Op, group: Group) -> None:
    copies, finished_before = executor.copies, np.zeros(executor.batch.size, np.int64)
    finished_before[group.lanes] = copies.committed[group.lanes] - op.attrs["pending"]
    waiting, copies.unfinished = copies.unfinished, []
    for copy in waiting:
        is_done = copy.turn < finished_before[copy.group.lanes]
        if is_done.all():
            _finish(executor, op, copy)
        elif is_done.any():
            _finish(executor, op, copy.only(is_done))
            copies.unfinished.append(copy.only(~is_done))
        else:
            copies.unfinished.append(copy)


def _finish(executor: Executor, wait: Op, copy: _Copy) -> None:
    source = executor.launch.buffers[copy.source]
    if source.backing.shadow:
        now = _read_source(executor, copy.op, copy.group, copy.source, copy.first_byte, copy.valid)
        if (changed := np.argwhere(now.view(np.uint8) != copy.words.view(np.uint8))).size:
            lane, byte = changed[0]
            act = copy.op, copy.group["thread"][lane]
            executor.launch.stop(reports.source_changed(executor.batch, source, copy.first_byte[lane] + byte, act))
    backing, offsets = copy.destination.backing, copy.offsets.ravel()
    backing.arriving[offsets] = 0
    lanes, shadow = each_repeated(copy.group, copy.offsets.shape[1]), backing.shadow
    stamps = executor.order.stamps(lanes, executor.cfg.sites[executor.cfg.parts[wait][0]])
    cells = 4 // shadow.granule
    for part in range(cells):
        shadow.last_write[shadow.slots(offsets * cells + part)] = stamps


RULES = {rule.__name__: rule for rule in (mma, ldmatrix, stmatrix, cp_async, cp_async_commit, cp_async_wait)}
