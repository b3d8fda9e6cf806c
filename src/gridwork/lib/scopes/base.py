"""The calls that every scope has."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import Bool, DTypeLike, Int, Number, Operator, ShapeLike
from gridwork.core.dtypes import f32
from gridwork.core.target import WARP_SIZE, ThreadGroup
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.differentiable import is_differentiating
from gridwork.lang.numbers.conversion import select, settled
from gridwork.lang.python.compile_time import static_assert, target
from gridwork.lang.tensors.leaves import accumulator, as_like, is_number, leaves_of, map_leaves, with_leaves
from gridwork.lang.threads.synchronisation import (
    is_users_call,
    note_collective,
    note_uniform,
    require,
    type_of_number,
    without_collectives,
)
from gridwork.lib import matmul
from gridwork.lib.operands import keeping_fresh, note_operands
from gridwork.lib.scopes import indices, marks, moving
from gridwork.lib.scopes.combining import greatest, least

if TYPE_CHECKING:
    from gridwork.lib.tiles.build.tile import Tile


class Scope(ThreadGroup):
    """A group of threads. `rank` and `size` locate a thread in it, and `index` and `count` locate it among its kind."""

    _described_by_repr = True
    _name: str  # The smallest of "thread", "warp", "block" and "grid" that holds it.
    _scope: str  # Whose threads are at one call together: the scope itself, or a part's warp or block.
    _lanes = 0  # How many threads it has at most, if they are all in one warp.
    _has_whole_warps = _has_whole_blocks = True
    _is_part = _is_crew = False
    _is_member: Bool = True
    _blocks: Any  # If it is made of blocks: this one's index among them, and how many there are.
    rank: Int
    size: Int
    index: Int
    count: Int

    def range(self, start: ShapeLike, stop: ShapeLike | None = None, *, by: Scope | None = None) -> Any:
        """This thread's share of `range(start, stop)`. With `by`, each index goes to a whole warp or block.

        Given tuples, as in `for i, j in scope.range((rows, columns))`, it gives tuples, with the last axis fastest.
        """
        if not indices.is_shape(start, stop):
            return self._range(start, stop, by)
        axes = indices.axes_of(start, stop)
        is_stretch = target.kind == "cpu" and self._name == "grid" and by is None
        return indices.Indices(axes, self._range(indices.count_of(axes), None, by), is_stretch, self, by)

    def _range(self, start: Any, stop: Any, by: Scope | None) -> Any:
        first, end = (0, start) if stop is None else (start, stop)
        static_assert(
            by is None or by is self or (isinstance(by, Scope) and self._holds(by)),
            f"`by` must be a scope that fits inside the {self._name}, such as gw.warp or gw.block.",
        )
        if by is not self:
            self._note(shares_among="thread" if by is None else by._scope)
        share = builtins.range(first, end) if by is self else self._share(first, end, by)
        if is_differentiating() and by is not self:
            units = self.size if by is None else self._index_of(by)[1]
            share = builtins.range(marks.share_start(self, by, share.start, first, end, units), share.stop, share.step)
        return self._for_members(share)

    def _for_members(self, share: Any) -> Any:
        return share

    @property
    def _holder(self) -> Scope:
        """The scope whose tiles do this one's work."""
        return self

    def _crew(self, warps: int) -> Scope:
        """For a scope of whole blocks: this block's first warps."""
        return self._holder._crew(warps)

    @property
    def _warp(self) -> Scope:
        """For a scope of whole warps: this thread's."""
        return self

    def _holds(self, unit: Scope) -> bool:
        return 0 < unit._lanes <= (self._lanes or WARP_SIZE)

    def _share(self, first: Int, end: Int, unit: Scope | None = None) -> Any:
        index, count = (self.rank, self.size) if unit is None else self._index_of(unit)
        return builtins.range(first + index, end, max(count, 1))

    def _index_of(self, unit: Scope) -> tuple[Any, Any]:
        """Which of this scope's units the thread is in, and how many there are."""
        return self.rank // unit._lanes, (self.size + (unit._lanes - 1)) // unit._lanes

    def _note(self, **attrs: Any) -> None:
        """Mark a call that the threads make together, so that it is checked if they may not."""
        note_collective(self._scope, **attrs)

    def _expect_member(self) -> None:
        """Fail in a thread that is outside the scope, as only a part has."""

    def _wait(self, needs_all: bool = False, is_sync: bool = False) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        """Wait for the scope's other threads, and see what they have written."""
        self._note(waits=True, is_sync=True)
        if self._is_member:
            self._wait(is_sync=True)

    # All of the scope's threads that have not returned make each of these calls together. Each is also a `sync()`.

    def _combine(self, value: Any, op: Operator, commutes: bool) -> tuple[Any, Any, Any]:
        """As the functions in `combining.py`, for a number or a tuple of them."""
        raise NotImplementedError

    def _total(self, value: Any, op: Operator, commutes: bool = False, name: str = "") -> Any:
        self._note(waits=True)
        total = marks.combined(self, _flat(value), _on_flat(op, value), commutes, name)[2]
        return _unflat(value, note_uniform(self._scope, total))

    def _each_number(self, value: Any, op: Operator, name: str = "") -> Any:
        return with_leaves(value, self._total(leaves_of(value), lambda a, b: map_leaves(op, a, b), True, name))

    def sum(self, value: Any) -> Any:
        """The sum, in at least 32 bits. A small tensor, a tuple or a struct is summed number by number."""
        return self._each_number(map_leaves(accumulator, value), operator.add, "sum")

    def min(self, value: Any) -> Any:
        """The least of the threads' values, number by number. A NaN wins."""
        return self._each_number(map_leaves(settled, value), least, "min")

    def max(self, value: Any) -> Any:
        """The greatest of the threads' values, number by number. A NaN wins."""
        return self._each_number(map_leaves(settled, value), greatest, "max")

    def any(self, value: Any) -> Any:
        """Whether any thread's value is true, number by number."""
        return self._each_number(map_leaves(bool, value), operator.or_)

    def all(self, value: Any) -> Any:
        """Whether every thread's value is true, number by number."""
        return self._each_number(map_leaves(bool, value), operator.and_)

    def reduce(self, value: Any, op: Operator) -> Any:
        """Combine the values in rank order with `op`, which must be associative."""
        return self._total(*_operand_for(op, value))

    def scan(self, value: Any, op: Operator = operator.add, initial: Any = None) -> Any:
        """The values up to and including this thread's, combined; with `initial`, that and those before this one's."""
        value, op = _operand_for(op, value)
        self._note(waits=True)
        flat, flat_op = _flat(value), _on_flat(op, value)
        has_before, before, _ = marks.combined(self, flat, flat_op, False)
        if initial is None:
            return _unflat(value, select(has_before, flat_op(before, flat), flat))
        first = initial if is_number(value) else as_like(value, initial, "`initial`")
        return _unflat(value, select(has_before, flat_op(first, before), first))

    def broadcast(self, value: Any, rank: Int = 0) -> Any:
        """The value of the thread of that rank. If it has returned, the caller's own."""
        assert 0 <= rank < self.size, f"The {self._name} has no thread of rank {rank} to broadcast from"
        value = map_leaves(settled, value)
        self._note(waits=True, alike=rank)
        offer = self.rank == rank, _flat(value)
        found, chosen = marks.combined(self, offer, lambda a, b: select(b[0], b, a), False)[2]
        return _unflat(value, note_uniform(self._scope, select(found, chosen, _flat(value)), unless_returned=True))

    # Each of these needs all of the scope's threads. It sees what they wrote before, and they see its result.

    def _together(self, work: Any, written: Any, read: Any) -> None:
        alike, own = note_operands(self, written, read)

        def between_barriers() -> None:
            self._note(waits=True, shares_among="thread", alike=alike, own=own)
            if self._is_member:
                self._wait(needs_all=True)
                work()
                self._wait()

        keeping_fresh(read, between_barriers)

    def copy(self, dst: Tensor, src: Tensor, fill: Any = None) -> None:
        """Copy `src` to `dst`. With `fill`, `src` may be smaller, and the rest of `dst` gets that."""
        self._move(dst, src, fill)

    def fill(self, dst: Tensor, value: Any) -> None:
        """Set every element of `dst` to `value`."""
        self._move(dst, None, value)

    def _move(self, dst: Tensor, src: Any, fill: Any) -> None:
        is_usable, to, source = moving.checked(dst, src, fill)
        self._together(lambda: moving.move(self, to, source, fill) if is_usable else None, to, (source, fill))

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        out: Tensor,
        alpha: Number = 1,
        beta: Number = 0,
        epilogue: Callable[[Number, Int, Int], Number] | None = None,
        precision: str | None = None,
    ) -> None:
        """`out = epilogue(alpha * a @ b + beta * out, row, col)`, for any shapes and strides."""
        is_usable, problem = matmul.checked(a, b, out, alpha, beta, epilogue, precision)
        read = problem.a, problem.b, problem.alpha, problem.beta
        self._together(lambda: matmul.multiply(self, problem) if is_usable else None, problem.out, read)

    # Tiles. A block, a warp or a range of warps holds each, and all of its threads make each call.

    def load(
        self,
        view: Tensor,
        shape: ShapeLike,
        fill: Number = 0,
        at: Any = None,
        mask: Tile | Bool | None = None,
        rows: Tile | Tensor | None = None,
    ) -> Tile:
        """The tile of this shape from the view's start, or from the offsets `at`. With `rows`, those rows.

        What lies outside the view, or where `mask` is false, is `fill`.
        """
        return _tiles().load(self, view, shape, fill, at, mask, rows)

    def store(
        self,
        view: Tensor,
        tile: Tile,
        at: Any = None,
        mask: Tile | Bool | None = None,
        rows: Tile | Tensor | None = None,
    ) -> None:
        """Write those of the tile's elements that lie inside the view and are not masked, converting them."""
        _tiles().store(self, view, tile, at, mask, rows, False)

    def atomic_add(
        self,
        view: Tensor,
        tile: Tile,
        at: Any = None,
        mask: Tile | Bool | None = None,
        rows: Tile | Tensor | None = None,
    ) -> None:
        """As `store`, but add each element atomically, so that `rows` may repeat."""
        _tiles().store(self, view, tile, at, mask, rows, True)

    def zeros(self, shape: ShapeLike, dtype: DTypeLike = f32) -> Tile:
        """A tile of zeros."""
        return _tiles().full(self, shape, 0, dtype)

    def full(self, shape: ShapeLike, value: Number, dtype: DTypeLike | None = None) -> Tile:
        """A tile whose elements are all `value`."""
        return _tiles().full(self, shape, value, dtype)

    def arange(self, n: int) -> Tile:
        """The tile 0, 1, …, `n - 1`, of `i64`."""
        return _tiles().arange(self, n)

    def dot(self, a: Tile, b: Tile, acc: Tile | None = None, precision: str | None = None) -> Tile:
        """`acc + a @ b`. With `precision="tf32"`, tensor cores may multiply `f32` tiles."""
        return _tiles().dot(self, a, b, acc, precision)

    def pipeline(self, steps: Any, fetch: Callable[[Int], Any], stages: int | None = None) -> Iterable[tuple[Int, Any]]:
        """Give `(i, fetch(i))` for each `i` in a range, with later steps' loads already under way."""
        return _tiles().pipeline(self, steps, fetch, stages)

    def __repr__(self) -> str:
        return f"gw.{self._name}"


