"""Where each step waits for a ring's stage, releases it, and has it refilled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.core.aliases import Int
from gridwork.core.dtypes import bool_, i64
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.builder import Builder, clone
from gridwork.ir.nodes import Op, Region, Value, constant, walk
from gridwork.lang.numbers.conversion import value_of
from gridwork.lib.tiles.plan.graph import Graph, definition, jumps_out_of, new_op
from gridwork.lib.tiles.plan.requests import lookahead, request
from gridwork.lib.tiles.plan.rings import LEAST_STAGE_BYTES, Ring, pipeline_op
from gridwork.lib.tiles.teams import only_if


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
            graph.insert([pipeline_op("ring_advance", pipeline)], before=ops[0])
    for stage in (op for op in stages if op.attrs["ring"].map and op.attrs["ring"] is op.attrs["ring"].group.rings[0]):
        ring, step, region = stage.attrs["ring"], stage.operands[0], graph.region[stage]
        readers = set(graph.readers(stage.result))
        using = [op for op in region.ops if not readers.isdisjoint(walk([op]))] or [stage]
        if "was_awaited" not in stage.attrs:
            graph.insert([new_op("ring_await", stage, [step], ring=ring)], before=using[0])
        if (ring in held) == ("is_held" in stage.attrs) and "is_last" not in stage.attrs:
            first, stop = region.ops.index(using[0]), region.ops.index(using[-1]) + 1
            is_small = all(other.buffer.slot_bytes < LEAST_STAGE_BYTES for other in ring.group.rings)
            if is_small and ring not in held:  # By the step's end, another fence may have covered its reads.
                stop = next((at for at, op in enumerate(region.ops[stop:], stop) if _ends_step(op, ring)), stop)
            _release_and_refill(stage, region.ops[first:stop], graph)
    for end in [op for op in body.walk() if "ends_job" in op.attrs]:
        for ring in filter(held.__contains__, (group.rings[0] for group in end.attrs["pipeline"].groups)):
            graph.insert(_code(_release_last, ring), before=end)


def _ends_step(op: Op, ring: Ring) -> bool:
    """A first step that was peeled off is followed by the loop over the others."""
    return bool(jumps_out_of(op)) or any(x.name == "ring_stage" and x.attrs["ring"] is ring for x in walk([op]))


def _request_ahead(rings: list[Ring], step: Int) -> None:
    request(rings, step + lookahead(rings[0]))


def _release(ring: Ring, step: Int) -> None:
    active().builder.append(pipeline_op("ring_release", ring.pipeline, operands=[value_of(step, i64)], ring=ring))


def _release_last(ring: Ring) -> None:
    """A job's last stage was held until its loop had ended."""

    def release() -> None:
        _release(ring, last)
        request(ring.group.rings, last)

    only_if((last := scalar(ring.pipeline.count) - 1) >= 0, release)


def _release_and_refill(stage: Op, using: list[Op], graph: Graph) -> None:
    """A refill that lags need not follow the release, and costs least while the warp would only wait for `wgmma`."""
    ring, step = stage.attrs["ring"], scalar(stage.operands[0])
    idle = next((op for op in using if op.name == "tile_wait"), None)

    def refill(is_early: bool) -> None:
        if not is_early:
            _release(ring, step)
        lags = bool(idle) and scalar(active().builder.append(pipeline_op("ring_lags", ring.pipeline, bool_)).result)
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
