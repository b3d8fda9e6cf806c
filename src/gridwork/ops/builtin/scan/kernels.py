"""Running sums along each row. `zero` has the type to add in, and is 1 for products."""

import operator
from typing import Any, NamedTuple

from gridwork.core.dtypes import u32, u64
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.math.integers import ctz
from gridwork.lang.numbers.conversion import bitcast, select
from gridwork.lang.nvidia.ptx import prefetch
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared, workspace
from gridwork.lang.threads import atomics
from gridwork.lang.threads.indices import block_idx, grid_dim, thread_idx
from gridwork.lang.threads.synchronisation import type_of_number
from gridwork.lib.scopes import Scope, barrier, warp
from gridwork.ops.builtin.rows.teams import Team, is_past_end, job_of, piece_of, read_vector, row_of, write_vector

THREADS = 256
LINE_BYTES = 128
_OWN, _RUNNING = 1, 2  # What a tile or a group has published: its own sum, or that of the row up to its end.
_STEPS_TOGETHER = 1024  # Their sum starts from zero, so that rounding does not build up along a long row.


class Tiling(NamedTuple):
    items: CompiledIn  # A thread's elements.
    width: CompiledIn  # How many of them are neighbours.
    ahead: Any  # How many tiles further on a block prefetches.


def before_and_total(scope: Scope, value: Any, combine: Any = operator.add) -> tuple[Any, Any]:
    """The exclusive prefix sum, or product, over the scope's threads, and their total."""
    has_before, before, total = scope._combine(value, combine, True)
    return select(has_before, before, type(value)(combine is operator.mul)), total


def scan_pieces(
    team: Team, combine: Any, zero: Any, x: Tensor, out: Tensor, starts: Any, length: int, exclusive: CompiledIn
) -> None:
    """Scan one piece of a row with each team. `starts` has the sum of all before each, or is None for whole rows."""
    job = job_of(team.scope, x, 1 if starts is None else starts.shape[2])
    if is_past_end(team.scope, job, x):
        return
    source, target = (piece_of(item, job, length) for item in (x, out))
    together = 4 if team.lanes == 1 else 1
    start, stride = zero if starts is None else starts[job], _STEPS_TOGETHER * team.lanes
    for first in range(0, len(source), stride):
        carried = zero
        for base in unroll(range(first, min(first + stride, len(source)), together * team.lanes), by=1):
            # The loads come first, since a store might change what they read.
            indices = [base + k * team.lanes + team.scope.rank for k in range(together)]
            values = tuple([type(zero)(source[index]) if index < len(source) else zero for index in indices])
            for index, value in zip(tuple(indices), values, strict=True):
                before, total = before_and_total(team.scope, value, combine)
                if index < len(source):
                    target[index] = combine(start, combine(carried, before if exclusive else combine(before, value)))
                carried = combine(carried, total)
        start = combine(start, carried)


def scan_serially(combine: Any, zero: Any, x: Tensor, out: Tensor, rows: int, exclusive: CompiledIn) -> None:
    """For a CPU's one thread, which takes so many whole `rows`. Lanes would spend longer passing sums along."""
    outer, group = divmod(block_idx.x, max(ceildiv(x.shape[1], max(rows, 1)), 1))
    for inner in unroll(range(group * rows, min((group + 1) * rows, x.shape[1])), by=1):
        source, target, start = x[outer, inner], out[outer, inner], zero
        for first in unroll(range(0, len(source), _STEPS_TOGETHER), by=1):
            carried = zero
            for index in unroll(range(first, min(first + _STEPS_TOGETHER, len(source))), by=4):
                before, carried = carried, combine(carried, type(zero)(source[index]))
                target[index] = combine(start, before if exclusive else carried)
            start = combine(start, carried)


