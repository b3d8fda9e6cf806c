"""Unrolls counted loops.

It is done here, and not by a hint to LLVM, because LLVM then forbids the GPU's assembler to unroll further.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import i64
from gridwork.ir.builder import Builder, clone
from gridwork.ir.nodes import LOCAL, Function, Op, Region, Value, constant
from gridwork.ir.ops import is_collective, is_pure

# In operations, after unrolling.
_LARGEST_FOR_REGISTERS = 4000
_LARGEST_FOR_SPEED = 600
_LARGEST_THAT_LLVM_UNROLLS = 14

_USUAL_FACTOR = 4
_MOST_TRIPS = 64
_MOST_LOOPS = 48  # LLVM's time grows with the square of their number, and unrolling doubles it.


def unroll_for_registers(function: Function) -> bool:
    """Unroll loops that index local arrays, which can be registers only if every index is a constant."""
    in_memory = _indexed_by_data(function)

    def choose(loop: Op, ops: list[Op]) -> int | None:
        trips = _trips(loop)
        arrays = {op.operands[1] for op in ops if _is_local_access(op) and op.operands[2].op}
        indexes_local = bool(arrays - in_memory if trips and trips > _MOST_TRIPS else arrays)
        is_wanted = indexes_local and "unroll" not in loop.attrs and trips is not None
        return trips if is_wanted and trips and trips * len(ops) <= _LARGEST_FOR_REGISTERS else None

    return _visit(function.body, choose)


def _is_local_access(op: Op) -> bool:
    return op.name in ("load", "store") and op.operands[1].type is LOCAL


def _indexed_by_data(function: Function) -> set[Value]:
    """The local arrays that no unrolling can put in registers."""
    data = set(function.body.params)
    arrays: set[Value] = set()
    for op in function.body.walk():
        if _is_local_access(op):
            arrays.update(op.operands[1:2] if op.operands[2] in data else ())
        elif op.name == "load" or (is_pure(op) and not data.isdisjoint(op.operands)):
            data.update(op.results)
    return arrays


def unroll_for_speed(function: Function, unasked: bool) -> bool:
    """Unroll where the user asked; and, with `unasked`, every small innermost loop."""
    unasked = unasked and sum(op.name == "for" for op in function.body.walk()) <= _MOST_LOOPS

    def choose(loop: Op, ops: list[Op]) -> int | None:
        if "unroll" in loop.attrs or not unasked:
            return loop.attrs.get("unroll")
        if any(op.name in ("for", "loop", "print") or is_collective(op) for op in ops):
            return None
        trips = _trips(loop)
        if trips and trips <= _MOST_TRIPS and trips * len(ops) <= _LARGEST_FOR_SPEED:
            return trips
        if len(ops) * _USUAL_FACTOR > _LARGEST_FOR_SPEED or not loop.operands[2].constant:
            return None
        if len(ops) > _LARGEST_THAT_LLVM_UNROLLS:
            return _USUAL_FACTOR
        # Loads a run-time stride apart wait on memory unless many are in flight.
        strides = any(op.name == "mul" and op.result.type is i64 and op.operands[1].constant is None for op in ops)
        return 2 * _USUAL_FACTOR if strides else None

    return _visit(function.body, choose)


def _trips(loop: Op) -> int | None:
    start, stop, step = (value.constant for value in loop.operands[:3])
    return None if None in (start, stop, step) else max(-((start - stop) // step), 0)


def _visit(region: Region, choose: Callable[[Op, list[Op]], int | None]) -> bool:
    ops, region.ops = region.ops, []
    builder, changed = Builder(region), False
    for op in ops:
        for inner in op.regions:
            changed = _visit(inner, choose) or changed
        goes_round = op.name == "for" and op.body.ops[-1].name == "repeat"
        factor = choose(op, list(op.body.walk())) if goes_round else None
        if factor and (trips := _trips(op)) is not None and trips <= factor:
            carried = _copy_body(op, builder, op.operands[0], op.operands[3:], trips)
            _rename(op.results, carried, builder)
        elif factor and factor > 1:
            _unroll_partly(op, builder, factor)
        else:
            builder.append(op)
            continue
        changed = True
    return changed


def _copy_body(loop: Op, builder: Builder, counter: Value, carried: list[Value], times: int) -> list[Value]:
    for position in range(times):
        index = builder.pure("add", counter, builder.pure("mul", loop.operands[2], constant(position, i64)))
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


def _unroll_partly(loop: Op, builder: Builder, factor: int) -> None:
    """Put a loop over whole groups of iterations before `loop`, which is left with the remainder."""
    pure = builder.pure
    start, stop, step = loop.operands[:3]
    # A range too long, or a step too large, to count without overflow is left whole to the remainder.
    span, stride = pure("sub", stop, start), pure("mul", step, constant(factor, i64))
    can_count = pure("and", pure("lt", start, stop), pure("lt", step, constant(2**40, i64)))
    groups = pure("floordiv", pure("max", span, constant(0, i64)), stride)
    middle = pure("select", can_count, pure("add", start, pure("mul", groups, stride)), start)
    stride = pure("select", pure("lt", step, constant(2**40, i64)), stride, step)

    main = Op("for", [start, middle, stride, *loop.operands[3:]], [value.type for value in loop.results], regions=1)
    main.location = loop.location
    main.body.params = [Value(param.type, main) for param in loop.body.params]
    inside = Builder(main.body)
    inside.jump("repeat", main, _copy_body(loop, inside, main.body.params[0], main.body.params[1:], factor))
    builder.append(main)
    loop.operands = [middle, stop, step, *main.results]
    loop.attrs["unroll"] = 1
    builder.append(loop)
