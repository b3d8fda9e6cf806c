"""Where a loop keeps, for each turn, what its reverse cannot work out again."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gridwork.core.dtypes import i64
from gridwork.core.errors import CompileError
from gridwork.frontend import registry
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import GLOBAL, LOCAL, Op, Region, TileType, Value, constant
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.tensors.allocation import workspace
from gridwork.lib.autodiff import emitting
from gridwork.lib.autodiff.analyses.indices import Indices, combine
from gridwork.lib.autodiff.emitting import ONE, TRUE, ZERO, pure, recomputed
from gridwork.lib.autodiff.tree import blocks_of
from gridwork.lib.scopes import grid

_MOST_LOCAL_BYTES = 1024
_VAST = 2**61
_MOST_UNUSED_TURNS = 64  # A loop that may break is measured if it could run for longer.
_UNBOUNDED = (
    "The gradient of this loop needs what it read from memory that then changes, or got from other threads, in each "
    "turn. Inside a kernel that needs a bound: loop over a `range` that follows from the launch's arguments. Or keep "
    "its state in variables and `gw.array`, or take the gradient on the host."
)

# Whether this code will be differentiated in its turn inside the kernel, where no launch can count its loops' turns.
cannot_be_measured = SessionVar[bool](bool)


class Measure(NamedTuple):
    """For loops whose length only a run can tell. A first launch counts their turns, and a second has that room."""

    is_counting: Value
    capacities: list[Value]
    counts: Value  # A pointer.


def most_turns(loop: Op, indices: Indices, must_be_tight: bool = False) -> Value | None:
    """A bound that is constant, or follows from the launch's arguments."""
    if "most" in loop.attrs:
        return constant(loop.attrs["most"], i64)
    found = _most_steps(indices, loop, must_be_tight) if loop.name == "for" else None
    is_short = found is not None and found.constant is not None and found.constant <= _MOST_UNUSED_TURNS
    return None if must_be_tight and blocks_of(loop)[0].goes_on and not is_short else found


def _most_steps(indices: Indices, loop: Op, must_be_tight: bool) -> Value | None:
    start, stop, step = loop.operands[:3]
    if start.op is not None and start.op.name == "share_start" and indices.is_invariant(start.op.operands[3]):
        return recomputed(start.op.operands[3])
    ends = _ends(stop, indices)
    spans = [indices.limits(combine(indices.sum(end), indices.sum(start), -1))[1] for end in ends]
    least_step = indices.limits(indices.sum(step))[0]
    if min(spans, default=math.inf) < _VAST and least_step >= 1 and (step.constant or min(spans) <= _MOST_UNUSED_TURNS):
        return constant(max(math.ceil(min(spans) / least_step), 0), i64)
    if not must_be_tight:  # Any one of them is a bound.
        ends = [end for end in ends if indices.is_invariant(end)][:1]
    if len(ends) != 1 or not (indices.is_invariant(ends[0]) and indices.is_invariant(step)):
        return None
    low, high = indices.limits(indices.sum(start))
    if not (indices.is_invariant(start) or (low >= 0 and (high < _VAST or step.constant is None))):
        return None
    first = recomputed(start) if indices.is_invariant(start) else ZERO
    return emitting.ceildiv(pure("sub", recomputed(ends[0]), first), recomputed(step))


def _ends(stop: Value, indices: Indices) -> list[Value]:
    """The values of which `stop` is the least, but for the vast one that keeps a counter from overflowing."""
    if stop.op is not None and stop.op.name == "min":
        return [end for operand in stop.op.operands for end in _ends(operand, indices)]
    return [stop] if indices.sum(stop).offset < _VAST else []