class Part(Scope):
    """A range of a block's warps, or of the grid's blocks. To a thread outside it, a call with no result is nothing."""

    _is_part = True
    _units: str

    def __init__(self, start: Int, stop: Int) -> None:
        self._start, self._stop = operator.index(start), operator.index(stop)

    def _my_unit(self) -> Int:
        raise NotImplementedError

    def _unit_count(self) -> Int:
        raise NotImplementedError

    @property
    def _is_member(self) -> Bool:
        start, stop, count = self._start, self._stop, self._unit_count()
        is_right = (start >= 0) & (start <= stop) & (stop <= count)
        require(is_right, "The ", self._units, " from ", start, " to ", stop, " are not all among the ", count, " here")
        return is_right & (self._my_unit() >= start) & (self._my_unit() < stop)

    def _for_members(self, share: Any) -> Any:
        return builtins.range(share.start, select(self._is_member, share.stop, share.start), share.step)

    def _expect_member(self) -> None:
        assert self._is_member, f"This thread is outside the {self._units} from {self._start} to {self._stop}"

    def _note(self, **attrs: Any) -> None:
        if is_users_call() and self._is_member:
            note_collective(self._scope, part=self._name, bounds=(self._start, self._stop), **attrs)

    def __eq__(self, other: Any) -> Any:
        return type(other) is type(self) and (self._start, self._stop) == (other._start, other._stop)

    def __hash__(self) -> int:
        return hash((self._start, self._stop))

    def __repr__(self) -> str:
        return f"gw.{self._name}.{self._units}({self._start}, {self._stop})"


