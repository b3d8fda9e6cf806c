"""The barriers for a range of a block's warps, and for a range of the grid's blocks.

Each member holds up a sign that names the range and the call. The lowest that has not ended takes them all down.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import u32, u64
from gridwork.core.errors import BarrierError
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import SessionVar, active
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import local, workspace
from gridwork.lang.threads import atomics
from gridwork.lang.threads.hooks import at_exit, at_start
from gridwork.lang.threads.synchronisation import need_residency, require, synchronise, vote
from gridwork.lib.scopes import geometry
from gridwork.lib.scopes.barriers import FIELD_BITS, MOST_WARPS, is_last_out, shared_zeros, while_block_waits

SKIPPED = "Some of the scope's threads returned or went round this call, so their share of this work would be skipped"
_ELSEWHERE = "Some members of this part are at another call. All of them must make the same calls, in the same order"
_CALLS = 1 << 16  # Numbers for calls go round after this many.
_SPINS_BETWEEN_CHECKS = 1024

_calls_so_far = SessionVar(int)


class Meeting(NamedTuple):
    start: Any
    stop: Any
    needs_all: bool
    is_sync: bool  # Members may come to a plain barrier from different lines.


class _Signs(NamedTuple):
    """A word for each warp or block. An empty range stands for the others' business, which its call's number gives."""

    words: Any
    me: Any
    bits: int  # Of each end of a range.
    waits: Any  # The parity of how often this thread has waited for the whole block, or the whole grid.

    @property
    def gone(self) -> Any:
        return self.words.dtype(1 << self.words.dtype.bits - 1)

    @property
    def releasing(self) -> Any:
        """What a leader shows from when it starts to take signs down until it next waits."""
        return self.sign(1, 0, 0)

    def waiting_for_all(self) -> Any:
        """What one shows from when it comes to the whole block's or grid's next barrier."""
        return self.sign(1, 0, 1 + int(self.waits[0]))

    def sign(self, start: Int, stop: Int, call: Any) -> Any:
        return self.words.dtype((call << self.bits | start) << self.bits | stop)

    def range_of(self, sign: Any) -> Any:
        return sign & (1 << 2 * self.bits) - 1

    def meet(self, meeting: Meeting, scope: Any) -> None:
        """Wait for the part's other members. One warp of each makes the call, and its lanes share the signs out."""
        (start, stop, needs_all, is_sync), (words, me) = meeting, self[:2]
        sign, running = self.sign(start, stop, 0 if is_sync else _new_call()), vote(True)
        lane, lanes = (running & (1 << geometry.lane()) - 1).bit_count(), running.bit_count()
        if vote(lane == 0 and self._must_lead(sign, start, stop)):
            mine, spins = range(me + 1 + lane, stop, lanes), u32(0)
            while True:
                present = same = gone = 0
                for other in unroll(mine, by=4):
                    seen = atomics.load(words, other)
                    present += self.range_of(seen) == self.range_of(sign)
                    same, gone = same + (seen == sign), gone + (seen == self.gone)
                if not vote(present + gone < len(mine)):
                    break
                spins += 1
                if _is_due(spins) and vote(lane == 0 and self._is_deadlocked(sign, start, stop)):
                    break
            require(same + gone == len(mine), _ELSEWHERE, error=BarrierError)
            if needs_all:
                require((me == start) & (gone == 0), SKIPPED)
            if lane == 0:
                atomics.store(words, me, self.releasing)
            atomics.fence(scope)
            synchronise("warp")
            atomics.fence(scope)
            for other in mine:
                if present + gone == len(mine) or self.range_of(atomics.load(words, other)) == self.range_of(sign):
                    atomics.and_(words, other, self.gone)

    def _must_lead(self, sign: Any, start: Int, stop: Int) -> Bool:
        """Hold up the sign until it is taken down, or until every lower member is seen to have ended."""
        (words, me), lowest, spins = self[:2], start, u32(0)
        atomics.store(words, me, sign, order="release")
        if lowest == me:
            return True
        while atomics.load(words, me, order="acquire"):
            if lowest == me:
                return True
            lowest += atomics.load(words, lowest, order="acquire") == self.gone
            spins += 1
            if _is_due(spins) and self._is_deadlocked(sign, start, stop):
                require(False, _ELSEWHERE, error=BarrierError)
                atomics.store(words, me, 0)
        return False

    def _is_deadlocked(self, sign: Any, start: Int, stop: Int) -> Bool:
        """Whether another member waits for this one at some other barrier."""
        words, me = self[:2]
        for other in unroll(range(start, stop), by=1):
            seen = atomics.load(words, other, order="acquire")
            first, last = divmod(int(self.range_of(seen)), 1 << self.bits)
            if seen == self.waiting_for_all() or (first <= me < last and (first, last) != (start, stop)):
                # Either sign may be about to come down, but then some leader shows that.
                is_lasting = True
                for holder, shown in ((other, seen), (me, sign)):
                    for any_leader in unroll(range(len(words)), by=1):
                        is_lasting &= atomics.load(words, any_leader, order="acquire") != self.releasing
                    is_lasting &= atomics.load(words, holder, order="acquire") == shown
                return is_lasting
        return False

    def show_waiting_for_all(self) -> None:
        atomics.store(self.words, self.me, self.waiting_for_all())
        self.waits[0] ^= 1

    def leave(self, counters: Tensor, index: Int, threads: Int) -> None:
        if is_last_out(counters, index, threads):
            atomics.store(self.words, self.me, self.gone, order="release")


@in_cpython
def _new_call() -> int:
    _calls_so_far.set(number := _calls_so_far.get() % _CALLS + 1)
    return number


@in_cpython
def watches_for_deadlock() -> bool:
    """Whether a wait must look out for deadlock. The checker and emulated warps find it by themselves."""
    return not (active().target.interpreted or active().target.emulates_warps)


def _is_due(spins: Int) -> Bool:
    return watches_for_deadlock() and spins % _SPINS_BETWEEN_CHECKS == 0


def _new_parity() -> Any:
    parity = local(u32, 1).unchecked()
    parity[0] = 0
    return parity


def signs_of_blocks() -> _Signs:
    signs = _Signs(
        workspace(u64, geometry.block_count()).unchecked(), geometry.block_index(), FIELD_BITS, _new_parity()
    )
    at_exit(signs.leave, shared_zeros(1), 0, geometry.block_size())
    return signs


def signs_of_warps() -> _Signs:
    signs = _Signs(shared_zeros(MOST_WARPS), geometry.warp_in_block(), MOST_WARPS.bit_length(), _new_parity())
    at_exit(signs.leave, shared_zeros(MOST_WARPS), signs.me, geometry.size_of_group(WARP_SIZE))
    return signs


def wait_for_blocks(meeting: Meeting) -> None:
    need_residency()
    signs = at_start(signs_of_blocks)
    while_block_waits(lambda: signs.meet(meeting, None), whole_warp=True)


def wait_for_warps(meeting: Meeting, block: Any) -> None:
    signs = at_start(signs_of_warps)
    synchronise("warp")
    signs.meet(meeting, block)
    synchronise("warp")


def has_ended(warp: Int) -> Bool:
    """Whether a warp has ended. Between two waits for a range of warps, all of them see the same answer."""
    signs = at_start(signs_of_warps)
    return atomics.load(signs.words, warp) == signs.gone
