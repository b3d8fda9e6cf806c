"""What is planned for a pipeline whose loads go through rings of stages in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Op, TileType, Value
from gridwork.lang.nvidia.hopper.groups import WARPGROUP_SIZE
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.plan.fetches import Fetch
from gridwork.lib.tiles.plan.graph import new_op
from gridwork.lib.tiles.plan.persistence import Cursor
from gridwork.lib.tiles.teams import Team

LEAST_STAGE_BYTES = 2048  # A smaller stage is not worth a barrier, or a fence, of its own.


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


def pipeline_op(name: str, pipeline: Pipeline, *types: Any, operands: Sequence[Value] = (), **attrs: Any) -> Op:
    return new_op(name, pipeline.marker, operands, types, pipeline=pipeline, scope=pipeline.team.scope, **attrs)
