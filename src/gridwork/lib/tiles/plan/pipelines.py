"""Moves a pipeline's loads ahead of its loop: into a ring of stages, or for a small tile, into registers."""

from __future__ import annotations

import functools
import math

from gridwork.core.dtypes import bool_, i32, i64
from gridwork.core.target import WARP_SIZE
from gridwork.frontend.session import active
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import GLOBAL, Op, Region, Value, constant, walk
from gridwork.ir.ops import effect_of, is_collective, is_pure
from gridwork.ir.ops.declaration import TRAITS, Effect, Memory
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.nvidia.hopper.groups import cluster_size
from gridwork.lang.nvidia.hopper.tma import coordinate
from gridwork.lang.threads.launch_bounds import fixed_block_size
from gridwork.lib.tiles import teams
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.plan import tensor_maps
from gridwork.lib.tiles.plan.fetches import Fetch, can_run_early, has_unchecked_reads
from gridwork.lib.tiles.plan.graph import VIEWS, Graph, is_tile_op, jumps_out_of, new_op, take_over
from gridwork.lib.tiles.plan.ordering import Ordering
from gridwork.lib.tiles.plan.persistence import cursor_for
from gridwork.lib.tiles.plan.requests import cursor_actions, lookahead, request
from gridwork.lib.tiles.plan.rings import LEAST_STAGE_BYTES, Group, Pipeline, Ring, pipeline_op
from gridwork.lib.tiles.plan.tidying import hoist_from_fetch
from gridwork.lib.tiles.teams import Team, only_if
from gridwork.lib.tiles.windows import window_of

_MOST_IN_REGISTERS = 32  # Of a tile that a thread loads one step early.


def prefetch(
    marker: Op, team: Team, graph: Graph, ordering: Ordering, may_use_rings: bool, may_persist: bool
) -> Pipeline | None:
    """Whatever is not safe to load early stays where it is, which is all that a pipeline promises."""
    loop = graph.owner[graph.region[marker]]
    ops, has_breaks = loop.body.ops[: loop.body.ops.index(marker)], bool(jumps_out_of(loop))
    if not team.digits or marker.attrs["stages"] == 1 or loop.body.ops[-1].name != "repeat":
        return None
    fetches = {op: Fetch(op, loop) for op in ops if op.name == "tile_load" and "is_in_place" not in op.attrs}
    addressing = {op for fetch in fetches.values() for op in fetch.ops[:-1]}
    pipeline = Pipeline(team, marker, loop.operands[1], has_breaks)
    for load in sorted(fetches, key=lambda op: -math.prod(op.result.type.shape) * op.result.type.dtype.itemsize):
        fetch = fetches[load]
        if load in addressing or not can_run_early(fetch.ops, loop, ordering, has_breaks):
            continue
        if may_use_rings and (ring := _ring_for(pipeline, fetch, graph)):
            pipeline.rings.append(ring)
            pipeline.is_written |= any(op.attrs.get("is_watched") for op in fetch.ops)
            stage = new_op("ring_stage", load, loop.body.params[:1], ring=ring, access=load.attrs["access"])
            graph.insert([take_over(stage, load.results)], before=load)
            graph.remove(load)
        elif math.prod(load.result.type.shape) <= _MOST_IN_REGISTERS * team.size:
            if not has_unchecked_reads(fetch.ops[:-1]) and not any(op.attrs.get("waits_before") for op in fetch.ops):
                _carry_in_registers(load, fetch, loop, graph)
    if not pipeline.rings:
        return None
    marker.attrs["pipeline"], marker.operands = pipeline, loop.body.params[:1]
    has_own_producers = len({pipeline.producer_of(ring) for ring in pipeline.rings if ring.map}) == len(pipeline.rings)
    if may_persist and has_own_producers and not has_breaks:
        pipeline.cursor = cursor_for(loop, [ring.fetch for ring in pipeline.rings], graph, ordering)
    if pipeline.cursor:
        _resume_and_pause(pipeline, loop, outer := pipeline.cursor.outer, graph)
        loop = _hand_to_spare_warps(pipeline, outer, graph) or outer
    _open_and_close(pipeline, loop, graph)
    return pipeline


def _ring_for(pipeline: Pipeline, fetch: Fetch, graph: Graph) -> Ring | None:
    *addressing, load = fetch.ops
    team, access, type, window = pipeline.team, load.attrs["access"], load.result.type, window_of(load)
    if team.capability < 80 or window.pointer.type is not GLOBAL or type.dtype is bool_:
        return None
    buffer = Buffer(type, access.axis, team, pipeline)
    is_scalar = not any(is_tile_op(op) or is_collective(op) for op in walk(addressing))
    map = tensor_maps.map_for(load, buffer) if is_scalar else None
    # `cp.async` costs a barrier in each step, which a small tile is not worth by itself.
    is_worth_it = buffer.slot_bytes >= LEAST_STAGE_BYTES or any(not ring.map for ring in pipeline.rings)
    can_copy = is_worth_it and (access.is_even or not window.mask) and access.width * type.dtype.itemsize >= 4
    if not map:
        return Ring(pipeline, type, fetch, None, buffer) if can_copy else None
    # Much of a corner is the same in each step, and a producer's every instruction holds its warp up.
    with active().builder.inside(region := Region()):
        corner = [value_of(coordinate(number), i32) for number in map.corner(window)]
    graph.insert(region.ops, before=load)
    hoist_from_fetch(pipeline.marker, graph)
    fetch = Fetch(load, graph.owner[graph.region[load]], new_op("ring_load", load, corner))
    ring = Ring(pipeline, type, fetch, map, buffer, cluster_size() if "is_common" in load.attrs else 1)
    readers = set(graph.readers(load.result))
    group = next((x for x in pipeline.groups if x.readers == readers), None) or Group(readers)
    pipeline.groups += [group] * (not group.rings)
    group.rings.append(ring)
    return ring


