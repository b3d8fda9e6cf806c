"""Combines one value from each thread of a scope, in rank order. Threads that have returned add nothing.

Each function gives `(has_before, before, total)`: the combination of the values before this thread's, if there are
any, and of all of them. The compiler drops whichever the caller does not use.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gridwork.core.aliases import Bool, Int, Number, Operator
from gridwork.core.dtypes import i64, u32
from gridwork.core.target import LANE_SCOPES, WARP_SIZE
from gridwork.lang.differentiable import at_most_turns
from gridwork.lang.math.integers import ctz
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared, workspace
from gridwork.lang.tensors.leaves import leaves_of, with_leaves
from gridwork.lang.threads import atomics
from gridwork.lang.threads.hooks import at_start
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.synchronisation import may_have_returned, read_lane, synchronise, type_of_number, vote
from gridwork.lib.scopes import geometry
from gridwork.lib.scopes.barriers import MOST_WARPS
from gridwork.lib.scopes.parts import has_ended


def vote_of(flag: Bool, scope: str) -> Int:
    """The ballot of `flag`, with a bit for each rank in `scope`."""
    return _by_rank(vote(flag, scope), LANE_SCOPES[scope])


def _by_rank(bits: Int, lanes: int) -> Int:
    return bits if lanes == WARP_SIZE else bits >> (geometry.lane() & -lanes) & (1 << lanes) - 1


def across_lanes(value: Any, op: Operator, commutes: bool = False, scope: str = "warp") -> tuple[Any, Any, Any]:
    lanes, lane, present = LANE_SCOPES[scope], geometry.lane(), vote(True, scope)
    has_before, before, total = False, value, value
    if not _by_rank(~present, lanes):
        # After each step, `total` covers an aligned group of lanes twice as wide.
        for distance in (1, 2, 4, 8, 16)[: lanes.bit_length() - 1]:
            other, is_upper = read_lane(total, lane ^ distance, scope, is_whole=True), lane & distance != 0
            before = select(is_upper, select(has_before, op(other, before), other), before)
            has_before = has_before | is_upper
            total = op(total, other) if commutes else op(select(is_upper, other, total), select(is_upper, total, other))
        return has_before, before, total
    # A lane that is gone cannot pass anything on, so each of the rest is heard in turn.
    first, running = lane & -lanes if lanes < WARP_SIZE else 0, _by_rank(present, lanes)
    total = read_lane(value, first + ctz(running), scope)
    while running := running & (running - 1):
        at_most_turns(WARP_SIZE)
        if lane == first + ctz(running):
            has_before, before = True, total
        total = op(total, read_lane(value, first + ctz(running), scope))
    return has_before, before, total


def across_block(value: Any, op: Operator, commutes: bool = False) -> tuple[Any, Any, Any]:
    in_warp, totals = across_lanes(value, op, commutes), Mailboxes(value, shared, MOST_WARPS)
    warp, is_leader = geometry.warp_in_block(), geometry.is_first_running_lane()
    synchronise("block")  # The last round's readers have finished.
    if is_leader:
        totals.put(warp, in_warp[2])
    if may_have_returned():
        return _with_other_warps(in_warp, totals, _running_warps(warp, is_leader), op)
    synchronise("block")
    has_before, before, total = False, in_warp[2], totals.get(0)
    for other in unroll(range(1, geometry.groups_in_block(WARP_SIZE)), by=1):
        has_before, before = has_before | (warp == other), select(warp == other, total, before)
        total = op(total, totals.get(other))
    return *_either_or_both(op, (has_before, before), in_warp[:2]), total


def across_warps(value: Any, op: Operator, commutes: bool, start: Int, stop: Int, wait: Any) -> tuple[Any, Any, Any]:
    in_warp, totals = across_lanes(value, op, commutes), Mailboxes(value, shared, MOST_WARPS)
    if geometry.is_first_running_lane():
        totals.put(geometry.warp_in_block(), in_warp[2])
    wait()
    present = u32(0)
    for warp in range(start, stop):
        present |= u32(not has_ended(warp)) << warp
    combined = _with_other_warps(in_warp, totals, present, op)
    wait()
    return combined


def _with_other_warps(in_warp: Any, totals: Mailboxes, present: Any, op: Operator) -> tuple[Any, Any, Any]:
    has_before, before, total = False, in_warp[2], totals.get(ctz(present))
    while present := present & (present - 1):
        at_most_turns(MOST_WARPS)
        if geometry.warp_in_block() == ctz(present):
            has_before, before = True, total
        total = op(total, totals.get(ctz(present)))
    return *_either_or_both(op, (has_before, before), in_warp[:2]), total


def _either_or_both(op: Operator, first: Any, second: Any) -> tuple[Any, Any]:
    """`op` on pairs of (whether there is a value, the value)."""
    return first[0] | second[0], select(second[0], select(first[0], op(first[1], second[1]), second[1]), first[1])


def across_blocks(value: Any, op: Operator, commutes: bool, index: Int, blocks: Int, wait: Any) -> tuple[Any, Any, Any]:
    """Combine over the scope's `blocks`, among which this one has that `index`."""
    in_block, before_in_block, of_block = across_block(value, op, commutes)
    me, nothing = geometry.block_index(), (False, of_block)
    totals = Mailboxes(nothing, workspace, geometry.block_count())
    if not in_block:
        totals.put(me, (True, of_block))
    wait()
    # One warp does this for its block, so that all of the block's threads get the same bits.
    answers = Mailboxes((nothing, nothing), shared, 1)
    if vote(not in_block):
        running = vote(True)
        each = (blocks + running.bit_count() - 1) // running.bit_count()
        first = me - index + each * (running & (1 << geometry.lane()) - 1).bit_count()
        before = total = nothing
        for other in unroll(range(first, min(first + each, me - index + blocks)), by=4):
            total = _either_or_both(op, total, totals.get(other))
            before = select(other < me, total, before)
        found = [across_lanes(part, lambda a, b: _either_or_both(op, a, b))[2] for part in (before, total)]
        if not in_block:
            answers.put(0, tuple(found))
    wait()
    if not in_block:
        totals.put(me, nothing)  # In case the block returns before the next round.
    before, (_, total) = answers.get(0)
    return *_either_or_both(op, before, (in_block, before_in_block)), total


