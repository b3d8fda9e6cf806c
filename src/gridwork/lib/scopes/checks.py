"""Run-time checks that a scope's threads make a call together, for the calls where the compiler cannot be sure."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import bool_, u32, u64
from gridwork.core.errors import BarrierError
from gridwork.core.target import LANE_SCOPES, MAX_THREADS_PER_BLOCK, WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import Session, active
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import SHARED, Function, Op, PointerType, Region, Value
from gridwork.lang.numbers.conversion import bitcast, cast
from gridwork.lang.python.compile_time import target
from gridwork.lang.tensors.allocation import local, shared, workspace
from gridwork.lang.tensors.storage import tested_address
from gridwork.lang.threads import atomics
from gridwork.lang.threads.hooks import at_exit, at_start, prologue, start_results
from gridwork.lang.threads.indices import block_dim, thread_rank
from gridwork.lang.threads.launch_bounds import assumed
from gridwork.lang.threads.synchronisation import fail, require, synchronise, vote
from gridwork.lib.scopes import geometry, parts
from gridwork.lib.scopes.barriers import MOST_WARPS, is_last_out, shared_zeros
from gridwork.lib.scopes.base import Scope
from gridwork.lib.scopes.blocks import block
from gridwork.lib.scopes.combining import vote_of
from gridwork.lib.scopes.grids import grid
from gridwork.lib.scopes.warps import warp
from gridwork.passes.analyses.convergence import Checks, find_checks, level_of
from gridwork.passes.analyses.uniformity import BLOCK, LEVELS

_APART = (
    "The threads of one {0} do not make this call together: some are at another call, or have gone round this one. "
    "Move it out of any `if` or loop on which they differ. A thread that has nothing more to do may `return` instead"
)
_BLOCKS_APART = "The grid's blocks are at different calls. Only `gw.grid.sync()` may be reached from different lines"
_UNLIKE = "The threads of one {0} give this call different arguments. They share its work, so all must give the same"
_MIXER = 0x9E3779B97F4A7C15


def add_checks() -> None:
    """Replace the active kernel's marks of collectives with the checks that they need, if any."""
    session = active()
    body, whole = session.function.body, Region()
    whole.params, whole.ops = body.params, [*prologue.get().ops, *body.ops]
    calls = [op for op in body.walk() if op.name == "collective"]
    if not calls:
        return
    function = Function(session.function.name, whole, session.function.block)
    checks = find_checks(function, session.argument_values)
    if checks and function.block is None and session.argument_values[2][0] % WARP_SIZE == 0:
        fewer = find_checks(function, session.argument_values, x_factor=WARP_SIZE)
        with session.builder.inside(Region()):
            checks = fewer if len(fewer) < len(checks) and assumed(block_dim.x % WARP_SIZE == 0) else checks
    _Inserter(session, checks).insert(calls)