def scan_tiles(tiling: Tiling, zero: Any, x: Tensor, out: Tensor, exclusive: CompiledIn) -> None:
    """Scan in one pass, by decoupled look-back: a block holds a tile, and gets its prefix from the blocks before it."""
    items, width, ahead = tiling
    tiles = max(ceildiv(x.shape[2], THREADS * items), 1)
    row, tile = divmod(block_idx.x, tiles)
    source, target = (row_of(item, row) for item in (x, out))
    number, step = thread_idx.x // WARP_SIZE, WARP_SIZE * width
    vector_starts = [
        (tile * THREADS + number * WARP_SIZE) * items + warp.rank * width + k * step for k in range(items // width)
    ]
    is_whole = (tile + 1) * THREADS * items <= len(source)
    if is_whole:
        vectors = [[type(zero)(value) for value in read_vector(source, first, width)] for first in vector_starts]
    else:
        vectors = [[or_zero(source, first + k, zero) for k in range(width)] for first in vector_starts]

    if width > 1 and block_idx.x + ahead < grid_dim.x:
        _prefetch_tile(x, divmod(block_idx.x + ahead, tiles), THREADS * items)

    of_warp, sums = zero, []
    for vector in tuple(vectors):
        partial = [zero]
        for value in tuple(vector):
            partial.append(partial[-1] + value)
        before, total = before_and_total(warp, partial[-1])
        sums.append([of_warp + before + value for value in (partial[:-1] if exclusive else partial[1:])])
        of_warp += total
    start = _sum_before_warp(of_warp, number, (row, tile, tiles))

    if is_whole:
        for first, vector in zip(tuple(vector_starts), tuple(sums), strict=True):
            write_vector(target, first, [start + value for value in vector])
    else:
        for first, vector in zip(tuple(vector_starts), tuple(sums), strict=True):
            for k, value in enumerate(tuple(vector)):
                if first + k < len(target):
                    target[first + k] = start + value


def _prefetch_tile(x: Tensor, position: tuple[int, int], length: int) -> None:
    """Prefetch a later block's tile. Memory would otherwise be idle while blocks wait for each other's sums."""
    (row, tile), within = position, thread_idx.x * (LINE_BYTES // x.dtype.itemsize)
    if within < length and tile * length + within < x.shape[2]:
        prefetch(row_of(x, row)[tile * length + within :])


def or_zero(row: Tensor, index: int, zero: Any) -> Any:
    return type(zero)(row[index]) if index < len(row) else zero


def _sum_before_warp(of_warp: Any, number: int, position: tuple[int, int, int]) -> Any:
    warps, zero = THREADS // WARP_SIZE, type(of_warp)(0)
    sums = shared(type_of_number(of_warp), warps)
    if warp.rank == 0:
        sums[number] = of_warp
    barrier()
    if number == 0:
        before, of_tile = before_and_total(warp, or_zero(sums, warp.rank, zero))
        earlier = _look_back(of_tile, *position)
        if warp.rank < warps:
            sums[warp.rank] = earlier + before
    barrier()
    return sums[number]


def _look_back(of_tile: Any, row: int, tile: int, tiles: int) -> Any:
    """The sum of the tiles before this one. How it is associated does not depend on timing, so its bits repeat.

    The sums of the nearest tiles are read directly. Further back, groups of 32 tiles are added from left to right,
    starting from any group whose last tile has done the same and published the answer.
    """
    zero, (group, in_group) = type(of_tile)(0), divmod(tile, WARP_SIZE)
    of_tiles = workspace(u64, (grid_dim.x, len(_as_words(zero))))
    of_groups = workspace(u64, (grid_dim.x // WARP_SIZE, len(_as_words(zero))))
    first_tile, own_group, is_last = (
        block_idx.x - in_group,
        row * (tiles // WARP_SIZE) + group,
        in_group == WARP_SIZE - 1,
    )
    _publish(of_tiles, block_idx.x, _OWN, of_tile)
    reach = 2 if of_tiles.shape[1] == 1 else 1  # The groups that are read directly. Wide sums cost more to read.
    has_published = False
    while True:
        near = [_read(of_tiles, first_tile + warp.rank, warp.rank < in_group, zero)]
        near += [_read(of_tiles, first_tile - k * WARP_SIZE + warp.rank, k <= group, zero) for k in range(1, reach)]
        state, value = _read(of_groups, own_group - reach - warp.rank, reach + warp.rank <= group, zero)
        if is_last and not has_published and not warp.ballot(near[0][0] == 0):
            _publish(of_groups, own_group, _OWN, warp.sum(select(warp.rank == in_group, of_tile, near[0][1])))
            has_published = True
        nearest = ctz(warp.ballot(state == _RUNNING))
        is_missing = any([pair[0] == 0 for pair in near]) | ((warp.rank < nearest) & (state == 0))  # noqa: C419
        if nearest < WARP_SIZE and not warp.ballot(is_missing):
            break
    far = warp.shuffle(value, nearest)
    for lane in range(nearest - 1, -1, -1):
        far += warp.shuffle(value, lane)
    if is_last:
        running = far
        for _, sums in tuple(near[:0:-1]):
            running += warp.sum(sums)
        _publish(of_groups, own_group, _RUNNING, running + warp.sum(select(warp.rank == in_group, of_tile, near[0][1])))
    return far + warp.sum(sum([pair[1] for pair in near[1:]], near[0][1]))


def _publish(status: Tensor, index: int, state: int, value: Any) -> None:
    """Store a sum for other blocks. Each 32 bits travel with their own copy of the state, so no fence is needed."""
    if warp.rank == 0:
        for k, word in enumerate(_as_words(value)):
            atomics.store(status, (index, k), u64(state) << 32 | u64(word))


def _read(status: Tensor, index: int, exists: bool, zero: Any) -> tuple[Any, Any]:
    """A state, which is 0 if nothing is published yet, and a sum."""
    if not exists:
        return u32(_RUNNING), zero
    seen = [atomics.load(status, (index, k)) for k in range(status.shape[1])]
    is_torn = any([word >> 32 != seen[0] >> 32 for word in seen])  # noqa: C419 (unrolled)
    return select(is_torn, u32(0), u32(seen[0] >> 32)), _from_words([u32(word) for word in seen], zero)


def _as_words(value: Any) -> tuple[Any, ...]:
    dtype = type_of_number(value)
    if dtype.is_complex:
        return _as_words(value.real) + _as_words(value.imag)
    bits = bitcast(value, dtype.unsigned)
    return (bits,) if dtype.bits == 32 else (u32(bits), u32(bits >> 32))


def _from_words(words: Any, model: Any) -> Any:
    dtype, half = type_of_number(model), len(words) // 2
    if dtype.is_complex:
        return dtype(complex(_from_words(words[:half], model.real), _from_words(words[half:], model.real)))
    return bitcast(words[0] if dtype.bits == 32 else u64(words[1]) << 32 | u64(words[0]), dtype)
