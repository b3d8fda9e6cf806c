"""What follows from order: `searchsorted`, `isin`, `topk` and `unique`. As in `sort`, NaN is the greatest."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import gridwork.ops as ops
from gridwork.core.dtypes import bool_, i64
from gridwork.core.errors import also_builtin
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.threads.indices import block_dim, block_idx, thread_idx
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.creation.ramps import ramp
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.ops.builtin.elementwise.indexed import for_each_index
from gridwork.ops.builtin.gather.compaction import Compaction
from gridwork.ops.builtin.rows import partition
from gridwork.ops.builtin.samples import sampled_op

_MOST_FOR_ONE_SORT = 1 << 18  # A GPU sorts so few elements in the time that the groups' launches would take.
_LEAST_GROUP = 4  # With fewer, `topk` sorts the whole row.


def _precedes(a: Any, b: Any) -> Any:
    return (a < b) | ((b != b) & (a == a))


@partition.unchecked
def _bisect(ordered: Tensor, values: Tensor, out: Tensor, is_right: CompiledIn, length: CompiledIn) -> None:
    """Every thread takes the same steps, so none waits for another."""

    def is_passed(index: int, value: Any) -> Any:
        return ~_precedes(value, ordered[index]) if is_right else _precedes(ordered[index], value)

    for base in range(0, length, block_dim.x):
        if (index := block_idx.x * length + base + thread_idx.x) < len(out):
            value, low, count = values[index], i64(0), len(ordered)
            while count > 1:
                half = count >> 1
                low, count = select(is_passed(low + half, value), low + half, low), count - half
            out[index] = low + is_passed(low, value)


@sampled_op(lambda x: (ops.sort(x[0]), x))
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    """For each of `v`, the first place in the sorted vector `a` where it would keep the order; or "right", the last."""
    ordered, values = (operands.real_numbers("searchsorted", item) for item in (a, v))
    if side not in ("left", "right"):
        raise also_builtin(ValueError, f'`side` must be "left" or "right", not {side!r}.')
    if ordered.ndim != 1:
        raise also_builtin(ValueError, f"`searchsorted` searches a vector, but the shape is {ordered.shape}.")
    ordered = operands.strided(ordered) if sorter is None else ops.take(ordered, sorter)
    out = transfers.allocate(queue := arithmetic.queue_for([ordered, values]), i64, values.shape)
    if not (ordered.size and out.size):
        out.fill(0)
        return out
    length, threads = (2048, WARP_SIZE) if partition.is_cpu(queue) else (partition.GPU_THREADS,) * 2
    arguments = ordered, ops.ravel(values), out.reshape(-1), side == "right", length
    partition.launch(_bisect, queue, ceildiv(out.size, length), threads, *arguments)
    return out


@sampled_op(lambda x: (x, x[0]))
def isin(element: Any, test_elements: Any, *, invert: bool = False) -> Tensor:
    """Whether each element is among `test_elements`."""
    x, others = (operands.real_numbers("isin", item) for item in (element, test_elements))
    if not others.size:
        return ops.full_like(x, bool(invert), bool_)
    ordered = ops.sort(operands.beside(x, others), None)
    nearest = ops.take(ordered, searchsorted(ordered[:-1], x))
    return nearest != x if invert else nearest == x


def falling_order(x: Tensor, axis: int) -> Tensor:
    """The indices that sort from the greatest down. Equal elements keep their order."""
    return x.shape[axis] - 1 - ops.flip(ops.argsort(ops.flip(x, axis), axis), axis)


@sampled_op(lambda x: (x, 5))
def topk(x: Any, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` greatest along an axis, in falling order, and their indices. Of equals, the first comes first."""
    tensor = operands.real_numbers("topk", x)
    axis, k = operands.one_axis("topk", axis, tensor.ndim), operands.integer("The `k` of `topk`", k)
    if not 0 <= k <= tensor.shape[axis]:
        raise also_builtin(ValueError, f"`topk` cannot take {k} from an axis of {tensor.shape[axis]} elements.")
    indices = ops.contiguous(ops.moveaxis(_greatest(ops.moveaxis(operands.strided(tensor), axis, -1), k), -1, axis))
    return ops.take_along_axis(tensor, indices, axis), indices