class _Inserter:
    def __init__(self, session: Session, checks: Checks) -> None:
        self.session, self.checks = session, checks
        self.before: dict[Op, Region] = defaultdict(Region)
        self.turns: dict[Op, Any] = {}  # A count for each loop.
        # Threads that meet at different calls must wait in the same steps, so they all go from the smallest group up.
        used = {op.attrs["scope"] for op in checks.apart} | {"warp"}
        self.steps = [*sorted(used & LANE_SCOPES.keys(), key=LANE_SCOPES.__getitem__), "block"]

    def insert(self, calls: list[Op]) -> None:
        checks, body = self.checks, self.session.function.body
        for number, (op, skipped) in enumerate(checks.joins.items(), len(calls) + 1):
            if self.session.target.interpreted:
                self.before[op].ops.append(Op("join"))
            else:
                self._show_waiting(op, skipped, level_of(skipped))
                self._add(op, skipped, _expect_one_call, self._steps(skipped), number, ())
        for number, op in enumerate(calls, 1):
            self._check_call(op, number)
        for branch in checks.finishing_second if self.session.target.kind == "cpu" else ():
            # A warp's lanes take the arms in turn there.
            with self.session.builder.inside(self.before[branch]):
                branch.operands[0] = self.session.builder.negate(branch.operands[0])
            branch.regions.reverse()
        ops = list(body.walk())
        for region in [body, *(region for op in ops for region in op.regions)]:
            kept: list[Op] = []
            for op in region.ops:
                kept += self.before[op].ops if op in self.before else ()
                kept += [op] * (op.name not in ("collective", "uniform"))
            region.ops = kept
        for op in () if checks.has_absent_lanes else ops:
            op.attrs.pop("may_be_absent", None)

    def _check_call(self, op: Op, number: int) -> None:
        checks, scope = self.checks, op.attrs["scope"]
        if op.attrs.get("waits") or op in checks.counts:
            self._show_waiting(op, op, LEVELS[scope])
        if op in checks.apart and not self.session.target.interpreted:
            self._add(op, op, _expect_one_call, self._steps(op), number, self._turns(op), "is_sync" in op.attrs)
        elif op in checks.apart and level_of(op) == BLOCK and "is_sync" not in op.attrs:
            self._add(op, op, _expect_one_turn)
        if op in checks.blocks_apart:
            call_id = (0, ()) if "is_sync" in op.attrs else (number, self._turns(op))
            self._add(op, op, _expect_one_call_in_grid, *call_id)
        together = {"grid": grid, "block": block}.get(scope) or warp.split(LANE_SCOPES[scope])
        if op in checks.counts:
            self._add(op, op, _expect_all, together)
        if op in checks.operands:
            self._add(op, op, _expect_alike, together, op.operands)
        if op in checks.tallies:
            self._add(op, op, _tally, op.attrs.get("part", "grid"), op.attrs.get("bounds"))

    def _add(self, before: Op, blamed: Op, function: Any, *args: Any) -> Any:
        self.session.frame, self.session.node = blamed.attrs["cursor"]
        with self.session.builder.inside(self.before[before]):
            return call(function, *args)

    def _steps(self, op: Op) -> tuple[str, ...]:
        return tuple(scope for scope in self.steps if LEVELS[scope] >= level_of(op))

    def _turns(self, op: Op) -> tuple[Any, ...]:
        for loop in self.checks.loops[op]:
            if loop not in self.turns:
                self.turns[loop] = self._add(loop, op, _new_count)
                self._add(loop.body.ops[0], op, _count, self.turns[loop])
        return tuple(self.turns[loop] for loop in self.checks.loops[op])

    def _show_waiting(self, before: Op, blamed: Op, level: int) -> None:
        """Let a part that is waiting for this thread see that it will not come."""
        for signs, widest in ((parts.signs_of_warps, BLOCK), (parts.signs_of_blocks, LEVELS["grid"])):
            if signs in start_results.get() and level <= widest and parts.watches_for_deadlock():
                self._add(before, blamed, start_results.get()[signs].show_waiting_for_all)


def _new_count() -> Any:
    count = local(u32, 1).unchecked()
    count[0] = 0
    return count


def _count(count: Tensor) -> None:
    count[0] += 1


def _mixed(number: Any) -> Any:
    product = u64(number) * u64(_MIXER)
    return product ^ product >> 29


def _call_id(number: int, turns: Any) -> Any:
    """A number for one call in one turn of each loop around it."""
    call_id = u32(number)
    for turn in turns:
        call_id = call_id * 0x10001 + turn[0] * 0x9E3779B1
    return call_id


# Whether all are at one call.


def _expect_one_call(scopes: tuple[str, ...], number: int, turns: Any, is_sync: bool = False) -> None:
    """Fail unless all threads are at this call. Whole warps may reach a plain barrier in different iterations."""
    for scope in scopes:
        call_id = _call_id(number, () if is_sync and scope == "block" else turns)
        if _was_missed(scope) if target.kind == "cpu" and scope != "block" else _differs(scope, call_id):
            fail(BarrierError, _APART.format(scopes[-1]))


@in_cpython
def _expect_one_turn() -> None:
    """Have the interpreter check that all threads wait here in the same iteration."""
    active().emit("barrier", scope="block", in_one_turn=True)


