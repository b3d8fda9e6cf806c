"""The code that asks for a ring's loads, some steps before they are needed."""

from __future__ import annotations

import functools
from collections.abc import Callable

from gridwork.core.aliases import Int
from gridwork.core.dtypes import bool_, i64
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import Op
from gridwork.lang.numbers.conversion import value_of
from gridwork.lib.tiles.plan.graph import new_op
from gridwork.lib.tiles.plan.persistence import Request
from gridwork.lib.tiles.plan.rings import Pipeline, Ring, pipeline_op
from gridwork.lib.tiles.teams import only_if


def lookahead(ring: Ring) -> Int:
    return scalar(
        active().builder.append(pipeline_op("ring_lookahead", ring.pipeline, i64, by_tma=bool(ring.map))).result
    )


def _start_load(ring: Ring, ops: list[Op], position: Int) -> None:
    """Append a copy of the ring's fetch."""
    (*ops, last), operands = ops, [value_of(position, i64)]
    attrs = {} if ring.map else {key: last.attrs[key] for key in ("access", "is_masked", "gathers")}
    name = "ring_load" if ring.map else "ring_copy"
    active().builder.region.ops += [*ops, new_op(name, last, operands + last.operands, ring=ring, **attrs)]


def cursor_actions(pipeline: Pipeline) -> tuple[Request, Callable[[Int], Int]]:
    """How to start a load, and how to bring a position back round the rings."""
    rings = {ring.fetch: ring for ring in pipeline.rings}

    def wrap(position: Int) -> Int:
        op = pipeline_op("ring_wrap", pipeline, i64, operands=[value_of(position, i64)])
        return scalar(active().builder.append(op).result)

    return lambda fetch, *rest: _start_load(rings[fetch], *rest), wrap


def request(rings: list[Ring], step: Int) -> None:
    """Start the loads of some rings, which are all TMA's or all `cp.async`'s, if there is such a step.

    A cursor knows for itself which step is next.
    """
    pipeline, builder = rings[0].pipeline, active().builder

    def start(own: list[Ring]) -> None:
        if pipeline.cursor:
            pipeline.cursor.advance([ring.fetch for ring in own], *cursor_actions(pipeline))
            return
        for ring in own:
            _start_load(ring, ring.fetch.copy_for(value_of(step, i64)), step)

    if pipeline.has_spare_warps:
        return
    for own in [[ring] for ring in rings] if rings[0].map else [rings]:
        is_due = bool(pipeline.cursor) or step < scalar(pipeline.count)
        if own[0].map:
            is_due &= scalar(builder.append(pipeline_op("ring_is_producer", pipeline, bool_, ring=own[0])).result)
        only_if(is_due, functools.partial(start, own))
    if not rings[0].map:
        builder.append(pipeline_op("ring_commit", pipeline))
