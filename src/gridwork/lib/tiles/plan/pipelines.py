"""Moves a pipeline's loads ahead of its loop: into a ring of stages, or for a small tile, into registers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gridwork.core.dtypes import bool_, i64
from gridwork.ir.builder import Builder, clone
from gridwork.ir.nodes import GLOBAL, Op, Region, TileType, Value, constant, used_by, walk
from gridwork.ir.ops import carried_values, is_collective
from gridwork.lib.tiles.bodies import silence
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.plan import tensor_maps
from gridwork.lib.tiles.plan.graph import VIEWS, Graph, definition, is_tile_op, jumps_out_of, new_op, take_over
from gridwork.lib.tiles.plan.ordering import Ordering, has_signals
from gridwork.lib.tiles.teams import Team
from gridwork.lib.tiles.windows import window_of

_LEAST_STAGE_BYTES = 2048
_MOST_IN_REGISTERS = 32  # Of a tile that a thread loads one step early.


@dataclass(eq=False)
class Pipeline:
    team: Team
    marker: Op
    count: Value  # Of its steps.
    has_breaks: bool
    is_repeated: bool
    rings: list[Ring] = field(default_factory=list)
    holds: bool = False  # Whether a stage is still in use during the next step.
    is_written: bool = False  # Whether the kernel may write what it loads, outside the loop.
    overlaps: bool = False  # Whether products run on from one step into the next.
    stages: int = 0

    @property
    def fewest_stages(self) -> int:
        return 2 + (self.holds and not all(ring.map for ring in self.rings))

    def lookahead(self, by_tma: bool) -> int:
        """From the step that asks for a load to the step that it is for. TMA is asked as a stage is released."""
        if by_tma:  # Refilling the stage before the one just released spares a wait for the slowest warp.
            return self.stages - (self.stages >= 3 + self.overlaps)
        return self.stages - 1 - self.holds


@dataclass(eq=False)
class Ring:
    pipeline: Pipeline
    type: TileType
    fetch: Callable[[Value], list[Op]]  # A copy of the operations that end with the load, for some step.
    map: Any  # A tensor map, if TMA loads it.
    buffer: Buffer


def prefetch(marker: Op, team: Team, graph: Graph, ordering: Ordering, may_use_rings: bool) -> Pipeline | None:
    """Whatever is not safe to load early stays where it is, which is all that a pipeline promises."""
    loop = graph.owner[graph.region[marker]]
    ops, has_breaks = loop.body.ops[: loop.body.ops.index(marker)], bool(jumps_out_of(loop))
    if not team.digits or marker.attrs["stages"] == 1 or loop.body.ops[-1].name != "repeat":
        return None
    slices = {op: _needed_by(op, ops) for op in ops if op.name == "tile_load"}
    addressing = {op for needed in slices.values() for op in needed[:-1]}
    pipeline = Pipeline(team, marker, loop.operands[1], has_breaks, bool(graph.loops_around(loop)))
    for load in sorted(slices, key=lambda op: -math.prod(op.result.type.shape) * op.result.type.dtype.itemsize):
        needed, fetch = slices[load], _copier(slices[load], loop)
        if load in addressing or not _can_run_early(needed, loop, ordering, has_breaks):
            continue
        if may_use_rings and (ring := _ring_for(pipeline, needed, fetch)):
            pipeline.rings.append(ring)
            pipeline.is_written |= any(op.attrs.get("waits_before") for op in needed)
            stage = new_op("ring_stage", load, loop.body.params[:1], ring=ring, access=load.attrs["access"])
            graph.insert([take_over(stage, load.results)], before=load)
            graph.remove(load)
        elif math.prod(load.result.type.shape) <= _MOST_IN_REGISTERS * team.size:
            if not _has_unchecked_reads(needed[:-1]) and not any(op.attrs.get("waits_before") for op in needed):
                _carry_in_registers(load, fetch, loop, graph)
    if pipeline.rings:
        marker.attrs["pipeline"], marker.operands = pipeline, loop.body.params[:1]
        _open_and_close(pipeline, loop, graph)
    return pipeline if pipeline.rings else None


def _ring_for(pipeline: Pipeline, needed: list[Op], fetch: Callable[[Value], list[Op]]) -> Ring | None:
    *addressing, load = needed
    team, (axis, width, is_even), type = pipeline.team, load.attrs["access"], load.result.type
    if team.capability < 80 or window_of(load).pointer.type is not GLOBAL or type.dtype is bool_:
        return None
    buffer = Buffer(type, axis, team, pipeline)
    is_scalar = not any(is_tile_op(op) or is_collective(op) for op in walk(addressing))
    map = tensor_maps.map_for(load, buffer) if is_scalar else None
    # `cp.async` costs a barrier in each step, which a small tile is not worth by itself.
    is_worth_it = buffer.slot_bytes >= _LEAST_STAGE_BYTES or any(not ring.map for ring in pipeline.rings)
    can_copy = is_worth_it and is_even and width * type.dtype.itemsize >= 4
    return Ring(pipeline, type, fetch, map, buffer) if map or can_copy else None


def _needed_by(load: Op, ops: list[Op]) -> list[Op]:
    """Those of `ops` that the load's operands come from, and then the load."""
    needed, wanted = [load], set(load.operands)
    for op in reversed(ops[: ops.index(load)]):
        if not wanted.isdisjoint(op.results):
            needed.append(op)
            wanted.update(used_by([op]))
    return needed[::-1]


