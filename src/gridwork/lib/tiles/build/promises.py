"""What `matmul` knows about its operations on tiles, and the planner could not prove. Each becomes their attribute.

- `is_ordered`: the caller's barriers order them with the rest of the kernel, and their operands are the same in all
  threads. No two of them meet, and `finish_stores` comes before the last barrier.
- `clears_cache`: that barrier also clears each block's cache, as a grid's does. TMA writes past that cache.
- `is_in_place`: no copy is made in shared memory. Only products read a load, and their spare rows are dropped.
- `is_common`: all blocks of the cluster load the same.
- `by_warpgroups`: a product has the layout of `wgmma`, whichever instruction makes it. Other ordered ones use none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import SessionVar, active
from gridwork.ir.nodes import walk
from gridwork.lang.nvidia.hopper.groups import warp_number
from gridwork.lang.threads.hooks import at_start
from gridwork.lib.tiles.teams import only_if

promises = SessionVar[dict[str, bool]](dict)


@in_cpython
def promising(work: Callable[[], Any], **flags: bool) -> Any:
    """Call `work`, with these promises as well as those that hold already."""
    with promises.holding(promises.get() | {name: True for name, flag in flags.items() if flag}):
        return call(work)


@in_cpython
def in_a_crew(crew: Any, work: Callable[[], Any]) -> None:
    """Call `work` in the block's first threads, which are the crew's. The others may be given its loads to start."""
    ops, crew = active().builder.region.ops, type(crew)(0, crew._stop)  # The kernel's own object ends with its branch.
    only_if(is_member := at_start(warp_number) < crew._stop, lambda: call(work))
    next(op for op in walk(ops) if op.name == "if" and op.operands[0] is is_member.value).attrs["is_for_a_crew"] = crew


@in_cpython
def finish_stores(scope: Any) -> None:
    """Wait for the stores that this thread has handed to TMA."""
    active().emit("tile_flush", scope=scope, cursor=(active().frame, active().node))
