"""Lets `wgmma` run beside other work: each product is waited for as late as can be, even in the loop's next step."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import i64
from gridwork.ir.builder import Builder, clone
from gridwork.ir.nodes import Op, Region, Value, constant, made_in, used_by, walk
from gridwork.ir.ops import TERMINATORS, carried_values, initial_values
from gridwork.lib.tiles.plan.graph import (
    VIEWS,
    Graph,
    definition,
    has_tiles,
    jumps_out_of,
    new_op,
    regions_in,
    take_over,
    tiles_in,
    under_views,
)
from gridwork.lib.tiles.plan.rings import Pipeline
from gridwork.lib.tiles.plan.stages import stage_before
from gridwork.lib.tiles.teams import Team

_SPARE_REGISTERS = 40  # For addresses, counters and values in passing.
_FEWEST_TO_CARRY = 64


def is_async(op: Op) -> bool:
    return op.name == "tile_dot" and op.attrs["atom"].kind == "wgmma"


def overlap_steps(pipeline: Pipeline, body: Region, registers: int) -> None:
    graph = Graph(body)
    loop = graph.owner[graph.region[pipeline.marker]]
    dots, inside = list(filter(is_async, loop.body.walk())), made_in([loop])
    if not dots and not pipeline.has_breaks:
        _carry_last_slice(pipeline, loop, graph, registers)
    if pipeline.has_breaks or not dots or not set(dots) <= set(loop.body.ops):
        return

    def is_steady(tile: Value) -> bool:
        """Whether the step leaves it as it is."""
        return under_views(tile) not in inside or definition(under_views(tile)).name == "ring_stage"

    def place_of(dot: Op) -> int | None:
        """Which of the loop's variables it goes to, if nothing else reads it."""
        is_carried = len(dot.operands) == 3 and graph.users[dot.result] == [loop.body.ops[-1]]
        return loop.body.ops[-1].operands.index(dot.result) if is_carried else None

    def only_accumulates(dot: Op) -> bool:
        place = place_of(dot)
        is_own = place is not None and carried_values(loop)[place] is dot.operands[2]
        return is_own and graph.users[dot.operands[2]] == [dot] and all(map(is_steady, dot.operands[:2]))

    if all(map(only_accumulates, dots)):
        _leave_running(pipeline, loop, dots, graph)
    elif (place := place_of(dots[-1])) is not None and is_steady(dots[-1].operands[1]):
        has_own_rings = any(
            op.name in ("ring_open", "ring_resume") for op in loop.body.walk()
        )  # Their fetches cannot be copied.
        if not has_own_rings and _registers_to_defer(loop, dots, pipeline) + _SPARE_REGISTERS <= registers:
            _defer(loop, dots, place, is_steady, graph)


def _carry_last_slice(pipeline: Pipeline, loop: Op, graph: Graph, registers: int) -> None:
    """Multiply the end of a step's `mma` in the next, while that waits for its barrier and its first operands.

    It takes registers, and so is for sums that are too many for a second block to fill that gap.
    """
    dots, repeat = [op for op in loop.body.walk() if op.name == "tile_dot"], loop.body.ops[-1]
    if len(dots) != 1 or (dot := dots[0]).attrs["atom"].kind != "mma" or graph.users[dot.result] != [repeat]:
        return
    place, words = (
        repeat.operands.index(dot.result),
        dot.attrs["atom"].layout.count * dot.result.type.dtype.itemsize // 4,
    )
    total = carried_values(loop)[place]
    if (
        dot.operands[2:] != [total]
        or graph.users[total] != [dot]
        or not _FEWEST_TO_CARRY <= words <= registers - 3 * _SPARE_REGISTERS
    ):
        return
    result, loop.results[place], pipeline.carries = loop.results[place], Value(total.type, loop), True
    graph.insert([new_op("tile_prime", dot, scope=total.type.scope, product=dot)], before=loop)
    wait = new_op("tile_wait", dot, [loop.results[place]], pending=0, scope=total.type.scope, product=dot)
    graph.insert([take_over(wait, [result])], after=loop)


def _leave_running(pipeline: Pipeline, loop: Op, dots: list[Op], graph: Graph) -> None:
    """A step waits only for the products of the step before it."""
    builder, pipeline.overlaps = Builder(Region()), True
    roots = dict.fromkeys(under_views(tile) for dot in dots for tile in dot.operands[:2])
    held = [stage_before(root, loop.body.params[0], builder, was_awaited=True) for root in roots]
    builder.append(_wait(dots[-1], [], held, len(dots)))
    graph.insert(builder.region.ops, after=dots[-1])
    places = [loop.body.ops[-1].operands.index(dot.result) for dot in dots]
    results = [loop.results[place] for place in places]
    for dot, place in zip(dots, places, strict=True):
        dot.attrs["runs_on"], loop.results[place] = True, Value(dot.result.type, loop)
    outer = [root for root in roots if definition(root).name != "ring_stage"]
    graph.insert([take_over(_wait(dots[-1], [loop.results[place] for place in places], outer, 0), results)], after=loop)


def _wait(like: Op, products: list[Value], operands: list[Value], pending: int) -> Op:
    return new_op("tile_wait", like, [*products, *operands], pending=pending, scope=like.result.type.scope)


def _words(tile: Value, team: Team) -> int:
    shape, dtype = tile.type.shape, tile.type.dtype
    return shape[0] * (shape[1] if len(shape) > 1 else 1) * dtype.itemsize // (4 * team.size)


def _registers_to_defer(loop: Op, dots: list[Op], pipeline: Pipeline) -> int:
    operands = _words(dots[-1].operands[0], pipeline.team) * (1 if len(dots) > 1 else 2)
    held = [*tiles_in(carried_values(loop)), *(dot.result for dot in dots[:-1])]
    return sum(_words(tile, pipeline.team) for tile in held) + operands


