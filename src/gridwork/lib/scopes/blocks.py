"""The block, and a range of its warps."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Bool, Int, Operator
from gridwork.core.target import WARP_SIZE
from gridwork.lang.differentiable import is_a_barrier
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.synchronisation import synchronise
from gridwork.lib.scopes import geometry, parts
from gridwork.lib.scopes.base import Part, Scope
from gridwork.lib.scopes.combining import across_block, across_warps
from gridwork.lib.scopes.warps import warp


class _InBlock(Scope):
    _name = "block"

    @property
    def index(self) -> Int:
        return geometry.block_index()

    @property
    def count(self) -> Int:
        return geometry.block_count()

    @property
    def _warp(self) -> Scope:
        return warp


class Block(_InBlock):
    """The threads of this block."""

    _scope = "block"

    def warps(self, start: Int, stop: Int) -> Warps:
        """The block's warps in `range(start, stop)`."""
        return Warps(start, stop)

    def _crew(self, warps: int) -> Crew:
        return Crew(0, warps)

    @property
    def rank(self) -> Int:
        return thread_rank()

    @property
    def size(self) -> Int:
        return geometry.block_size()

    def _wait(self, needs_all: bool = False, is_sync: bool = False) -> None:
        synchronise("block")

    def _combine(self, value: Any, op: Operator, commutes: bool) -> tuple[Any, Any, Any]:
        return across_block(value, op, commutes)


class Warps(Part, _InBlock):
    _units, _scope = "warps", "warp"
    _has_whole_blocks = False

    def _my_unit(self) -> Int:
        return geometry.warp_in_block()

    def _unit_count(self) -> Int:
        return geometry.groups_in_block(WARP_SIZE)

    @property
    def rank(self) -> Int:
        return thread_rank() - self._start * WARP_SIZE

    @property
    def size(self) -> Int:
        return max(min(self._stop * WARP_SIZE, geometry.block_size()) - self._start * WARP_SIZE, 0)

    @is_a_barrier
    def _wait(self, needs_all: bool = False, is_sync: bool = False) -> None:
        parts.wait_for_warps(parts.Meeting(self._start, self._stop, needs_all, is_sync), block)

    def _combine(self, value: Any, op: Operator, commutes: bool) -> tuple[Any, Any, Any]:
        self._expect_member()
        return across_warps(value, op, commutes, self._start, self._stop, self._wait)


class Crew(Warps):
    """A block's first warps, in code that the others go round. It holds tiles as if it were the whole block."""

    _is_crew = True

    @property
    def _is_member(self) -> Bool:
        return True


block = Block()