def _greatest(rows: Tensor, k: int) -> Tensor:
    """Their indices. They lie in the `k` groups of neighbours with the greatest maxima, or after the last group."""
    *outer, n = rows.shape
    size = 1 << math.isqrt(n // max(k, 1)).bit_length() >> 1
    queue = arithmetic.queue_for([rows])
    if k == 1:
        return ops.argmax(rows, -1, keepdims=True)
    if size < _LEAST_GROUP or not k or (queue.device.kind == "cuda" and rows.size <= _MOST_FOR_ONE_SORT):
        return falling_order(rows, -1)[..., :k]
    whole = n - n % size
    groups = ops.sort(_greatest(ops.max(rows[..., :whole].reshape(*outer, n // size, size), -1), k))
    places = transfers.allocate(queue, i64, (*outer, k * size + n - whole))
    members = places[..., : k * size].reshape(*outer, k, size)
    arithmetic.apply(_member, (groups[..., None], size, ramp(queue, i64, size)), members)
    places[..., k * size :] = ramp(queue, i64, n - whole, whole)
    return ops.take_along_axis(places, falling_order(ops.take_along_axis(rows, places), -1)[..., :k])


def _member(group: int, size: int, offset: int) -> int:
    return group * size + offset


@for_each_index
def _mark_firsts(index: int, ordered: Tensor, is_first: Tensor, equal_nan: CompiledIn) -> None:
    a, b = ordered[index], ordered[max(index - 1, 0)]
    is_first[index] = (index == 0) | ((a != b) & ((a == a) | (b == b)) if equal_nan else a != b)


@for_each_index
def _unsort_ranks(index: int, order: Tensor, counts: Tensor, inverse: Tensor) -> None:
    inverse[order[index]] = counts[index] - 1


@for_each_index
def _measure_runs(index: int, starts: Tensor, end: int, lengths: Tensor) -> None:
    lengths[index] = (starts[index + 1] if index + 1 < len(starts) else end) - starts[index]


@sampled_op(lambda x: (x.astype("i4"), True, True, True))
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    """The distinct elements in rising order. It waits, to learn how many there are.

    If asked, a tuple also has where each is first found, the indices that rebuild `ar` from them, and their counts.
    """
    x = operands.numbers("unique", ar)
    flat, queue = ops.ravel(x), arithmetic.queue_for([x])
    order: Any = None
    if x.dtype.is_complex:
        order = ops.argsort(flat.imag)
        order = ops.sort_pairs(flat.real[order], order)[1]
    elif return_index or return_inverse:
        order = ops.argsort(flat)
    ordered = ops.sort(flat) if order is None else flat[order]
    is_first, size = transfers.allocate(queue, bool_, flat.shape), len(flat)
    _mark_firsts(queue, size, ordered, is_first, bool(equal_nan))
    firsts = Compaction(is_first)
    results = [firsts.pick(ordered)]
    if return_index:
        results.append(firsts.pick(order))
    if return_inverse:
        results.append(inverse := transfers.allocate(queue, i64, x.shape))
        _unsort_ranks(queue, size, order, ops.cumsum(is_first), inverse.reshape(-1))
    if return_counts:
        results.append(lengths := transfers.allocate(queue, i64, (firsts.count,)))
        _measure_runs(queue, firsts.count, firsts.places()[0], size, lengths)
    return tuple(results) if len(results) > 1 else results[0]


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@sampled_op(lambda x: (x.astype("i4"),))
def unique_all(x: Any, /) -> UniqueAll:
    """All four results of `unique`. Each NaN is distinct."""
    return UniqueAll(*unique(x, True, True, True, equal_nan=False))


@sampled_op(lambda x: (x.astype("i4"),))
def unique_counts(x: Any, /) -> UniqueCounts:
    """The distinct elements, and how often each occurs. Each NaN is distinct."""
    return UniqueCounts(*unique(x, return_counts=True, equal_nan=False))


@sampled_op(lambda x: (x.astype("i4"),))
def unique_inverse(x: Any, /) -> UniqueInverse:
    """The distinct elements, and the indices that rebuild `x` from them. Each NaN is distinct."""
    return UniqueInverse(*unique(x, return_inverse=True, equal_nan=False))


@sampled_op(lambda x: (x.astype("i4"),))
def unique_values(x: Any, /) -> Tensor:
    """The distinct elements in rising order. Each NaN is distinct."""
    return unique(x, equal_nan=False)