def _carry_in_registers(load: Op, fetch: Fetch, loop: Op, graph: Graph) -> None:
    def load_for(step: Value, builder: Builder) -> Value:
        ops, exists = fetch.copy_for(step), builder.pure("lt", step, loop.operands[1])
        builder.region.ops += ops[:-1]
        ops[-1].operands[1] = builder.pure("and", ops[-1].operands[1], exists)
        ops[-1].attrs["is_carried"] = True
        return builder.append(ops[-1]).result

    before, inside = Builder(Region()), Builder(Region())
    loop.operands.append(load_for(constant(0, i64), before))
    loop.body.ops[-1].operands.append(load_for(inside.pure("add", loop.body.params[0], constant(1, i64)), inside))
    graph.insert(before.region.ops, before=loop)
    graph.insert(inside.region.ops, before=load)
    graph.remove(load)
    loop.body.params.append(load.result)
    loop.results.append(Value(load.result.type, loop))
    load.result.op = loop


def _resume_and_pause(pipeline: Pipeline, loop: Op, outer: Op, graph: Graph) -> None:
    """Have each job's steps follow the last job's round the rings."""
    outer.body.params.append(position := Value(i64, outer))
    end = Op("add", [position, pipeline.count], [i64])
    wrapped = pipeline_op("ring_wrap", pipeline, i64, operands=[end.result], ends_job=True)
    graph.insert([pipeline_op("ring_resume", pipeline, operands=[position])], before=loop)
    graph.insert([end, wrapped], after=loop)
    outer.operands.append(constant(0, i64))
    outer.body.ops[-1].operands.append(wrapped.result)
    outer.results.append(Value(i64, outer))


def _hand_to_spare_warps(pipeline: Pipeline, outer: Op, graph: Graph) -> Op | None:
    """If a crew's loop is all that it does, have the warps outside it run the cursor. Give the branch between them."""
    branch, team, cursor = graph.owner.get(region := graph.region[outer]), pipeline.team, pipeline.cursor
    spare = (fixed_block_size() - team.size) // WARP_SIZE
    earlier = [op for op in region.ops[: region.ops.index(outer)] if op.name != "tile_map"]
    can_hoist = all(is_pure(op) or op.name == "require" for op in earlier)
    if not (cursor and spare and branch and "is_for_a_crew" in branch.attrs and can_hoist):
        return None
    for op in earlier:
        graph.remove(op)
        graph.insert([op], before=branch)
    pipeline.has_spare_warps = branch.attrs["has_spare_warps"] = True

    def produce(rings: list[Ring]) -> None:
        cursor.start()
        cursor.finish([ring.fetch for ring in rings], *cursor_actions(pipeline))

    with active().builder.inside(branch.regions[1]):
        for number in range(min(spare, len(pipeline.rings))):
            is_mine = team.warp_in_block() == team.size // WARP_SIZE + number
            only_if(is_mine, functools.partial(produce, pipeline.rings[number::spare]))
    return branch


def _open_and_close(pipeline: Pipeline, loop: Op, graph: Graph) -> None:
    """Ask for the first steps before the loop, and close the rings on every way out."""
    builder, pipeline.is_repeated = active().builder, bool(graph.loops_around(loop))
    with builder.inside(region := Region()):
        builder.append(pipeline_op("ring_open", pipeline))
        if earlier := _last_wait_for_a_launch(loop, graph):  # The rings are set up while that launch finishes.
            graph.remove(earlier)
            builder.append(earlier)
        if pipeline.cursor and not pipeline.has_spare_warps:
            pipeline.cursor.start()
        for by_tma in sorted({bool(ring.map) for ring in pipeline.rings}, reverse=True):
            rings = [ring for ring in pipeline.rings if bool(ring.map) == by_tma]
            teams.loop(lookahead(rings[0]), functools.partial(request, rings))
    graph.insert(region.ops, before=loop)
    if all(ring.map for ring in pipeline.rings):
        _sink_operands(region.ops[0], loop, graph)
    for jump in jumps_out_of(loop):
        graph.insert([pipeline_op("ring_close", pipeline)], before=jump)
    graph.insert([pipeline_op("ring_close", pipeline)], after=loop)


def _last_wait_for_a_launch(loop: Op, graph: Graph) -> Op | None:
    """The `grid_dependency_sync` before the loop, if no memory is used between the two."""
    ops = graph.region[loop].ops
    for op in reversed(ops[: ops.index(loop)]):
        if op.name == "grid_dependency_sync":
            return op
        if any(TRAITS[x.name].memory is not Memory.NONE and effect_of(x) is not Effect.CONTROL for x in walk([op])):
            break
    return None


def _sink_operands(opening: Op, loop: Op, graph: Graph) -> None:
    """Load the products' other operands after the rings have started. Opening them would wait for those loads."""
    ops = graph.region[loop].ops
    earlier, inside, sunk = ops[: ops.index(opening)], set(walk([loop])), []
    for op in earlier:
        if op.name == "tile_load" and not op.attrs["waits_after"] and not op.attrs["waits_before"]:
            readers = set(graph.readers(op.result))
            is_operand = all(reader.name == "tile_dot" for reader in readers) and readers <= inside
            sunk += [op] * (is_operand and window_of(op).pointer.type is GLOBAL)
        elif op.name in VIEWS and any(value.op in sunk for value in op.operands):
            sunk.append(op)
    for op in sunk:
        graph.remove(op)
    graph.insert(sunk, before=loop)
