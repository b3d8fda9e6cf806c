"""Unrolls counted loops.

It is done here, and not by a hint to LLVM, because LLVM then forbids the GPU's assembler to unroll further.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import i64
from gridwork.ir.builder import Builder, clone
from gridwork.ir.nodes import GLOBAL, LOCAL, SHARED, Function, Op, Region, Value, constant
from gridwork.ir.ops import can_fail, is_collective, is_pure
from gridwork.ir.ops.declaration import TRAITS
from gridwork.passes.analyses.launch_facts import WIDEST
from gridwork.passes.analyses.registers import RegisterPressure

# In operations, after unrolling.
_LARGEST_FOR_REGISTERS = 4000
_LARGEST_FOR_SPEED = 600
_LARGEST_SHORT_LOOP = 100
_LARGEST_THAT_LLVM_UNROLLS = 14
_LARGEST_BRANCHING_LOOP = 80  # Before unrolling.

_USUAL_FACTOR = 4
_BRANCHING_COST = 10
_MOST_TRIPS = 64
_LONGEST_STRIDE = 2**29  # Of a group, so that its counter fits in 32 bits. A longer step is left to the remainder.
_MOST_LOOPS = 48  # LLVM's time grows with the square of their number, and unrolling doubles it.


def unroll_for_registers(function: Function) -> bool:
    """Unroll loops that index local arrays, which can be registers only if every index is a constant."""
    in_memory = indexed_by_data(function)

    def choose(loop: Op, ops: list[Op]) -> int | None:
        trips = _trips(loop)
        arrays = {op.operands[1] for op in ops if _is_local_access(op) and op.operands[2].op}
        has_loops = any(op.name in ("for", "loop") for op in ops)
        indexes_local = bool(arrays - in_memory if has_loops or (trips and trips > _MOST_TRIPS) else arrays)
        is_wanted = indexes_local and "unroll" not in loop.attrs and trips is not None
        return trips if is_wanted and trips and trips * len(ops) <= _LARGEST_FOR_REGISTERS else None

    return _visit(function.body, choose)


def unroll_short_loops(function: Function) -> bool:
    """Unroll a few steps with checks, which would not repay the tests that hoisting them needs."""

    def choose(loop: Op, ops: list[Op]) -> int | None:
        trips = _trips(loop)
        if "unroll" in loop.attrs or any(op.name in ("for", "loop", "print") or is_collective(op) for op in ops):
            return None
        is_short = trips and trips <= _USUAL_FACTOR and trips * len(ops) <= _LARGEST_SHORT_LOOP
        return trips if is_short and any(map(can_fail, ops)) else None

    return _visit(function.body, choose)


def _is_local_access(op: Op) -> bool:
    return op.name in ("load", "store") and op.operands[1].type is LOCAL


def indexed_by_data(function: Function) -> set[Value]:
    """The local arrays that no unrolling can put in registers."""
    data = set(function.body.params)
    arrays: set[Value] = set()
    for op in function.body.walk():
        if _is_local_access(op):
            arrays.update(op.operands[1:2] if op.operands[2] in data else ())
        elif op.name == "load" or (is_pure(op) and not data.isdisjoint(op.operands)):
            data.update(op.results)
        elif op.name == "loop" or (op.name == "for" and not data.isdisjoint(op.operands[:3])):
            data.update(op.body.params)
    return arrays


def unroll_for_speed(function: Function, unasked: bool, is_hand_scheduled: bool = False) -> bool:
    """Unroll where the user asked; and, with `unasked`, small innermost loops, as far as there are registers."""
    unasked = unasked and sum(op.name == "for" for op in function.body.walk()) <= _MOST_LOOPS
    # A kernel that is scheduled by hand has set its own registers and its own loads in flight.
    pressure = RegisterPressure(function) if unasked and not is_hand_scheduled else None

    def choose(loop: Op, ops: list[Op]) -> int | None:
        if "unroll" in loop.attrs or not unasked:
            return loop.attrs.get("unroll")
        if any(op.name in ("for", "loop", "print") or is_collective(op) for op in ops):
            return None
        trips = _trips(loop)
        if trips and trips <= _MOST_TRIPS and trips * len(ops) <= _LARGEST_FOR_SPEED:
            return trips
        factor = _usual_factor(loop, ops) if loop.operands[2].constant else None
        return _affordable_factor(loop, ops, factor, pressure) if pressure else factor

    return _visit(function.body, choose, is_hand_scheduled)


def _usual_factor(loop: Op, ops: list[Op]) -> int | None:
    if len(ops) * _USUAL_FACTOR > _LARGEST_FOR_SPEED:
        return None
    if len(ops) > _LARGEST_THAT_LLVM_UNROLLS:
        return _USUAL_FACTOR
    # Loads a run-time stride apart wait on memory unless many are in flight.
    strides = any(op.name == "mul" and op.result.type is i64 and op.operands[1].constant is None for op in ops)
    return 2 * _USUAL_FACTOR if strides else None


def _affordable_factor(loop: Op, ops: list[Op], usual: int | None, pressure: RegisterPressure) -> int | None:
    """Unrolling puts more loads in flight, which is no gain if their registers cost as many resident warps."""
    if not _is_moderate(loop.operands[1]) and not loop.operands[2].constant:
        return None
    if any(op.regions or op.name == "atomic" for op in ops):
        # No load can be started across a branch. A loop over shared memory is bound by its instructions, though.
        spaces = {op.operands[1].type for op in ops if op.name in ("load", "store", "atomic")}
        is_cheap = not any(op.name == "atomic" or TRAITS[op.name].cost >= _BRANCHING_COST for op in ops)
        return usual if spaces == {SHARED} and is_cheap and len(ops) <= _LARGEST_BRANCHING_LOOP else None
    if any(TRAITS[op.name].cost >= _BRANCHING_COST for op in ops):
        usual = usual and 2  # A division has one too, but the assembler looks past it.
    elif len(ops) * _USUAL_FACTOR <= _LARGEST_FOR_SPEED:
        sizes = [op.result.type.itemsize for op in ops if op.name == "load" and op.operands[1].type is GLOBAL]
        # Each thread needs 16 bytes or so in flight to keep memory busy.
        if sizes and (min(sizes) < 4 or (not loop.operands[2].constant and sum(sizes) < WIDEST)):
            is_narrow = min(sizes) < 4 and len(ops) * 2 * _USUAL_FACTOR <= _LARGEST_FOR_SPEED
            usual = 2 * _USUAL_FACTOR if is_narrow and sum(sizes) <= 4 else _USUAL_FACTOR
    while usual and usual > 2 and not pressure.has_room(loop, ops, usual):
        usual //= 2
    return usual if usual and pressure.has_room(loop, ops, usual) else None


def _trips(loop: Op) -> int | None:
    start, stop, step = (value.constant for value in loop.operands[:3])
    return None if None in (start, stop, step) else max(-((start - stop) // step), 0)


def _visit(region: Region, choose: Callable[[Op, list[Op]], int | None], counts_groups: bool = False) -> bool:
    ops, region.ops = region.ops, []
    builder, changed = Builder(region), False
    for op in ops:
        for inner in op.regions:
            changed = _visit(inner, choose, counts_groups) or changed
        goes_round = op.name == "for" and op.body.ops[-1].name == "repeat"
        factor = choose(op, list(op.body.walk())) if goes_round else None
        if factor and (trips := _trips(op)) is not None and trips <= factor:
            carried = _copy_body(op, builder, op.operands[0], op.operands[2], op.operands[3:], trips)
            _rename(op.results, carried, builder)
        elif factor and factor > 1:
            _unroll_partly(op, builder, factor, counts_groups)
            builder.append(op)
        else:
            builder.append(op)
            continue
        changed = True
    return changed


def unroll_in_steps(loop: Op, builder: Builder, factors: list[int]) -> None:
    """Append loops over groups of each size in turn, and then `loop` with what they leave."""
    for factor in factors:
        if (trips := _trips(loop)) is None or trips >= factor:
            _unroll_partly(loop, builder, factor, counts_groups=True)
    builder.append(loop)


def _copy_body(
    loop: Op, builder: Builder, counter: Value, step: Value, carried: list[Value], times: int
) -> list[Value]:
    for position in range(times):
        index = builder.pure("add", counter, builder.pure("mul", step, constant(position, i64)))
        mapping: dict[Any, Any] = dict(zip(loop.body.params, [index, *carried], strict=True))
        for op in loop.body.ops[:-1]:
            builder.append(clone(op, mapping))
        carried = [mapping.get(value, value) for value in loop.body.ops[-1].operands]
    return carried


def _rename(old: list[Value], new: list[Value], builder: Builder) -> None:
    """A block that only leaves gives `old` the values of `new`. The next simplification removes it."""
    block = builder.append(Op("block", regions=1))
    block.results = old
    for value in old:
        value.op = block
    Builder(block.body).jump("leave", block, new)


def _unroll_partly(loop: Op, builder: Builder, factor: int, counts_groups: bool) -> None:
    """Append a loop over whole groups of iterations, and leave `loop` with the remainder."""
    pure = builder.pure
    start, stop, step = loop.operands[:3]
    counts_groups = counts_groups or not _is_moderate(stop)
    if counts_groups:
        end, stride = _end_of_groups(builder, start, stop, step, factor)
        initial = loop.operands[3:]
    else:  # This needs no division, but must carry where the remainder starts.
        most = constant(_LONGEST_STRIDE // factor, i64)
        is_short, step = pure("le", step, most), pure("min", step, most)
        stride, initial = pure("mul", step, constant(factor, i64)), [*loop.operands[3:], start]
        end = pure("select", is_short, pure("sub", stop, pure("sub", stride, step)), start)
    main = Op("for", [start, end, stride, *initial], [value.type for value in initial], regions=1)
    main.location = loop.location
    counter, *carried = main.body.params = [Value(value.type, main) for value in (start, *initial)]
    inside, count = Builder(main.body), len(loop.results)
    following = _copy_body(loop, inside, counter, step, carried[:count], factor)
    inside.jump("repeat", main, following if counts_groups else [*following, inside.pure("add", counter, stride)])
    builder.append(main)
    loop.operands = [end if counts_groups else main.results[-1], *loop.operands[1:3], *main.results[:count]]
    loop.attrs["unroll"] = 1


def _is_moderate(value: Value) -> bool:
    bounds = value.bounds if value.constant is None else [value.constant]
    return bounds is not None and max(map(abs, bounds)) < 2**40


def _end_of_groups(builder: Builder, start: Value, stop: Value, step: Value, factor: int) -> tuple[Value, Value]:
    """Where the last whole group ends, and the step from each to the next."""
    pure = builder.pure
    # A range too long, or a step too large, to count without overflow is left whole to the remainder.
    span, stride = pure("sub", stop, start), pure("mul", step, constant(factor, i64))
    can_count = pure("and", pure("lt", start, stop), pure("lt", step, constant(2**40, i64)))
    groups = pure("floordiv", pure("max", span, constant(0, i64)), stride)
    end = pure("select", can_count, pure("add", start, pure("mul", groups, stride)), start)
    return end, pure("select", pure("lt", step, constant(2**40, i64)), stride, step)
