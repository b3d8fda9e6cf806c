"""The scopes inside one warp: a thread, a group of lanes, and the warp."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Bool, Int, Operator
from gridwork.core.target import LANE_SCOPES, WARP_SIZE
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import Scalar
from gridwork.lang.python.compile_time import why_not_static
from gridwork.lang.tensors.leaves import copy_of
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.synchronisation import note_uniform, read_lane, synchronise
from gridwork.lib.scopes import geometry
from gridwork.lib.scopes.base import Scope
from gridwork.lib.scopes.combining import across_lanes, vote_of


class Thread(Scope):
    """This thread alone, so that a function that takes a scope also serves one thread."""

    _name = _scope = "thread"
    _lanes = 1
    _has_whole_warps = _has_whole_blocks = False
    rank, size = 0, 1

    @property
    def index(self) -> Int:
        return geometry.at_most_a_grid(geometry.block_index()) * geometry.block_size() + thread_rank()

    @property
    def count(self) -> Int:
        return geometry.at_most_a_grid(geometry.block_count()) * geometry.block_size()

    def _note(self, **attrs: Any) -> None:
        """A thread makes its calls alone."""

    def _wait(self, needs_all: bool = False, is_sync: bool = False) -> None:
        """Nothing to do: a thread is always in step with itself."""

    def _combine(self, value: Any, op: Operator, commutes: bool) -> tuple[Any, Any, Any]:
        return False, value, value


class LaneGroup(Scope):
    """Threads of consecutive rank: 32 in a warp, on every device. A block's last warp or group may have fewer."""

    _name, _lanes = "warp", WARP_SIZE
    _has_whole_blocks = False

    def __init__(self, scope: str) -> None:
        self._scope, self._lanes = scope, LANE_SCOPES[scope]
        self._has_whole_warps = scope == "warp"

    @in_cpython
    def split(self, lanes: int) -> LaneGroup:
        """This thread's group of `lanes` neighbours. Groups need not make the same calls as each other."""
        if isinstance(lanes, Scalar):
            raise ValueError(f"`split` needs a size known while compiling, but this one {why_not_static(lanes)}")
        if isinstance(lanes, bool) or lanes not in _GROUPS or lanes > self._lanes:
            raise ValueError(f"`{self}.split` takes a power of two up to {self._lanes}, not {lanes!r}.")
        return _GROUPS[lanes]

    @property
    def rank(self) -> Int:
        return thread_rank() % self._lanes

    @property
    def size(self) -> Int:
        return geometry.size_of_group(self._lanes)

    @property
    def index(self) -> Int:
        return geometry.block_index() * geometry.groups_in_block(self._lanes) + thread_rank() // self._lanes

    @property
    def count(self) -> Int:
        return geometry.block_count() * geometry.groups_in_block(self._lanes)

    def _wait(self, needs_all: bool = False, is_sync: bool = False) -> None:
        synchronise(self._scope)

    def _combine(self, value: Any, op: Operator, commutes: bool) -> tuple[Any, Any, Any]:
        self._wait()
        return across_lanes(value, op, commutes, self._scope)

    def broadcast(self, value: Any, rank: Int = 0) -> Any:
        """The value of the thread of that rank. If it has returned, the caller's own."""
        assert 0 <= rank < self.size, f"The {self._scope} has no thread of rank {rank} to broadcast from"
        value = copy_of(value)  # A view is read before the barrier, as a number would have been.
        self.sync()
        return self._read(value, rank)

    def shuffle(self, value: Any, lane: Int) -> Any:
        """`value` as the thread of rank `lane` has it, which wraps round. From one that is absent, the caller's own."""
        return self._read(value, lane & (self._lanes - 1))

    def shuffle_up(self, value: Any, delta: Int) -> Any:
        """`value` as the thread `delta` ranks lower has it. If there is none, the caller's own."""
        return self._read_or_keep(value, self.rank - delta)

    def shuffle_down(self, value: Any, delta: Int) -> Any:
        """`value` as the thread `delta` ranks higher has it. If there is none, the caller's own."""
        return self._read_or_keep(value, self.rank + delta)

    def shuffle_xor(self, value: Any, mask: Int) -> Any:
        """`value` as the thread of rank `rank ^ mask` has it. If there is none, the caller's own."""
        return self._read_or_keep(value, self.rank ^ mask)

    def _read_or_keep(self, value: Any, rank: Int) -> Any:
        return self._read(value, rank if rank // self._lanes == 0 else self.rank)

    def _read(self, value: Any, rank: Int) -> Any:
        lane = rank if self._has_whole_warps else geometry.lane() - self.rank + rank
        self._note(waits=True)
        return read_lane(value, lane, self._scope, may_be_absent=True)

    def ballot(self, flag: Bool) -> Int:
        """A `u32` whose bit i is set if the thread of rank i is running and its `flag` is true."""
        self._note(waits=True)
        return note_uniform(self._scope, vote_of(flag, self._scope))

    def __repr__(self) -> str:
        return "gw.warp" if self._has_whole_warps else f"gw.warp.split({self._lanes})"


_GROUPS = {lanes: LaneGroup(scope) for scope, lanes in LANE_SCOPES.items()}
thread, warp = Thread(), _GROUPS[WARP_SIZE]
