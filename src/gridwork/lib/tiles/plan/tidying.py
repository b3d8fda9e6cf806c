"""Puts tile operations in the forms that the other steps expect."""

from __future__ import annotations

from gridwork.core.dtypes import bool_
from gridwork.ir.builder import clone
from gridwork.ir.nodes import Op, Region, Value, made_in, walk
from gridwork.ir.ops import is_pure, passed_on
from gridwork.lang.numbers.conversion import cast
from gridwork.lib.tiles.bodies import trace
from gridwork.lib.tiles.plan.graph import (
    JUMPS,
    LOOPS,
    VIEWS,
    Graph,
    copy_op,
    definition,
    is_tile,
    new_op,
    take_over,
    tiles_in,
)


def tidy(body: Region) -> None:
    for block in reversed([op for op in body.walk() if op.name == "block" and any(map(is_tile, op.results))]):
        _bypass(block, Graph(body))
        _gather_last_exits(block)
    graph = Graph(body)
    for op in list(body.walk()):
        for position, value in enumerate(op.operands):
            if is_tile(value) and value.constant is not None:  # A variable that this path never assigned.
                graph.insert([zeros := _zeros(value, op)], before=op)
                graph.set_operand(op, position, zeros.result)
        if op.name == "select" and is_tile(op.result):
            _as_branch(op, graph)
        elif op.name == "tile_view" and graph.loops_around(op) != graph.loops_around_value(op.operands[0]):
            graph.remove(op)
            graph.define_early(op)
        elif op.name == "tile_fetched":
            hoist_from_fetch(op, graph)


def _bypass(block: Op, graph: Graph) -> None:
    """Make a tile that every way out of a block gives before the block, in which threads are then free to part."""
    leaves = [op for op in block.body.walk() if op.target is block]
    for position, result in reversed(list(enumerate(block.results))):
        sources = {leave.operands[position] for leave in leaves}
        if not is_tile(result) or len(sources) != 1 or (tile := sources.pop()).op is None:
            continue
        if tile.op in block.body.ops and tile in tile.op.results:
            for op in block.body.ops[: block.body.ops.index(tile.op) + 1]:
                graph.remove(op)
                graph.insert([op], before=block)
        if tile not in made_in([block]):
            for user in list(graph.users[result]):
                graph.set_operand(user, user.operands.index(result), tile)
            for leave in leaves:
                graph.users[leave.operands.pop(position)].remove(leave)
            del block.results[position]


def _gather_last_exits(block: Op) -> None:
    """Where a block's last exits give the same tiles, let its threads meet before they pass those on."""
    leaves = [op for op in block.body.walk() if op.target is block]
    tiles, tail = tiles_in(leaves[-1].operands), list[Op]()
    for op in reversed(block.body.ops):
        gives_others = any(inner.target is block and tiles_in(inner.operands) != tiles for inner in walk([op]))
        if gives_others or not made_in([op]).isdisjoint(tiles):
            break
        tail.insert(0, op)
    leaves = [op for op in walk(tail) if op.target is block]
    if not tiles or len(leaves) < 2:
        return
    inner = Op("block", [], [result.type for result in block.results if not is_tile(result)], regions=1)
    numbers = iter(inner.results)
    last = Op("leave", [value if is_tile(value) else next(numbers) for value in leaves[-1].operands])
    last.target, inner.body.ops = block, tail
    for leave in leaves:
        leave.target, leave.operands = inner, [value for value in leave.operands if not is_tile(value)]
    block.body.ops[-len(tail) :] = [inner, last]


def hoist_from_fetch(marker: Op, graph: Graph) -> None:
    """A `fetch` is copied under conditions, out of which no later pass would move a division."""
    region = graph.region[marker]
    varying = made_in([loop := graph.owner[region]])
    for op in region.ops[: region.ops.index(marker)]:
        if is_pure(op) and varying.isdisjoint(op.operands):
            graph.remove(op)
            graph.insert([op], before=loop)
            varying.difference_update(op.results)


def _zeros(value: Value, like: Op) -> Op:
    return new_op("tile_map", like, [], [value.type], body=trace("", lambda: [cast(value.type.dtype, 0)], []))


def _as_branch(select: Op, graph: Graph) -> None:
    assert select.operands[0].type is bool_
    block, branch = Op("block", regions=1), Op("if", select.operands[:1], regions=2)
    for arm, tile in zip(branch.regions, select.operands[1:], strict=True):
        arm.ops.append(Op("leave", [tile]))
        arm.ops[-1].target = block
    block.body.ops = [branch, Op("unreachable")]
    graph.insert([take_over(block, select.results)], before=select)
    graph.remove(select)


def fuse_sums(body: Region) -> None:
    """Make `acc + a @ b` one operation. Not for `f8`, whose sums tensor cores keep too few bits of."""
    graph = Graph(body)
    for op in [op for op in body.walk() if op.name == "tile_map" and _is_sum(op)]:
        for product, other in (op.operands[::-1], op.operands):
            dot = definition(product)
            is_free = dot.name == "tile_dot" and len(dot.operands) == 2 and graph.users[product] == [op]
            if is_free and graph.region[dot] is graph.region[op] and not _is_f8(dot):
                (fused := clone(dot, {})).operands.append(other)
                graph.insert([take_over(fused, op.results)], before=op)
                graph.remove(op)
                graph.remove(dot)
                break


def _is_f8(dot: Op) -> bool:
    return all(tile.type.dtype.is_float and tile.type.dtype.bits == 8 for tile in dot.operands)


def _is_sum(op: Op) -> bool:
    body = op.attrs["body"]
    if len(body.ops) != 1 or body.ops[0].name != "add" or body.results != body.ops[0].results:
        return False
    return body.ops[0].operands == body.parameters and {tile.type for tile in op.operands} == {op.result.type}


def copy_what_jumps_pass(body: Region) -> None:
    """A jump overwrites its receivers, and leaves its step. So it must not read a receiver, nor a stage."""
    graph = Graph(body)
    for op in [op for op in body.walk() if op.name in JUMPS]:
        for position, (receiver, source) in enumerate(passed_on(op)):
            if is_tile(source) and source is not receiver and _is_borrowed(source):
                graph.insert([copy := copy_op(source, op)], before=op)
                graph.set_operand(op, position, copy.result)


def _is_borrowed(tile: Value) -> bool:
    op = definition(tile)
    return op.name in (*VIEWS, "ring_stage") or (op.name in LOOPS and tile not in op.results)