def has_room_for_a_cursor(loop: Op, team: Team, registers: int) -> bool:
    """A chain of products may need all the registers that there are."""
    fresh = [op.result for op in loop.body.walk() if op.name == "tile_dot" and len(op.operands) == 2]
    held = sum(_words(tile, team) for tile in (*tiles_in(carried_values(loop)), *fresh))
    return len(fresh) < 2 or held + 2 * _SPARE_REGISTERS <= registers


def _defer(loop: Op, dots: list[Op], place: int, is_steady: Any, graph: Graph) -> None:
    """Start a step's last product in the next step, just after that one's first, so that the rest runs beside it."""
    last, total, ops = dots[-1], carried_values(loop)[place], loop.body.ops[:-1]
    ops = [op for op in ops if op is not last]
    late = _dependents(total, ops)
    if not all(op.name in (*VIEWS, "tile_map") for op in late) or total in loop.body.ops[-1].operands:
        return
    if (
        len(dots) > 1
        and graph.users[last.operands[0]] == [last]
        and definition(last.operands[0]) in set(ops) - set(late)
    ):
        # Its registers are still being read until the wait.
        late += [definition(last.operands[0])] * (definition(last.operands[0]).name == "tile_map")
    early = [op for op in ops if op not in late]
    split = early.index(dots[-2]) + 1 if len(dots) > 1 else 0
    passed = [tile for tile in last.operands[:2] if not is_steady(tile)] + last.operands[2:]
    others = [value for at, value in enumerate(carried_values(loop)) if at != place]
    following = [value for at, value in enumerate(loop.body.ops[-1].operands) if at != place] + passed
    (counter, *_), count = loop.body.params, loop.operands[1]

    def start_product(step: Value, state: list[Value], builder: Builder, **attrs: Any) -> Value:
        given = dict(zip(passed, state[len(others) :], strict=True))
        steady = {tile: stage_before(tile, step, builder, **attrs) for tile in last.operands if tile not in given}
        return builder.append(clone(last, given | steady)).result

    block, branch = Op("block", regions=1), Op("if", regions=2)
    builder = Builder(block.body)
    branch.operands = [builder.pure("lt", constant(0, i64), count)]
    builder.append(branch)
    builder.jump("leave", block, initial_values(loop))
    with builder.inside(branch.body):
        mapping: dict[Any, Any] = dict(zip(loop.body.params, [constant(0, i64), *initial_values(loop)], strict=True))
        builder.region.ops += [clone(op, mapping) for op in ops]
        state = [mapping.get(value, value) for value in following]
        rest = Op(
            "for", [constant(1, i64), count, constant(1, i64), *state], [x.type for x in state], regions=1, unroll=1
        )
        rest.body.params = [Value(value.type, rest) for value in (counter, *state)]
        with builder.inside(rest.body):
            mapping = dict(zip([counter, *others], rest.body.params, strict=False))
            builder.region.ops += [clone(op, mapping) for op in early[:split]]
            mapping[total] = start_product(rest.body.params[0], rest.body.params[1:], builder)
            builder.region.ops += [clone(op, mapping) for op in (*early[split:], *late)]
            builder.jump("repeat", rest, [mapping.get(value, value) for value in following])
        builder.append(rest, loop.location)
        results = rest.results[: len(others)]
        results.insert(place, start_product(count, rest.results, builder, is_last=True))
        builder.jump("leave", block, results)
    graph.insert([take_over(block, loop.results)], before=loop)
    graph.remove(loop)


def _dependents(value: Value, ops: list[Op]) -> list[Op]:
    found, values = [], {value}
    for op in ops:
        if not values.isdisjoint(used_by([op])):
            found.append(op)
            values.update(op.results)
    return found


def insert_waits(body: Region) -> None:
    graph = Graph(body)
    for region in regions_in(body):
        ops, region.ops = region.ops, []
        pending: list[Op] = []
        for op in [*ops, None]:
            needed = [at for at, dot in enumerate(pending) if op is None or _needs(op, dot, graph)]
            if needed:
                done, pending = pending[: needed[-1] + 1], pending[needed[-1] + 1 :]
                region.ops.append(_finish(done, len(pending), graph))
            region.ops += [op] if op else []
            pending += [op] if op and is_async(op) and "runs_on" not in op.attrs else []


def _is_only_added_to(dot: Op, graph: Graph) -> bool:
    """Whether it is just the accumulator of a later product, which need not wait for it."""
    users = graph.users[dot.result]
    if len(users) != 1 or not is_async(user := users[0]) or graph.region[user] is not graph.region[dot]:
        return False
    return user.operands[2:] == dot.results and user.attrs["atom"].result_layout == dot.attrs["atom"].result_layout


def _needs(op: Op, dot: Op, graph: Graph) -> bool:
    if op.name in (*TERMINATORS, "ring_open", "ring_close") or (op.regions and (has_tiles(op) or jumps_out_of(op))):
        return True
    if op.name == "tile_dot" and not is_async(op):
        return True
    return any(dot.result in inner.operands for inner in walk([op])) and not _is_only_added_to(dot, graph)


def _finish(dots: list[Op], pending: int, graph: Graph) -> Op:
    read = [dot for dot in dots if graph.users[dot.result] and not _is_only_added_to(dot, graph)]
    results = [dot.result for dot in read]
    wait = _wait(dots[-1], [], [tile for dot in dots for tile in dot.operands[:2]], pending)
    for dot in read:
        dot.results = [Value(dot.result.type, dot)]
    wait.operands[:0] = [dot.result for dot in read]
    return take_over(wait, results)