class Tapes:
    """Those of one derivation."""

    def __init__(self, indices: Indices, prologue: Region, measure: Measure | None) -> None:
        self.indices, self.prologue, self.measure = indices, prologue, measure
        self.by_loop: dict[Op, Tape] = {}
        self.measured: list[Tape] = []

    def add(self, loop: Op, around: tuple[Op, ...], values: list[Value]) -> Tape:
        with active().builder.inside(self.prologue):
            bounds = [most_turns(op, self.indices, self.measure is not None) for op in (*around, loop)]
            capacity = ONE
            for bound in bounds:
                capacity = pure("mul", capacity, bound or ONE)
            if all(bounds):
                self.by_loop[loop] = Tape(values, capacity, has_top=bool(around), is_sure=True)
            elif self.measure is None:
                raise CompileError(_UNBOUNDED, (*around, loop)[bounds.index(None)].location)
            else:
                capacity = self.measure.capacities[len(self.measured) % len(self.measure.capacities)]
                self.by_loop[loop] = Tape(values, capacity, has_top=True, is_sure=False)
                self.measured.append(self.by_loop[loop])
        return self.by_loop[loop]

    def end_forward_sweep(self) -> None:
        """Report the counts and end, or see that they were right."""
        if not self.measured or (measure := self.measure) is None:
            return
        tops: list[Any] = [tape.top() for tape in self.measured]

        def report() -> None:
            for number, top in enumerate(tops):
                place = constant(number % len(measure.capacities), i64)
                emitting.atomic("max", measure.counts, place, top, pure("lt", 0, top))
            active().emit("exit")

        emitting.when(measure.is_counting, report)
        for tape, top in zip(self.measured, tops, strict=True):
            message = "A loop ran for longer than it did a moment ago on the same data, so its gradient cannot be found"
            active().require(pure("le", top, tape.capacity), RuntimeError, message)


class Tape:
    """A column for each of `values`. Runs of the loop stack their turns, unless there is only one."""

    def __init__(self, values: list[Value], capacity: Value, has_top: bool, is_sure: bool) -> None:
        self.values, self.capacity, self._is_sure = values, capacity, is_sure
        self._top = emitting.allocate(LOCAL, i64, ONE) if has_top else None
        self.set_top(ZERO)
        size = sum(value.type.itemsize for value in values if not isinstance(value.type, TileType))
        is_local = capacity.constant is not None and capacity.constant * size <= _MOST_LOCAL_BYTES
        self._rank, self._threads = (ZERO, ONE) if is_local else (value_of(x, i64) for x in call(_place_in_grid))
        self._columns = [
            call(_room_for_tiles, scalar(capacity, weak=True), value.type.scope, value.type.dtype, value.type.shape)
            if isinstance(value.type, TileType)
            else emitting.allocate(LOCAL if is_local else GLOBAL, value.type, pure("max", capacity, 1), self._threads)
            for value in values
        ]

    def top(self) -> Value | None:
        return self._top and emitting.load(self._top, ZERO, i64)

    def set_top(self, position: Value) -> None:
        if self._top:
            emitting.store(self._top, ZERO, position)

    def _slot(self, position: Value) -> tuple[Value, Value]:
        fits = TRUE if self._is_sure else pure("inrange", position, self.capacity)
        return pure("add", pure("mul", position, self._threads), self._rank), fits

    def write(self, position: Value, values: list[Value]) -> None:
        index, fits = self._slot(position)
        for column, value in zip(self._columns, values, strict=True):
            if isinstance(value.type, TileType):
                call(_store_tile, value.type.scope, column, scalar(position), scalar(fits), registry.make_tile(value))
            else:
                emitting.store(column, index, value, fits)

    def read(self, position: Value) -> dict[Value, Value]:
        index, fits = self._slot(position)
        return {
            value: call(_load_tile, value.type.scope, column, scalar(position), scalar(fits))._value
            if isinstance(value.type, TileType)
            else emitting.load(column, index, value.type, fits)
            for column, value in zip(self._columns, self.values, strict=True)
        }


def _place_in_grid() -> tuple[Any, Any]:
    return grid.rank, grid.size


def _room_for_tiles(capacity: Any, scope: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    return workspace(dtype, (scope.count, max(capacity, 1), *shape), zeroed=False).unchecked()[scope.index]


def _store_tile(scope: Any, column: Any, position: Any, fits: Any, tile: Any) -> None:
    scope.store(column[position if fits else 0], tile)


def _load_tile(scope: Any, column: Any, position: Any, fits: Any) -> Any:
    return scope.load(column[position if fits else 0], column.shape[1:])
