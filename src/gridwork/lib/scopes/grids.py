"""The grid, and a range of its blocks."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Int, Operator
from gridwork.lang.differentiable import is_a_barrier
from gridwork.lang.python.compile_time import target
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.synchronisation import (
    is_interpreted,
    may_have_returned,
    need_residency,
    require,
    synchronise,
)
from gridwork.lib.matmul.sources import is_shared
from gridwork.lib.scopes import barriers, geometry, parts
from gridwork.lib.scopes.base import Part, Scope
from gridwork.lib.scopes.blocks import block
from gridwork.lib.scopes.combining import across_blocks, total_of_grid
from gridwork.lib.scopes.warps import thread, warp

_INTO_SHARED = "Use `gw.block` to write to `gw.shared` memory. Several blocks cannot, since each has its own"


class _OfBlocks(Scope):
    _name = "grid"
    index, count = 0, 1

    @property
    def rank(self) -> Int:
        return geometry.at_most_a_grid(self._blocks[0]) * block.size + block.rank

    @property
    def size(self) -> Int:
        return geometry.at_most_a_grid(self._blocks[1]) * block.size

    def _combine(self, value: Any, op: Operator, commutes: bool) -> tuple[Any, Any, Any]:
        self._expect_member()
        index, blocks = self._blocks
        return across_blocks(value, op, commutes, index, blocks, self._wait)

    def _together(self, work: Any, written: Any, read: Any) -> None:
        if is_shared(written):
            require(self._blocks[1] <= 1, _INTO_SHARED)
        super()._together(work, written, read)

    @property
    def _holder(self) -> Scope:
        return block

    @property
    def _warp(self) -> Scope:
        return warp

    def _holds(self, unit: Scope) -> bool:
        return unit is block or Scope._holds(self, unit)

    def _index_of(self, unit: Scope) -> tuple[Any, Any]:
        if unit is block or unit is thread:
            return self._blocks if unit is block else (self.rank, self.size)
        (index, blocks), each = self._blocks, geometry.groups_in_block(unit._lanes)
        return index * each + thread_rank() // unit._lanes, blocks * each

    def _share(self, first: Int, end: Int, unit: Scope | None = None) -> Any:
        if (unit is not None and unit is not thread) or target.kind != "cpu":
            return Scope._share(self, first, end, unit)
        # A core runs one warp at a time, and its caches want that warp to go through one stretch of memory.
        per_thread = (max(end - first, 0) + self.size - 1) // max(self.size, 1)
        begin = first + (self.rank - warp.rank) * per_thread
        return range(begin + warp.rank, min(begin + warp.size * per_thread, end), warp.size)


class Grid(_OfBlocks):
    """All threads of the launch. A kernel that waits at this scope has all of its blocks running at once."""

    _scope = "grid"

    def blocks(self, start: Int, stop: Int) -> Blocks:
        """The blocks whose `gw.block.index` is in `range(start, stop)`."""
        return Blocks(start, stop)

    @property
    def _blocks(self) -> tuple[Any, Any]:
        return block.index, block.count

    def _combine(self, value: Any, op: Operator, commutes: bool) -> tuple[Any, Any, Any]:
        if not commutes:
            return _OfBlocks._combine(self, value, op, False)
        if may_have_returned():  # Only totals are asked for with `commutes`.
            return False, value, _OfBlocks._combine(self, value, op, True)[2]
        return False, value, total_of_grid(value, op, self._wait)

    @is_a_barrier
    def _wait(self, needs_all: bool = False, is_sync: bool = False) -> None:
        if is_interpreted():  # The checker's own is quicker, and can say what went wrong.
            need_residency()
            synchronise("grid")
        else:
            barriers.wait_for_grid()


class Blocks(Part, _OfBlocks):
    _units, _scope = "blocks", "block"

    def _my_unit(self) -> Int:
        return block.index

    def _unit_count(self) -> Int:
        return block.count

    @property
    def _blocks(self) -> tuple[Any, Any]:
        return block.index - self._start, max(self._stop - self._start, 0)

    @is_a_barrier
    def _wait(self, needs_all: bool = False, is_sync: bool = False) -> None:
        parts.wait_for_blocks(parts.Meeting(self._start, self._stop, needs_all, is_sync))


grid = Grid()
