"""The kernels that gather and scatter.

A `table` has an axis for each array of indices, and then the axes of `values`, so the element that goes with
`values[point]` is `table[(*indices at that point, *point)]`. With no `update` it is read into `values`. Otherwise
`update(table, place, value)` is called, wherever `where` is None or true.
"""

from typing import Any, NamedTuple

from gridwork.core.dtypes import bool_, i64
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.numbers.conversion import select, value_of
from gridwork.lang.tensors.storage import as_message
from gridwork.lang.threads import atomics
from gridwork.lang.threads.indices import block_dim, block_idx, thread_idx
from gridwork.ops.builtin.elementwise.kernels import coordinates


class Moves(NamedTuple):
    """Each tensor but the table has rank 1 if one stride goes through it all."""

    update: Any
    table: Any
    values: Any
    indices: Any
    where: Any


def store(table: Tensor, place: Any, value: Any) -> None:
    table[place] = value


def add(table: Tensor, place: Any, value: Any) -> None:
    table[place] += value


def add_atomically(table: Tensor, place: Any, value: Any) -> None:
    atomics.add(table, place, value)


def store_atomically(table: Tensor, place: Any, value: Any) -> None:
    atomics.store(table, place, value)


def raise_atomically(table: Tensor, place: Any, value: Any) -> None:
    atomics.max(table, place, value)


@in_cpython
def _require_inside(is_inside: Any, extent: Any) -> None:
    message = "An array has an index that is out of bounds for an axis of ", *as_message(extent), " elements"
    active().emit("require", [value_of(is_inside, bool_)], site=active().add_site(IndexError, *message))


def _checked(table: Tensor, indices: Any) -> tuple[Any, Any]:
    """The indices, counted from the start and made safe to read at; and whether all were inside the table."""
    found, are_inside = [], True
    for axis, given in enumerate(tuple(indices)):
        index, extent = i64(given), table.shape[axis]
        if given.dtype.kind == "i":
            index = select(index < 0, index + extent, index)
        is_inside = (index >= 0) & (index < extent)
        _require_inside(is_inside, extent)
        found.append(select(is_inside, index, 0))
        are_inside &= is_inside
    return tuple(found), are_inside


def _own(tensor: Tensor, number: Any, point: Any) -> Any:
    return number if tensor.ndim == 1 else point


def _move(moves: Moves, indices: Any, are_inside: Any, number: Any, point: Any) -> None:
    update, table, values, _, where = moves
    if update is None:
        values[_own(values, number, point)] = table[(*indices, *point)]
    elif are_inside and (where is None or where[_own(where, number, point)]):
        update(table, (*indices, *point), values[_own(values, number, point)])


def _indices_at(moves: Moves, number: Any, point: Any) -> tuple[Any, Any]:
    return _checked(moves.table, [item[_own(item, number, point)] for item in moves.indices])


def side_by_side(moves: Moves, size: int, inner_axes: Any, items: CompiledIn) -> None:
    """For GPUs. A thread starts all of its loads before it stores, since each must wait for its index."""
    numbers = tuple([(block_idx.x * items + k) * block_dim.x + thread_idx.x for k in range(items)])
    points = tuple([coordinates(min(number, size - 1), inner_axes) for number in numbers])
    places = tuple([_indices_at(moves, min(numbers[k], size - 1), points[k]) for k in range(items)])
    if moves.update is None:
        found = tuple([moves.table[(*places[k][0], *points[k])] for k in range(items)])
        for number, value in zip(numbers, found, strict=True):
            if number < size:
                moves.values[number] = value
    else:
        for number, point, (indices, are_inside) in zip(numbers, points, places, strict=True):
            if number < size:
                _move(moves, indices, are_inside, number, point)


def by_elements(moves: Moves, size: int, inner_axes: Any, length: int) -> None:
    """For CPUs. Each block goes along its `length` elements."""
    end = min((block_idx.x + 1) * length, size)
    for base in range(block_idx.x * length, end, block_dim.x):
        if (number := base + thread_idx.x) < end:
            point = coordinates(number, inner_axes)
            _move(moves, *_indices_at(moves, number, point), number, point)


def by_rows(moves: Moves, size: int, inner_axes: Any, length: int, has_whole_rows: CompiledIn) -> None:
    """The same for long rows. With `has_whole_rows`, no index changes along one."""
    start, end = block_idx.x * length, min((block_idx.x + 1) * length, size)
    while start < end:
        *outer, first = point = coordinates(start, inner_axes)
        count, place = min(moves.table.shape[-1] - first, end - start), _indices_at(moves, start, point)
        for base in range(0, count, block_dim.x):
            if (step := base + thread_idx.x) < count:
                number, own = start + step, (*outer, first + step)
                _move(moves, *(place if has_whole_rows else _indices_at(moves, number, own)), number, own)
        start += count
