"""Moves a pipeline's loads ahead of its loop: into a ring of stages, or for a small tile, into registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gridwork.core.aliases import Int
from gridwork.core.dtypes import bool_, i32, i64
from gridwork.core.target import WARP_SIZE
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.builder import Builder, clone
from gridwork.ir.nodes import GLOBAL, Op, Region, TileType, Value, constant, walk
from gridwork.ir.ops import effect_of, is_collective, is_pure
from gridwork.ir.ops.declaration import TRAITS, Effect, Memory
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.nvidia.hopper.groups import WARPGROUP_SIZE, cluster_size
from gridwork.lang.nvidia.hopper.tma import coordinate
from gridwork.lang.threads.launch_bounds import fixed_block_size
from gridwork.lib.tiles import teams
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.plan import tensor_maps
from gridwork.lib.tiles.plan.fetches import Fetch, can_run_early, has_unchecked_reads
from gridwork.lib.tiles.plan.graph import VIEWS, Graph, definition, is_tile_op, jumps_out_of, new_op, take_over
from gridwork.lib.tiles.plan.ordering import Ordering
from gridwork.lib.tiles.plan.persistence import Cursor, Request, cursor_for
from gridwork.lib.tiles.plan.tidying import hoist_from_fetch
from gridwork.lib.tiles.teams import Team, only_if
from gridwork.lib.tiles.windows import window_of

_LEAST_STAGE_BYTES = 2048
_MOST_IN_REGISTERS = 32  # Of a tile that a thread loads one step early.


@dataclass(eq=False)
class Pipeline:
    team: Team
    marker: Op
    count: Value  # Of its steps.
    has_breaks: bool
    rings: list[Ring] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    has_spare_warps: bool = False  # Whether warps outside the team ask for all of its loads.
    cursor: Cursor | None = None  # If the rings run on through the loop around it.
    panels: dict[Any, Buffer] = field(default_factory=dict)  # Of the stores in that loop, which last as the rings do.
    is_repeated: bool = False  # Whether it is opened more than once.
    holds: bool = False  # Whether a stage is still in use during the next step.
    is_written: bool = False  # Whether the kernel may write what it loads, outside the loop.
    overlaps: bool = False  # Whether products run on from one step into the next.
    carries: bool = False  # Whether the end of a step's `mma` waits in registers for the next.
    stages: int = 0

    @property
    def fewest_stages(self) -> int:
        return 2 + (self.holds and not all(ring.map for ring in self.rings))

    @property
    def buffers(self) -> list[Buffer]:
        return [*(ring.buffer for ring in self.rings), *self.panels.values()]

    def producer_of(self, ring: Ring) -> int:
        """The warp that asks TMA. The rings go to warpgroups and schedulers in turn, so that none falls behind."""
        return 5 * [other for other in self.rings if other.map].index(ring) % (self.team.size // WARP_SIZE)

    def lookahead(self, by_tma: bool) -> int:
        """From the step that asks for a load to the step that it is for. TMA is asked as a stage is released."""
        if by_tma:  # Refilling the stage before the one just released spares a wait for the slowest warp.
            is_in_step = self.overlaps and self.team.size == WARPGROUP_SIZE
            return self.stages - (self.stages >= 3 + self.overlaps and not is_in_step)
        return self.stages - 1 - self.holds


@dataclass(eq=False)
class Ring:
    pipeline: Pipeline
    type: TileType
    fetch: Fetch
    map: Any  # A tensor map, if TMA loads it.
    buffer: Buffer
    sharers: int = 1  # How many blocks of the cluster each load a part of it for all of them.

    @property
    def group(self) -> Group:
        return next(group for group in self.pipeline.groups if self in group.rings)


@dataclass(eq=False)
class Group:
    """Rings that TMA loads, whose stages the same operations read. They have their barriers in common."""

    readers: set[Op]
    rings: list[Ring] = field(default_factory=list)

    @property
    def sharers(self) -> int:
        return max(ring.sharers for ring in self.rings)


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
    is_worth_it = buffer.slot_bytes >= _LEAST_STAGE_BYTES or any(not ring.map for ring in pipeline.rings)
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


def _pipeline_op(name: str, pipeline: Pipeline, *types: Any, operands: Sequence[Value] = (), **attrs: Any) -> Op:
    return new_op(name, pipeline.marker, operands, types, pipeline=pipeline, scope=pipeline.team.scope, **attrs)


def _resume_and_pause(pipeline: Pipeline, loop: Op, outer: Op, graph: Graph) -> None:
    """Have each job's steps follow the last job's round the rings."""
    outer.body.params.append(position := Value(i64, outer))
    end = Op("add", [position, pipeline.count], [i64])
    wrapped = _pipeline_op("ring_wrap", pipeline, i64, operands=[end.result], ends_job=True)
    graph.insert([_pipeline_op("ring_resume", pipeline, operands=[position])], before=loop)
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
        cursor.finish([ring.fetch for ring in rings], *_cursor_actions(pipeline))

    with active().builder.inside(branch.regions[1]):
        for number in range(min(spare, len(pipeline.rings))):
            is_mine = team.warp_in_block() == team.size // WARP_SIZE + number
            only_if(is_mine, functools.partial(produce, pipeline.rings[number::spare]))
    return branch


def _open_and_close(pipeline: Pipeline, loop: Op, graph: Graph) -> None:
    """Ask for the first steps before the loop, and close the rings on every way out."""
    builder, pipeline.is_repeated = active().builder, bool(graph.loops_around(loop))
    with builder.inside(region := Region()):
        builder.append(_pipeline_op("ring_open", pipeline))
        if earlier := _last_wait_for_a_launch(loop, graph):  # The rings are set up while that launch finishes.
            graph.remove(earlier)
            builder.append(earlier)
        if pipeline.cursor and not pipeline.has_spare_warps:
            pipeline.cursor.start()
        for by_tma in sorted({bool(ring.map) for ring in pipeline.rings}, reverse=True):
            rings = [ring for ring in pipeline.rings if bool(ring.map) == by_tma]
            teams.loop(_lookahead(rings[0]), functools.partial(_request, rings))
    graph.insert(region.ops, before=loop)
    if all(ring.map for ring in pipeline.rings):
        _sink_operands(region.ops[0], loop, graph)
    for jump in jumps_out_of(loop):
        graph.insert([_pipeline_op("ring_close", pipeline)], before=jump)
    graph.insert([_pipeline_op("ring_close", pipeline)], after=loop)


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


def _lookahead(ring: Ring) -> Int:
    return scalar(
        active().builder.append(_pipeline_op("ring_lookahead", ring.pipeline, i64, by_tma=bool(ring.map))).result
    )


def _start_load(ring: Ring, ops: list[Op], position: Int) -> None:
    """Append a copy of the ring's fetch."""
    (*ops, last), operands = ops, [value_of(position, i64)]
    attrs = {} if ring.map else {key: last.attrs[key] for key in ("access", "is_masked", "gathers")}
    name = "ring_load" if ring.map else "ring_copy"
    active().builder.region.ops += [*ops, new_op(name, last, operands + last.operands, ring=ring, **attrs)]


