"""For a CPU: loops in which each thread goes along a row of its own, where each step would be a gather.

Such a loop is unrolled, so that the target can move a line of each row at once and transpose them. A row that an outer
loop reads again and again is copied to local memory, which keeps the lanes' elements side by side.
"""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import bool_, i32, i64
from gridwork.core.target import CPU_LINE_BYTES
from gridwork.ir.builder import Builder, clone
from gridwork.ir.nodes import GLOBAL, LOCAL, Function, Op, Region, Value, constant
from gridwork.ir.ops import is_pure, only_computes
from gridwork.passes.analyses.addresses import Indices
from gridwork.passes.analyses.lane_axis import LONGEST_STEP
from gridwork.passes.analyses.launch_facts import LaunchFacts
from gridwork.passes.analyses.uniformity import WARP, Uniformity
from gridwork.passes.optimise.read_only import mark_if_read_only
from gridwork.passes.optimise.unrolling import unroll_in_steps

_SHORT_LINE = 16  # Bytes.
_MOST_STEPS, _LEAST_STEPS = 16, 4
_LARGEST_UNROLLED = 400  # Operations.
_MOST_KEPT, _MOST_ROWS_KEPT = 4096, 3  # Bytes of a row, and rows of a loop.
_MOST_LOOPS = 12  # Each adds some hundredths of a second to the compile.
_TRUE, _ZERO = constant(True, bool_), constant(0, i64)


def follow_own_rows(function: Function, facts: LaunchFacts) -> bool:
    found = list[tuple[Op, list[Op], Region]]()
    _find_inner_loops(function.body, [], found)
    if not found:
        return False
    rows = _Rows(function)
    found = [item for item in found if rows.accesses_of(item[0])][:_MOST_LOOPS]
    loops = [next(iter(outer), loop) for loop, outer, _ in found]
    changing = [op for loop in loops if not _only_reads(loop) for op in loop.body.walk() if op.name == "load"]
    if changing:
        mark_if_read_only(function, facts, changing)
    for loop, outer, region in found:
        accesses, at = rows.accesses_of(loop), region.ops.index(loop)
        builder = Builder(Region())
        if not _keep_rows(function, builder, loop, outer, accesses, rows.uniformity):
            _unroll(builder, loop, accesses)
        region.ops[at : at + 1] = builder.region.ops
    return bool(found)


def _find_inner_loops(region: Region, outer: list[Op], found: list[tuple[Op, list[Op], Region]]) -> None:
    """Add each that steps by 1 and takes every step, with the loops around it and its region."""
    for op in region.ops:
        is_plain = op.name == "for" and op.operands[2].constant == 1 and "unroll" not in op.attrs
        if is_plain and op.body.ops[-1].name == "repeat" and all(map(only_computes, _branches(op))):
            found.append((op, outer, region))
        for inner in op.regions:
            _find_inner_loops(inner, [*outer, op] if op.name in ("for", "loop") else outer, found)


def _branches(loop: Op) -> list[Op]:
    return [op for op in loop.body.ops if op.regions]


class _AlongLanes(Uniformity):
    """A CPU makes one access for each run of lanes that share their other indices, so those are as good as uniform."""

    def __init__(self, function: Function) -> None:
        self._axis = function.lane_axis
        super().__init__(function)

    def _connect_plain(self, op: Op) -> None:
        if op.name != "thread_idx" or op.attrs["axis"] == self._axis:
            super()._connect_plain(op)


class _Rows:
    def __init__(self, function: Function) -> None:
        is_wide = function.block is None or function.block[function.lane_axis] >= _LEAST_STEPS
        self.uniformity, self.indices = (_AlongLanes if is_wide else Uniformity)(function), Indices()

    def accesses_of(self, loop: Op) -> list[Op]:
        if any(self.uniformity.of_value(bound) > WARP for bound in loop.operands[:2]):
            return []
        moving, counter = _changing_in(loop, set(loop.body.params)), loop.body.params[0]
        found = []
        for op in (op for op in loop.body.ops if op.name in ("load", "store") and op.operands[1].type is GLOBAL):
            terms = dict(self.indices.sum_of(op.operands[2]).terms)
            if terms.pop(counter, 0) == 1 and moving.isdisjoint([*terms, *op.operands[:2]]):
                found += [op] * (_type_of(op) is not bool_ and any(map(self._lie_apart, terms, terms.values())))
        return found

    def _lie_apart(self, term: Value, times: int) -> bool:
        """Whether neighbouring threads' rows do, as opposed to starting at neighbouring elements."""
        is_far = abs(times) > LONGEST_STEP or (term.op is not None and term.op.name in ("mul", "load"))
        return is_far and self.uniformity.of_value(term) > WARP


def _type_of(access: Op) -> Any:
    return (access.results or access.operands)[-1].type


def _only_reads(loop: Op) -> bool:
    """Whether it neither writes global memory, nor can learn that another thread has."""
    quiet = ("load", "require", "repeat", "leave", "exit", "unreachable", "faulted")
    ops = (op for op in loop.body.walk() if not (is_pure(op) or op.regions or op.name in quiet))
    return all(op.name == "store" and op.operands[1].type is LOCAL for op in ops)