@in_cpython
def _tiles() -> Any:
    from gridwork.lib.tiles.build import calls  # Only now, so that `import gridwork` stays quick.

    return calls


def _operand_for(op: Operator, value: Any) -> tuple[Any, Any]:
    """`value` in the types that `op` gives, so that they stay the same from step to step; and the `op` to apply."""
    if op is operator.add:
        has_own_sum = getattr(type(value), "__add__", None) not in (None, tuple.__add__, list.__add__)
        return map_leaves(accumulator, value), op if has_own_sum else _add_leaves
    value = map_leaves(settled, value)
    result = as_like(value, without_collectives("The `op` of a reduction", op, value, value), "The result of `op`")
    return with_leaves(value, map_leaves(_cast_like, leaves_of(value), result)), op


def _cast_like(number: Any, model: Any) -> Any:
    return type_of_number(model)(number)


def _add_leaves(a: Any, b: Any) -> Any:
    return map_leaves(operator.add, a, b)


# Threads exchange a number, or else a flat tuple of them.


def _flat(value: Any) -> Any:
    return value if is_number(value) else leaves_of(value)


def _unflat(model: Any, flat: Any) -> Any:
    return flat if is_number(model) else with_leaves(model, flat)


def _on_flat(op: Operator, model: Any) -> Any:
    return lambda a, b: _flat(op(_unflat(model, a), _unflat(model, b)))