def _cursor_actions(pipeline: Pipeline) -> tuple[Request, Callable[[Int], Int]]:
    """How to start a load, and how to bring a position back round the rings."""
    rings = {ring.fetch: ring for ring in pipeline.rings}

    def wrap(position: Int) -> Int:
        op = _pipeline_op("ring_wrap", pipeline, i64, operands=[value_of(position, i64)])
        return scalar(active().builder.append(op).result)

    return lambda fetch, *rest: _start_load(rings[fetch], *rest), wrap


def _request(rings: list[Ring], step: Int) -> None:
    """Start the loads of some rings, which are all TMA's or all `cp.async`'s, if there is such a step.

    A cursor knows for itself which step is next.
    """
    pipeline, builder = rings[0].pipeline, active().builder

    def start(own: list[Ring]) -> None:
        if pipeline.cursor:
            pipeline.cursor.advance([ring.fetch for ring in own], *_cursor_actions(pipeline))
            return
        for ring in own:
            _start_load(ring, ring.fetch.copy_for(value_of(step, i64)), step)

    if pipeline.has_spare_warps:
        return
    for own in [[ring] for ring in rings] if rings[0].map else [rings]:
        is_due = bool(pipeline.cursor) or step < scalar(pipeline.count)
        if own[0].map:
            is_due &= scalar(builder.append(_pipeline_op("ring_is_producer", pipeline, bool_, ring=own[0])).result)
        only_if(is_due, functools.partial(start, own))
    if not rings[0].map:
        builder.append(_pipeline_op("ring_commit", pipeline))


def _code(emit: Callable[..., Any], *args: Any) -> list[Op]:
    with active().builder.inside(region := Region()):
        emit(*args)
    return region.ops


