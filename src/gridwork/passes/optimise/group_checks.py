"""Tests the checks of neighbouring accesses at once, and branches to a copy of the code that has none.

On a GPU each checked access costs a predicate, a zero for its result and a note of the fault. `hoist_checks` removes
those that follow a loop's counter. These follow data, as the corners of an interpolation do.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

from gridwork.core.dtypes import bool_
from gridwork.ir.builder import Builder, clone
from gridwork.ir.nodes import Function, Op, Region, Value, constant, made_in, walk
from gridwork.ir.ops import can_fail, is_collective, is_predicated, is_pure, predicate_of
from gridwork.passes.analyses.conditions import conjuncts
from gridwork.passes.analyses.launch_facts import is_access

_FEWEST_ACCESSES = 3  # The branch costs about what two checks do.
_LONGEST = 400  # Operations that are copied for one group.
_MOST_EXITS = 32  # In a kernel. Each has its own copy of the code that reports a fault.
_MOST_COPIED = 4000  # In a kernel. Beyond this, the copies cost more compile time than the checks cost to run.


def group_checks(function: Function) -> None:
    _Grouper(function).region(function.body)


def end_threads_at_checks(function: Function) -> bool:
    """A loop with no count ends a thread that has failed. If it does so at once, later code can rely on a check."""
    loops = [op for op in function.body.walk() if op.name == "loop" and _may_end_at_once(op)]
    counts = itertools.accumulate(sum(map(can_fail, loop.body.walk())) for loop in loops)
    loops = [loop for loop, count in zip(loops, counts, strict=True) if count <= _MOST_EXITS]
    for region in [inner for op in walk(loops) for inner in op.regions]:
        for part in _take_parts(region):
            _emit_exit(part, Builder(region)) if any(map(can_fail, part)) else region.ops.extend(part)
    return bool(loops)


def _may_end_at_once(loop: Op) -> bool:
    """A counted loop inside would lose the checks that can be hoisted, and the loads that can overlap."""
    ops = list(loop.body.walk())
    is_own = not any(op.name in ("for", "loop") or is_collective(op) or "order" in op.attrs for op in ops)
    return is_own and any(op.name == "faulted" and "is_whole" not in op.attrs for op in ops) and any(map(can_fail, ops))


def _uses(ops: Iterable[Op]) -> Counter[Value]:
    return Counter(value for op in ops for value in op.operands)


def _is_plain(op: Op) -> bool:
    return is_pure(op) or is_access(op) or op.name == "require"


class _Grouper:
    def __init__(self, function: Function) -> None:
        self.room, self.uses = _MOST_COPIED, _uses(function.body.walk())

    def region(self, region: Region) -> None:
        for op in region.ops:  # Inner loops have the first claim on the room. One that is rarely run has none.
            for inner in op.regions[: 1 if "shortcut" in op.attrs else None]:
                self.region(inner)
        builder = Builder(region)
        for part in _take_parts(region):
            checked = [op for op in filter(_is_plain, part) if is_predicated(op) and predicate_of(op).constant is None]
            if len(checked) < _FEWEST_ACCESSES or not any(map(can_fail, checked)) or len(part) > self.room:
                region.ops += part
            else:
                self.room -= len(part)
                _emit_both(part, builder, {value for value, count in _uses(part).items() if count == self.uses[value]})


def _take_parts(region: Region) -> list[list[Op]]:
    """Empty the region. Give its groups of plain operations, and the stretches of others between them."""
    stretches, region.ops = itertools.groupby(region.ops, _is_plain), []
    return [part for is_plain, ops in stretches for part in (_groups(list(ops)) if is_plain else [list(ops)])]


def _groups(ops: list[Op]) -> list[list[Op]]:
    """Cut before each check that needs what a group's own accesses read."""
    groups, late, has_begun = [list[Op]()], set[Value](), False
    for op in ops:
        is_too_long = len(groups[-1]) >= _LONGEST and "run" not in op.attrs  # A wide load stays whole.
        if is_too_long or (is_predicated(op) and predicate_of(op) in late):
            groups.append([])
            late, has_begun = set(), False
        has_begun = has_begun or can_fail(op)
        if has_begun and (not is_pure(op) or not late.isdisjoint(op.operands)):
            late.update(op.results)
        groups[-1].append(op)
    return groups


def _begin(ops: list[Op], builder: Builder, also: set[Value]) -> tuple[Value, list[Op]]:
    """Emit what must run before a group's checks are known, and `also`. Give whether they all pass, and the rest."""
    first = next(at for at, op in enumerate(ops) if can_fail(op))
    needed, early = {*_checks(ops), *also}, set[Op]()
    for at, op in reversed(list(enumerate(ops))):
        if (at < first and not is_pure(op)) or not needed.isdisjoint(op.results):
            early.add(op)
            needed.update(op.operands)
    builder.region.ops += [op for op in ops if op in early]
    passes = functools.reduce(functools.partial(builder.pure, "and"), _checks(ops), constant(True, bool_))
    return passes, [op for op in ops if op not in early]


def _checks(ops: list[Op]) -> dict[Value, None]:
    return dict.fromkeys(part for op in ops if can_fail(op) for part in conjuncts(predicate_of(op)))


def _emit_exit(ops: list[Op], builder: Builder) -> None:
    passes, rest = _begin(ops, builder, {predicate_of(op) for op in ops if can_fail(op)})
    failing = Builder(builder.append(Op("if", [passes], regions=2, is_likely=True)).regions[1])
    for op in filter(can_fail, rest):
        failing.append(Op("require", [predicate_of(op)], site=op.attrs["site"]), op.location)
    failing.append(Op("exit", has_failed=True))
    builder.region.ops += rest


def _emit_both(ops: list[Op], builder: Builder, private: set[Value]) -> None:
    """`private` has the values that only these operations use."""
    late, checks = set[Value](), _checks(ops)
    for op in itertools.dropwhile(lambda op: not can_fail(op), ops):
        if not is_pure(op) or not late.isdisjoint(op.operands):
            late.update(op.results)
    passes, rest = _begin(ops, builder, made_in(ops) - late - private)
    block, choice = Op("block", regions=1), Op("if", [passes], regions=2, shortcut=True, is_likely=True)
    block.body.ops = [choice, Op("unreachable")]
    block.results = [result for op in rest for result in op.results if result not in private]
    for arm, proved in zip(choice.regions, (checks, ()), strict=True):
        mapping: dict[Any, Any] = dict.fromkeys(proved, constant(True, bool_))
        arm.ops = [clone(op, mapping) for op in rest]
        for op, copy in zip(rest, arm.ops, strict=True):
            for result, same in zip(op.results, copy.results, strict=True):
                same.bounds = result.bounds
            if proved and is_predicated(op) and (parts := {*conjuncts(predicate_of(op))}) and parts <= checks.keys():
                copy.operands[0] = constant(True, bool_)
            if "run" in op.attrs:
                copy.attrs["run"] = (op.attrs["run"][0], bool(proved)), op.attrs["run"][1]
        Builder(arm).jump("leave", block, [mapping[result] for result in block.results])
    for result in block.results:
        result.op = block
    builder.append(block)