def _differs(scope: str, call_id: Int) -> Bool:
    """True in at least one thread if they are at different calls. They meet at these barriers all the same."""
    threads = LANE_SCOPES.get(scope, MAX_THREADS_PER_BLOCK)
    words = at_start(_words(MAX_THREADS_PER_BLOCK // threads))
    words[thread_rank() // threads] = call_id
    synchronise(scope)
    seen = words[thread_rank() // threads]
    synchronise(scope)
    return seen != call_id


@in_cpython
@functools.cache
def _words(count: int) -> Any:
    return lambda: shared(u32, count).unchecked()


def _was_missed(scope: str) -> Bool:
    """Whether a call has been made without this lane. On the CPU, a warp's lanes do not wait for each other."""
    lanes, missed = LANE_SCOPES[scope], at_start(_missed_lanes)[LANE_SCOPES[scope].bit_length() - 1]
    so_far = missed[geometry.warp_in_block()]
    absent = u32((1 << lanes) - 1) << u32(geometry.lane() & -lanes) & ~vote(True)
    if absent & ~so_far:
        atomics.or_(missed, geometry.warp_in_block(), absent)
    return so_far >> geometry.lane() & 1 != 0


def _missed_lanes() -> Any:
    """A mask of the lanes that have missed a call, for each size of group and each warp."""
    missed = shared(u32, (WARP_SIZE.bit_length(), MOST_WARPS)).unchecked()
    missed[:, geometry.warp_in_block()] = 0
    return missed


def _expect_one_call_in_grid(number: int, turns: Any) -> None:
    word, call_id = at_start(_word_of_grid), _call_id(number, turns)
    if geometry.is_first_running_lane():
        atomics.store(word, 0, call_id)
    grid._wait()
    seen = atomics.load(word, 0)
    grid._wait()
    if seen != call_id:
        fail(BarrierError, _BLOCKS_APART)


def _word_of_grid() -> Any:
    return workspace(u32, 1).unchecked()


# Whether all are there to take their shares of one piece of work.


def _expect_all(scope: Scope) -> None:
    if (vote_of(True, scope._scope).bit_count() if scope._lanes else scope.sum(1)) != scope.size:
        fail(ValueError, parts.SKIPPED)


def _expect_alike(scope: Scope, operands: Any) -> None:
    digest = _digest(operands, scope._scope == "grid")
    least, complement = scope.min((digest, ~digest))
    if least != ~complement:
        fail(ValueError, _UNLIKE.format(scope._scope))


@in_cpython
def _digest(operands: list[Value], spans_blocks: bool) -> Any:
    digest = cast(u64, 0)
    for value in operands:
        number = tested_address(value) if isinstance(value.type, PointerType) else scalar(value)
        if value.type is SHARED and spans_blocks:  # Each block's may start somewhere else.
            number -= tested_address(at_start(_words(1))._storage.address.value)
        bits = number if number.dtype is bool_ else bitcast(number, number.dtype.unsigned)
        digest = call(_mixed, digest + cast(u64, bits))
    return digest


def _tally(whole: str, bounds: Any) -> None:
    """Check with no waiting that all make this call. Each adds a number for its rank, and takes away the next's.

    The sum over all threads, which the last to end sees, is 0 only if each made the call as often as the others.
    """
    scope = grid if bounds is None else grid.blocks(*bounds) if whole == "grid" else block.warps(*bounds)
    balance, following = at_start(lambda: _open_balance(whole == "grid")), (scope.rank + 1) % max(scope.size, 1)
    balance[0] += u32(_mixed(grid.rank + 1)) - u32(_mixed(grid.rank + 1 - scope.rank + following))


def _open_balance(in_grid: bool) -> Any:
    balance = _new_count()
    at_exit(_close_balance, balance, shared_zeros(2), workspace(u32, 2).unchecked() if in_grid else None)
    return balance


def _close_balance(balance: Tensor, of_block: Any, of_grid: Any) -> None:
    if balance[0]:
        atomics.add(of_block, 0, balance[0])
    if is_last_out(of_block, 1, geometry.block_size()):
        total = atomics.load(of_block, 0)
        if of_grid is not None:
            atomics.add(of_grid, 0, total)
            total = atomics.load(of_grid, 0) if is_last_out(of_grid, 1, geometry.block_count()) else u32(0)
        require(total == 0, parts.SKIPPED)