def synchronise(body: Region) -> None:
    """Put in the waits, releases and refills of each step, now that it is known where each stage is read."""
    graph, stages = Graph(body), [op for op in body.walk() if op.name == "ring_stage"]
    held = {op.attrs["ring"] for op in stages if "is_held" in op.attrs}
    for marker in [op for op in body.walk() if op.name == "tile_fetched" and "pipeline" in op.attrs]:
        if rings := [ring for ring in marker.attrs["pipeline"].rings if not ring.map]:
            pipeline, ops, step = marker.attrs["pipeline"], graph.region[marker].ops, scalar(marker.operands[0])
            # Straight after the barrier, tensor cores would wait while the copies' addresses are worked out.
            graph.insert(_code(_request_ahead, rings, step), before=ops[-1 if pipeline.carries else 0])
            graph.insert([_pipeline_op("ring_advance", pipeline)], before=ops[0])
    for stage in (op for op in stages if op.attrs["ring"].map and op.attrs["ring"] is op.attrs["ring"].group.rings[0]):
        ring, step, region = stage.attrs["ring"], stage.operands[0], graph.region[stage]
        readers = set(graph.readers(stage.result))
        using = [op for op in region.ops if not readers.isdisjoint(walk([op]))] or [stage]
        if "was_awaited" not in stage.attrs:
            graph.insert([new_op("ring_await", stage, [step], ring=ring)], before=using[0])
        if (ring in held) == ("is_held" in stage.attrs) and "is_last" not in stage.attrs:
            # A small stage can wait until the step ends. By then another fence may have covered its reads.
            is_small = all(other.buffer.slot_bytes < _LEAST_STAGE_BYTES for other in ring.group.rings)
            stop = (
                -1
                if is_small and ring not in held and not ring.pipeline.has_breaks
                else region.ops.index(using[-1]) + 1
            )
            _release_and_refill(stage, region.ops[region.ops.index(using[0]) : stop], graph)
    for end in [op for op in body.walk() if "ends_job" in op.attrs]:
        for ring in filter(held.__contains__, (group.rings[0] for group in end.attrs["pipeline"].groups)):
            graph.insert(_code(_release_last, ring), before=end)


def _request_ahead(rings: list[Ring], step: Int) -> None:
    _request(rings, step + _lookahead(rings[0]))


def _release(ring: Ring, step: Int) -> None:
    active().builder.append(_pipeline_op("ring_release", ring.pipeline, operands=[value_of(step, i64)], ring=ring))


def _release_last(ring: Ring) -> None:
    """A job's last stage was held until its loop had ended."""

    def release() -> None:
        _release(ring, last)
        _request(ring.group.rings, last)

    only_if((last := scalar(ring.pipeline.count) - 1) >= 0, release)


def _release_and_refill(stage: Op, using: list[Op], graph: Graph) -> None:
    """A refill that lags need not follow the release, and costs least while the warp would only wait for `wgmma`."""
    ring, step = stage.attrs["ring"], scalar(stage.operands[0])
    idle = next((op for op in using if op.name == "tile_wait"), None)

    def refill(is_early: bool) -> None:
        if not is_early:
            _release(ring, step)
        lags = bool(idle) and scalar(active().builder.append(_pipeline_op("ring_lags", ring.pipeline, bool_)).result)
        only_if(lags == is_early, lambda: _request_ahead(ring.group.rings, step))

    def code(is_early: bool) -> list[Op]:
        return _code(lambda: only_if("is_held" not in stage.attrs or step >= 0, lambda: refill(is_early)))

    if idle:
        graph.insert(code(True), before=idle)
    graph.insert(code(False), after=using[-1])


def stage_before(tile: Value, step: Value, builder: Builder, **attrs: Any) -> Value:
    """A view of a stage, made again for the step before `step`. A tile from outside the loop is left as it is."""
    op = definition(tile)
    if op.name == "ring_stage":
        op.attrs["ring"].pipeline.holds = True
        earlier = builder.pure("sub", step, constant(1, i64))
        return builder.append(
            new_op(op.name, op, [earlier], [tile.type], **{**_own(op), "is_held": True}, **attrs)
        ).result
    if op.name != "tile_view":
        return tile
    return builder.append(clone(op, {op.operands[0]: stage_before(op.operands[0], step, builder, **attrs)})).result


def _own(op: Op) -> dict[str, Any]:
    return {key: value for key, value in op.attrs.items() if key != "cursor"}