def _round_counter() -> Any:
    counter = shared(i64, 1).unchecked()
    if thread_rank() == 0:
        counter[0] = 0
    synchronise("block")
    return counter


def total_of_grid(value: Any, op: Operator, wait: Any) -> Any:
    """The total alone, for an `op` that commutes, where no block lacks a thread. So all get the same bits.

    It takes one barrier, since rounds use two sets of mailboxes in turn. Each block's total bears the round's number,
    so that what a block left behind when it returned is not counted.
    """
    blocks, rounds = geometry.block_count(), at_start(_round_counter)
    number, of_block = rounds[0] + 1, across_block(value, op, True)[2]
    totals, first = Mailboxes((number, of_block), workspace, 2 * blocks), number % 2 * blocks
    if thread_rank() == 0:
        totals.put(first + geometry.block_index(), (number, of_block))
        rounds[0] = number
    wait()
    total = (False, of_block)
    for other in unroll(range(thread_rank(), blocks, geometry.block_size()), by=1):
        sent, part = totals.get(first + other)
        total = _either_or_both(op, total, (sent == number, part))
    return across_block(total, lambda a, b: _either_or_both(op, a, b), True)[2][1]


def _running_warps(warp: Int, is_leader: Bool) -> Any:
    """A bit for each warp with a thread here. It is also a barrier."""
    present = shared(u32, 1).unchecked()
    if is_leader:
        atomics.store(present, 0, 0)
    synchronise("block")
    if is_leader:
        atomics.or_(present, 0, 1 << warp)
    synchronise("block")
    return present[0]


class Mailboxes:
    """Memory for `count` values like `model`."""

    def __init__(self, model: Any, allocate: Any, count: Int) -> None:
        self.model = model
        self.columns = tuple([allocate(type_of_number(leaf), count).unchecked() for leaf in leaves_of(model)])

    def put(self, index: Int, value: Any) -> None:
        for column, leaf in zip(self.columns, leaves_of(value), strict=True):
            column[index] = leaf

    def get(self, index: Int) -> Any:
        return with_leaves(self.model, [column[index] for column in self.columns])


def least(a: Any, b: Any) -> Number:
    """The lesser of two. NaN wins, and -0.0 is less than 0.0, so the answer is the same in every order."""
    return np.minimum(a, b)


def greatest(a: Any, b: Any) -> Number:
    return np.maximum(a, b)