def _changing_in(loop: Op, changing: set[Value]) -> set[Value]:
    """Add the values that follow from these, or that may differ from turn to turn for another reason."""
    only_reads = _only_reads(loop)
    for op in loop.body.walk():
        is_stable = op.name == "load" and op.operands[1].type is GLOBAL and (only_reads or "read_only" in op.attrs)
        if not (is_pure(op) or is_stable) or not changing.isdisjoint(op.operands):
            changing.update(op.results)
    return changing


def _unroll(builder: Builder, loop: Op, accesses: list[Op], has_many_steps: bool = False) -> None:
    size = min(_type_of(op).itemsize for op in accesses)
    factors = min(CPU_LINE_BYTES // size, _MOST_STEPS), max(_SHORT_LINE // size, 2) if size >= 4 else _LEAST_STEPS
    affordable = [factor for factor in factors if factor * len(list(loop.body.walk())) <= _LARGEST_UNROLLED]
    unroll_in_steps(loop, builder, affordable[:1] if has_many_steps else affordable)


def _keep_rows(
    function: Function, builder: Builder, loop: Op, outer: list[Op], accesses: list[Op], uniformity: Uniformity
) -> bool:
    """Rewrite the loop if the one around it reads the same rows at each turn.

    They are copied when they are first read, and no sooner, since a check may have been proved from a branch.
    """
    around = outer[-1] if outer else None
    if around is None or around.name != "for" or any(uniformity.of_value(x) > WARP for x in around.operands[:3]):
        return False
    inner = (value for op in around.body.walk() for part in op.regions for value in part.params)
    changing = _changing_in(around, {*around.body.params, *inner} - {loop.body.params[0]})
    kept = [op for op in accesses if op.results and op.result not in changing][:_MOST_ROWS_KEPT]
    if not kept or not changing.isdisjoint(loop.operands[:2]):
        return False

    def local(size: int) -> Value:
        function.body.ops.insert(0, op := Op("local", types=[LOCAL], size=size))
        return op.result

    is_copied, copies = local(i32.itemsize), {op: local(_MOST_KEPT) for op in kept}
    holder = next(part for op in (None, *function.body.walk()) for part in _regions(function, op) if around in part.ops)
    holder.ops.insert(holder.ops.index(around), Op("store", [_TRUE, is_copied, _ZERO, constant(0, i32)], site=0))

    most = constant(_MOST_KEPT // max(op.result.type.itemsize for op in kept) + 1, i64)
    fits = builder.pure("inrange", builder.pure("sub", loop.operands[1], loop.operands[0]), most)
    block, (short, long) = builder.versions_of(loop, fits)
    flag = short.append(Op("load", [_TRUE, is_copied, _ZERO], [i32], site=0)).result
    first = Builder(short.append(Op("if", [short.pure("eq", flag, constant(0, i32))], regions=2)).regions[0])
    _unroll(first, _copying(loop, copies), kept)
    first.append(Op("store", [_TRUE, is_copied, _ZERO, constant(1, i32)], site=0))
    reading, others = _reading(loop, copies, accesses)
    _unroll(short, reading, others) if others else short.append(reading)
    short.jump("leave", block, reading.results)
    _unroll(long, loop, accesses, has_many_steps=True)
    long.jump("leave", block, loop.results)
    return True


def _regions(function: Function, op: Op | None) -> list[Region]:
    return [function.body] if op is None else op.regions


def _copying(loop: Op, copies: dict[Op, Value]) -> Op:
    """A loop that only copies the rows. It reports no fault, since reading the copy will."""
    wanted = {op.result for op in copies}
    for op in reversed(loop.body.ops):
        wanted.update(op.operands if not wanted.isdisjoint(op.results) else ())
    copying = Op("for", loop.operands[:3], regions=1)
    copying.body.params, inside = [counter := Value(i64, copying)], Builder(copying.body)
    mapping: dict[Any, Any] = {loop.body.params[0]: counter}
    for op in (op for op in loop.body.ops if not wanted.isdisjoint(op.results)):
        inside.append(clone(op, mapping)).attrs.update({"site": 0} if op.name == "load" else {})
    for op, copy in copies.items():
        place = inside.pure("sub", counter, loop.operands[0])
        inside.append(Op("store", [_TRUE, copy, place, mapping[op.result]], site=0))
    inside.jump("repeat", copying, [])
    return copying


def _reading(loop: Op, copies: dict[Op, Value], accesses: list[Op]) -> tuple[Op, list[Op]]:
    """The loop with the copies in place of the rows, and its accesses to other rows."""
    reading = clone(loop, mapping := dict[Any, Any]())
    ops, reading.body.ops = reading.body.ops, []
    place = Builder(reading.body).pure("sub", reading.body.params[0], loop.operands[0])
    reading.body.ops += ops
    for op, copy in copies.items():
        mapping[op].operands[1:3], mapping[op].attrs = (copy, place), {"site": op.attrs["site"]}
    return reading, [mapping[op] for op in accesses if op not in copies]
