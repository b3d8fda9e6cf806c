"""`scope.pipeline`: a loop whose body starts with its `fetch`. `plan/pipelines.py` moves the loads ahead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.core.errors import CompileError
from gridwork.frontend.evaluate import iteration
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.flow.control import LoopHints, LoopSource
from gridwork.frontend.session import active
from gridwork.frontend.values import Closure, Method, TileValue, describe
from gridwork.ir.nodes import GLOBAL, SHARED, Op, used_by, walk
from gridwork.lang.python.ranges import Sequence
from gridwork.lib.tiles.build import elements

MOST_STAGES = 16


class Pipeline(LoopSource):
    described_as = "pipeline"

    def __init__(self, scope: Any, steps: Any, fetch: Any, stages: Any) -> None:
        source = iteration.as_source(steps)
        if not isinstance(source, Sequence):
            raise TypeError(f"`pipeline` goes over a range, not {describe(steps)}.")
        if not (callable(fetch) or isinstance(fetch, Closure | Method)):
            raise TypeError(f"`fetch` must be a function that loads one step's tiles, but is {describe(fetch)}.")
        self.stages = None if stages is None else elements.static_int(stages, "`stages`")
        if self.stages is not None and not 1 <= self.stages <= MOST_STAGES:
            raise ValueError(f"`stages` is from 1 to {MOST_STAGES}, not {self.stages}.")
        self.scope, self.steps, self.fetch = scope, source, fetch

    def items(self, expected: int | None = None) -> list[Any]:
        raise active().error("A pipeline can be used only in a loop: `for i, tiles in scope.pipeline(...)`.")

    def each(self, body: Callable[[Any], Any], hints: LoopHints) -> None:
        session, fetches = active(), []
        location = session.location()

        def step(index: Any) -> None:
            region, mark = session.builder.region, session.state.begin()
            tiles = call(self.fetch, index)
            assigns = any(session.state.birth(cell.owner) < mark.serial for cell in session.state.changes(mark))
            session.state.commit(mark)
            _check_fetch(region.ops, tiles, assigns)
            fetches.append((used_by(region.ops), region.params[1:]))
            elements.emit("tile_fetched", self.scope, [], stages=self.stages, scope=self.scope)
            body((index, tiles))

        Sequence(self.steps.length, self.steps.item_at).each(step, hints._replace(strip_miner=None), unroll=1)
        if fetches and not set(fetches[-1][0]).isdisjoint(fetches[-1][1]):
            raise CompileError(
                "This loop assigns to a variable that its `fetch` reads, but `fetch` runs ahead of the loop. "
                "Work out what it needs from its own argument.",
                location,
            )


def _check_fetch(ops: list[Op], tiles: Any, assigns: bool) -> None:
    for op in walk(ops):
        is_write = op.name == "store" or (op.name == "atomic" and op.attrs["kind"] != "load")
        is_write = is_write and op.operands[1].type in (GLOBAL, SHARED)
        if is_write or op.name == "tile_store" or (op.name == "tile_each" and op.attrs["body"].must_run_once):
            raise CompileError("A pipeline's `fetch` runs ahead of its loop, so it cannot store.", op.location)
    if assigns:
        raise active().error("A pipeline's `fetch` runs ahead of its loop, so it cannot assign to outer variables.")
    if not _has_tiles(tiles):
        raise active().error(f"A pipeline's `fetch` gives a tile or a tuple of them, not {describe(tiles)}.")


def _has_tiles(value: Any) -> bool:
    return any(map(_has_tiles, value)) if isinstance(value, tuple | list) else isinstance(value, TileValue)
