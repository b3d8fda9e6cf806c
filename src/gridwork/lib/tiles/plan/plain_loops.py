"""Makes a pipeline of a plain loop that loads tiles and multiplies them."""

from __future__ import annotations

from gridwork.core.dtypes import i64
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import Op, Region, Value, constant
from gridwork.lib.tiles.plan.graph import LOOPS, Graph, definition, has_tiles, new_op, take_over, under_views
from gridwork.lib.tiles.teams import Team

_FEWEST_STEPS = 3


def mark_as_pipeline(loop: Op, graph: Graph, team: Team) -> None:
    """Count its steps from zero, and take all that it loads for its `fetch`."""
    (start, stop, step), ops, counter = loop.operands[:3], loop.body.ops, loop.body.params[0]
    builder = Builder(Region())
    last_step = builder.pure("floordiv", builder.pure("sub", builder.pure("sub", stop, start), constant(1, i64)), step)
    count = builder.pure("max", builder.pure("add", last_step, constant(1, i64)), constant(0, i64))
    if count.constant is not None and count.constant < _FEWEST_STEPS:
        return
    graph.insert(builder.region.ops, before=loop)
    loop.operands[:3], loop.attrs["unroll"] = [constant(0, i64), count, constant(1, i64)], 1
    loop.body.params[0] = Value(i64, loop)
    distance = Op("mul", [loop.body.params[0], step], [i64])
    last = [op for op in ops if op.name == "tile_load"][-1]
    ops.insert(ops.index(last) + 1, new_op("tile_fetched", last, stages=None, scope=team.scope))
    ops[:0] = distance, take_over(Op("add", [distance.result, start]), [counter])


def product_in(loop: Op) -> Op | None:
    """A product of a tile that each step loads, if the loop is simple enough to be a pipeline."""
    if loop.name != "for" or loop.body.params[0].type is not i64 or (loop.operands[2].constant or 0) <= 0:
        return None
    ops = loop.body.ops
    for op in loop.body.walk():
        if (
            op.name == "tile_fetched"
            or (op.name in LOOPS and has_tiles(op))
            or (op.target is loop and op is not ops[-1])
        ):
            return None
    loads = {op for op in ops if op.name == "tile_load" and "is_in_place" not in op.attrs}
    dots = [op for op in ops if op.name == "tile_dot"]
    if len({op.result.type.scope for op in (*loads, *dots)}) > 1:
        return None
    return next((dot for dot in dots if any(definition(under_views(x)) in loads for x in dot.operands[:2])), None)
