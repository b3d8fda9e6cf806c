"""Keeps a pipeline's rings running through the loop around it, so that one job's loads start before the last has ended.

A ring's producer then has a cursor: a job and a step, some stages ahead of those that are being multiplied.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import DType, bool_, i64, u32
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.builder import clone
from gridwork.ir.nodes import Op, Value, made_in, makers_of, used_by, walk
from gridwork.ir.ops import is_collective
from gridwork.lang.numbers.conversion import cast, value_of
from gridwork.lang.numbers.integer_facts import upper_bound
from gridwork.lang.tensors.allocation import local
from gridwork.lib.tiles.bodies import silence
from gridwork.lib.tiles.plan.fetches import Fetch, can_run_early
from gridwork.lib.tiles.plan.graph import Graph, is_tile_op, jumps_out_of
from gridwork.lib.tiles.plan.ordering import Ordering
from gridwork.lib.tiles.teams import only_if

LAST_POSITION = 31  # Twice the most stages, less one. As a mask, it tells the passes that a position is small.


Request = Callable[[Fetch, list[Op], Int], None]  # Given a copy of a fetch, and its position.


class Cursor:
    """Each producer is a different warp, so one set of variables serves them all."""

    def __init__(self, outer: Op, count: Value, set_up: list[Op], kept: list[Value]) -> None:
        """`set_up` works out a job's `count` of steps, and the values that are `kept` for them."""
        self.outer, self._count, self._set_up, self._kept = outer, count, set_up, kept

    def start(self) -> None:
        counter = u32 if upper_bound(scalar(self._count)) <= u32.max else i64
        self._cells = {value: local(value.type, 1).unchecked() for value in self._kept}
        self._job, self._step, self._steps, self._position = (
            local(x, 1).unchecked() for x in (i64, counter, counter, u32)
        )
        self._job[0] = scalar(self.outer.operands[0])
        for cell in (self._step, self._steps, self._position, *self._cells.values()):
            cell[0] = cast(cell.dtype, 0)

    def advance(self, fetches: list[Fetch], request: Request, wrap: Callable[[Int], Int]) -> None:
        """Ask for the next step, if there is one."""
        only_if(self._is_spent(), lambda: _while(lambda: self._is_spent() & self._has_jobs(), self._enter_job))
        only_if(self._is_spent() ^ True, lambda: self._take_step(fetches, request, wrap))

    def finish(self, fetches: list[Fetch], request: Request, wrap: Callable[[Int], Int]) -> None:
        """Ask for all the steps."""

        def do_job() -> None:
            self._enter_job()
            _while(lambda: self._is_spent() ^ True, lambda: self._take_step(fetches, request, wrap))

        _while(self._has_jobs, do_job)

    def _is_spent(self) -> Bool:
        return self._step[0] >= self._steps[0]

    def _has_jobs(self) -> Bool:
        return self._job[0] < scalar(self.outer.operands[1])

    def _take_step(self, fetches: list[Fetch], request: Request, wrap: Callable[[Int], Int]) -> None:
        step, renamed = self._step[0], {value: cell[0].value for value, cell in self._cells.items()}
        position = cast(i64, self._position[0] & LAST_POSITION)
        for fetch in fetches:
            request(fetch, fetch.copy_for(value_of(step, i64), renamed), position)
        self._position[0], self._step[0] = wrap(position + 1), step + 1

    def _enter_job(self) -> None:
        job = self._job[0]
        renamed: dict[Any, Any] = {self.outer.body.params[0]: job.value}
        ops = [clone(op, renamed) for op in self._set_up]
        silence(ops)
        active().builder.region.ops += ops
        for value, cell in (*self._cells.items(), (self._count, self._steps)):
            cell[0] = scalar(renamed.get(value, value))
        self._job[0], self._step[0] = job + scalar(self.outer.operands[2]), 0


def cursor_for(loop: Op, fetches: list[Fetch], graph: Graph, ordering: Ordering) -> Cursor | None:
    """None unless the pipeline is the only one in a plain loop, whose later jobs can be worked out early."""
    outer = graph.owner.get(graph.region[loop])
    if outer is None or outer.name != "for" or outer.body.params[0].type is not i64 or jumps_out_of(outer):
        return None
    markers = [op for op in outer.body.walk() if op.name == "tile_fetched" and op not in outer.body.ops]
    if len(markers) > 1:
        return None
    earlier, count = outer.body.ops[: outer.body.ops.index(loop)], loop.operands[1]
    wanted = list(dict.fromkeys(value for fetch in fetches for value in fetch.inputs))
    needed = makers_of([count, *wanted], earlier)
    if any(is_tile_op(op) or is_collective(op) for op in walk(needed)) or _is_carried(outer, needed, [count, *wanted]):
        return None
    if not all(can_run_early([*needed, *fetch.ops], outer, ordering, False) for fetch in fetches):
        return None
    varying = made_in(needed) | {outer.body.params[0]}
    kept = [value for value in wanted if value in varying]
    if not all(isinstance(value.type, DType) and not value.type.is_float for value in kept):
        return None
    return Cursor(outer, count, needed, kept)


def _is_carried(outer: Op, ops: list[Op], values: list[Value]) -> bool:
    return not set(used_by(ops, values)).isdisjoint(outer.body.params[1:])


def _while(condition: Callable[[], Bool], body: Callable[[], None]) -> None:
    builder, block, loop = active().builder, Op("block", regions=1), Op("loop", regions=1)
    block.body.ops = [loop, Op("unreachable")]
    with builder.inside(loop.body):
        test = builder.append(Op("if", [value_of(condition(), bool_)], regions=2))
        with builder.inside(test.regions[1]):
            builder.jump("leave", block, [])
        body()
        builder.jump("repeat", loop, [])
    builder.append(block)
