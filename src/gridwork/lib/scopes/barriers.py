"""The grid's barrier, which hardware lacks.

A thread that has ended counts as arrived, so the last of each block says so on its way out.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import u32, u64
from gridwork.core.target import MAX_THREADS_PER_BLOCK, WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.tensors.allocation import shared, workspace
from gridwork.lang.threads import atomics
from gridwork.lang.threads.hooks import at_exit, at_start
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.synchronisation import may_have_returned, must_wait, need_residency, synchronise, vote
from gridwork.lib.scopes import geometry

MOST_WARPS = MAX_THREADS_PER_BLOCK // WARP_SIZE
FIELD_BITS = 16  # More blocks than this counts are never resident.
_DEPARTED = 1 << 3 * FIELD_BITS


def shared_zeros(count: int) -> Any:
    words = shared(u32, count).unchecked()
    for index in range(thread_rank(), count, geometry.block_size()):
        words[index] = 0
    synchronise("block")
    return words


def _elections() -> Any:
    return shared_zeros(1)


def while_block_waits(action: Any, whole_warp: bool = False) -> None:
    """One of the block's running threads, or its warp, does `action`, between two barriers."""
    held = at_start(_elections)
    if may_have_returned(or_failed=True):
        number = held[0]
        synchronise("block")
        is_chosen = geometry.is_first_running_lane() and atomics.compare_exchange(held, 0, number, number + 1) == number
    else:
        synchronise("block")
        is_chosen = thread_rank() == 0
    if vote(is_chosen) if whole_warp else is_chosen:
        action()
    synchronise("block")


def is_last_out(counters: Tensor, index: Int, threads: Int) -> Bool:
    return atomics.add(counters, index, 1, order="acq_rel") == threads - 1


class _Tally(NamedTuple):
    """One word counts the arrivals at three barriers in a row, and the blocks that have ended.

    A block that arrives takes back its mark from two barriers ago, which all have left. So nothing needs resetting, and
    a barrier is one addition and a spin on the same word.
    """

    word: Any
    state: Any  # In shared memory: how many barriers the block has passed, going 0, 1, 2, 3, 4, 2…; and threads ended.

    def mark(self, barrier: Any, ago: int) -> Any:
        return u64(barrier >= ago) << (barrier + (3 - ago)) % 3 * FIELD_BITS

    def arrive_and_wait(self) -> None:
        barrier = self.state[0]
        change = self.mark(barrier, 0) - self.mark(barrier, 2)
        # Starting from the addition's own answer keeps the block's reads from crowding out the others' additions.
        seen = atomics.add(self.word, 0, change, order="acq_rel") + change
        self.state[0] = barrier + 1 if barrier < 4 else 2
        shift, blocks = barrier % 3 * FIELD_BITS, u32(geometry.block_count())
        while u32(seen >> shift & 0xFFFF) + u32(seen // _DEPARTED) < blocks:
            need_residency()  # Here it tells a target that this spin is on other blocks alone.
            seen = atomics.load(self.word, 0, order="acquire")

    def depart(self) -> None:
        if is_last_out(self.state, 1, geometry.block_size()):
            passed = self.state[0]
            atomics.add(self.word, 0, _DEPARTED - self.mark(passed, 1) - self.mark(passed, 2), order="release")


def _open_tally() -> _Tally:
    tally = _Tally(workspace(u64, 1).unchecked(), shared_zeros(2))
    at_exit(_Tally.depart, tally)
    return tally


def wait_for_grid() -> None:
    need_residency()
    if must_wait("grid"):
        while_block_waits(at_start(_open_tally).arrive_and_wait)