def _with_bodies(ops: list[Op]) -> list[Op]:
    return [inner for op in walk(ops) for inner in (op, *walk(op.attrs["body"].ops if "body" in op.attrs else ()))]


def _has_unchecked_reads(ops: list[Op]) -> bool:
    loads = (op for op in _with_bodies(ops) if op.name == "load")
    return any(op.operands[0].constant for op in loads) or any(op.attrs.get("is_checked") is False for op in ops)


def _can_run_early(needed: list[Op], loop: Op, ordering: Ordering, has_breaks: bool) -> bool:
    everything = _with_bodies(needed)
    if not set(used_by(needed)).isdisjoint(carried_values(loop)):
        return False
    owns_memory = any(op.name in ("local", "store", "atomic", "print", "asm", "faulted") for op in everything)
    reads_own = any(op.name == "load" and op.operands[1].type.space == "local" for op in everything)
    if owns_memory or reads_own or any(map(jumps_out_of, needed)) or (has_breaks and _has_unchecked_reads(needed)):
        return False
    # If the loop hears from other threads, they may have written it from anywhere in the kernel.
    writers = ordering.uses if has_signals([loop]) or any(op.name == "barrier" for op in loop.body.walk()) else None
    return not ordering.clashes(ordering.uses_in(needed), writers or ordering.uses_in([loop]))


def _copier(needed: list[Op], loop: Op) -> Callable[[Value], list[Op]]:
    mapping: dict[Any, Any] = {}
    template, counter = [clone(op, mapping) for op in needed], loop.body.params[0]
    silence(template)  # A fault counts only in a step that is reached, where the originals report it.

    def copy_for(step: Value) -> list[Op]:
        renamed: dict[Any, Any] = {counter: step}
        return [clone(op, renamed) for op in template]

    return copy_for


def _carry_in_registers(load: Op, fetch: Callable[[Value], list[Op]], loop: Op, graph: Graph) -> None:
    def load_for(step: Value, builder: Builder) -> Value:
        ops, exists = fetch(step), builder.pure("lt", step, loop.operands[1])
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


def _pipeline_op(name: str, pipeline: Pipeline, *types: Any, **attrs: Any) -> Op:
    return new_op(name, pipeline.marker, (), types, pipeline=pipeline, scope=pipeline.team.scope, **attrs)


def _open_and_close(pipeline: Pipeline, loop: Op, graph: Graph) -> None:
    """Ask for the first steps before the loop, and close the rings on every way out."""
    builder = Builder(Region())
    builder.append(_pipeline_op("ring_open", pipeline))
    for by_tma in sorted({bool(ring.map) for ring in pipeline.rings}, reverse=True):
        ahead = builder.append(_pipeline_op("ring_lookahead", pipeline, i64, by_tma=by_tma)).result
        first = builder.append(Op("for", [constant(0, i64), ahead, constant(1, i64)], regions=1, unroll=1))
        first.body.params.append(step := Value(i64, first))
        with builder.inside(first.body):
            _request([ring for ring in pipeline.rings if bool(ring.map) == by_tma], step, builder)
            builder.jump("repeat", first, [])
    graph.insert(builder.region.ops, before=loop)
    if all(ring.map for ring in pipeline.rings):
        _sink_operands(builder.region.ops[0], loop, graph)
    for jump in jumps_out_of(loop):
        graph.insert([_pipeline_op("ring_close", pipeline)], before=jump)
    graph.insert([_pipeline_op("ring_close", pipeline)], after=loop)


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


def _request(rings: list[Ring], step: Value, builder: Builder) -> None:
    """Start the loads of some rings, which are all TMA's or all `cp.async`'s, if there is such a step."""
    pipeline = rings[0].pipeline
    for group in [[ring] for ring in rings] if rings[0].map else [rings]:
        is_due = builder.pure("lt", step, pipeline.count)
        if group[0].map:
            is_producer = builder.append(new_op("ring_is_producer", pipeline.marker, [], [bool_], ring=group[0]))
            is_due = builder.pure("and", is_due, is_producer.result)
        guard = builder.append(Op("if", [is_due], regions=2))
        for ring in group:
            *ops, load = ring.fetch(step)
            attrs = {key: load.attrs[key] for key in ("access", "is_masked", "gathers")}
            guard.body.ops += [*ops, new_op("ring_request", load, [step, *load.operands], ring=ring, **attrs)]
    if not rings[0].map:
        builder.append(_pipeline_op("ring_commit", pipeline))


def _request_ahead(rings: list[Ring], step: Value, builder: Builder) -> None:
    ahead = builder.append(_pipeline_op("ring_lookahead", rings[0].pipeline, i64, by_tma=bool(rings[0].map))).result
    _request(rings, builder.pure("add", step, ahead), builder)


def synchronise(body: Region) -> None:
    """Put in the waits, releases and refills of each step, now that it is known where each stage is read."""
    graph, stages = Graph(body), [op for op in body.walk() if op.name == "ring_stage"]
    held = {op.attrs["ring"] for op in stages if "is_held" in op.attrs}
    for marker in [op for op in body.walk() if op.name == "tile_fetched" and "pipeline" in op.attrs]:
        pipeline, builder = marker.attrs["pipeline"], Builder(Region())
        if rings := [ring for ring in pipeline.rings if not ring.map]:
            builder.append(_pipeline_op("ring_advance", pipeline))
            _request_ahead(rings, marker.operands[0], builder)
            graph.insert(builder.region.ops, before=graph.region[marker].ops[0])
    for stage in (op for op in stages if op.attrs["ring"].map):
        ring, step, region = stage.attrs["ring"], stage.operands[0], graph.region[stage]
        readers = set(graph.readers(stage.result))
        using = [op for op in region.ops if not readers.isdisjoint(walk([op]))] or [stage]
        if "was_awaited" not in stage.attrs:
            graph.insert([new_op("ring_await", stage, [step], ring=ring)], before=using[0])
        if (ring in held) == ("is_held" in stage.attrs) and "is_last" not in stage.attrs:
            _release_and_refill(stage, region.ops[region.ops.index(using[0]) : region.ops.index(using[-1]) + 1], graph)


def _release_and_refill(stage: Op, using: list[Op], graph: Graph) -> None:
    """A refill that lags need not follow the release, and costs least while the warp would only wait for `wgmma`."""
    ring, step = stage.attrs["ring"], stage.operands[0]
    idle = next((op for op in using if op.name == "tile_wait"), None)

    def code(is_early: bool) -> list[Op]:
        builder = Builder(Region())
        guard = builder.append(Op("if", [builder.pure("le", constant(0, i64), step)], regions=2))
        with builder.inside(guard.body):
            if not is_early:
                builder.append(new_op("ring_release", stage, [step], ring=ring))
            lags = (
                builder.append(_pipeline_op("ring_lags", ring.pipeline, bool_)).result
                if idle
                else constant(False, bool_)
            )
            with builder.inside(builder.append(Op("if", [lags], regions=2)).regions[not is_early]):
                _request_ahead([ring], step, builder)
        return builder.region.ops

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
