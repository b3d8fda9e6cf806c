"""Builds branches, loops, allocations and accesses straight from IR values, whose types are known already."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core.dtypes import DType, bool_, f32, f64, i64, u8
from gridwork.core.layout.layout import Layout
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import LOCAL, SHARED, Op, PointerType, Region, TileType, Value, constant
from gridwork.lang.numbers.conversion import cast
from gridwork.lang.tensors import allocation
from gridwork.lang.tensors.storage import new_tensor
from gridwork.passes.analyses.launch_slice import dependencies

TRUE, ZERO, ONE = constant(True, bool_), constant(0, i64), constant(1, i64)


def pure(name: str, *operands: Value | float, **attrs: Any) -> Value:
    """A pure operation. A Python number takes the type of the last operand that has one."""
    type = next((value.type for value in reversed(operands) if isinstance(value, Value)), None)
    values = (value if isinstance(value, Value) else constant(value, type) for value in operands)  # type: ignore[arg-type]
    return active().builder.pure(name, *values, **attrs)


def ceildiv(a: Value, b: Value) -> Value:
    return pure("floordiv", pure("add", pure("max", a, 0), pure("sub", b, 1)), b)


def recomputed(value: Value) -> Value:
    """A value that follows from the launch's arguments, worked out again here."""
    copies: dict[Value, Value] = {}
    for step in dependencies(value) or ():
        op = step.op
        copies[step] = pure(op.name, *map(copies.__getitem__, op.operands), type=step.type, **op.attrs) if op else step
    return copies[value]


# Gradients.


def gradient_type(type: Any) -> Any:
    """Those of narrow floats are `f32`."""
    if isinstance(type, TileType):
        return dataclasses.replace(type, dtype=gradient_type(type.dtype))
    return type if type is f64 or type.is_complex else f32


def zero(type: Any) -> Value:
    if not isinstance(type, TileType):
        return constant(0, type)
    from gridwork.lib.tiles.build import elements  # Slow to import.

    return elements.compute(lambda: cast(type.dtype, 0), like=type)


def plus(a: Value, b: Value) -> Value:
    if not isinstance(a.type, TileType):
        return b if a.constant == 0 else a if b.constant == 0 else pure("add", a, b, contract=True)
    from gridwork.lib.tiles.build import elements

    return elements.apply(operator.add, a, b)


# Control flow.


def branch(condition: Value, arms: Sequence[Region], results: Sequence[Sequence[Value]]) -> list[Value]:
    """Run one of two regions, and give its `results`."""
    builder, test = active().builder, Op("if", [condition])
    test.regions = list(arms)
    if not results[0]:
        builder.append(test, builder.locate())
        return []
    block = Op("block", types=[value.type for value in results[0]], regions=1)
    for arm, values in zip(arms, results, strict=True):
        with builder.inside(arm):
            builder.jump("leave", block, list(values))
    block.body.ops = [test, Op("unreachable")]
    return builder.close_block(block)


def when(condition: Value, body: Callable[[], Any]) -> None:
    with active().builder.inside(arm := Region()):
        body()
    branch(condition, [arm, Region()], [[], []])


Turn = Callable[[Any, list[Value]], tuple[Sequence[Value], Value | None]]


def loop(bounds: Sequence[Value], initial: Sequence[Value], turn: Turn, **attrs: Any) -> list[Value]:
    """Count through `bounds`, if any. `turn(counter, carried)` gives the next values, and whether to go on."""
    builder, types = active().builder, [value.type for value in initial]
    op = Op("for" if bounds else "loop", [*bounds, *initial], types if bounds else [], regions=1, **attrs)
    op.body.params = [Value(type, op) for type in [i64] * bool(bounds) + types]
    block = Op("block", types=types, regions=1)
    with builder.inside(op.body):
        following, goes_on = turn(op.body.params[0] if bounds else None, op.body.params[bool(bounds) :])
        if goes_on is not None:
            when(builder.negate(goes_on), lambda: builder.jump("leave", block, list(following)))
        builder.jump("repeat", op, list(following))
    if goes_on is None:
        return list(builder.append(op, builder.locate()).results)
    with builder.inside(block.body):
        builder.append(op, builder.locate())
        builder.jump("leave", block, op.results) if bounds else builder.append(Op("unreachable"))
    return list(builder.append(block).results)


def counted(count: Value, initial: Sequence[Value], turn: Callable[[Value, list[Value]], Any]) -> list[Value]:
    return loop([ZERO, count, ONE], initial, lambda counter, carried: (turn(counter, carried), None))


# Memory.


def allocate(space: PointerType, type: DType, *extents: Value) -> Value:
    """A pointer to that many elements, which are not initialised."""
    type, count = u8 if type is bool_ else type, ONE
    for extent in extents:
        count = pure("mul", count, extent)
    if space is LOCAL:
        pointer = active().emit("local", types=[LOCAL], size=count.constant * type.itemsize).result
        new_tensor(pointer, type, Layout.row_major(count.constant), "a gradient's local memory")
        return pointer
    size = scalar(count, weak=True)
    tensor = allocation.shared(type, size) if space is SHARED else allocation.workspace(type, size, zeroed=False)
    return tensor._storage.address.value


def load(pointer: Value, index: Value, type: DType, predicate: Value = TRUE) -> Value:
    value = active().emit("load", [predicate, pointer, index], [u8 if type is bool_ else type], site=0).result
    return pure("ne", value, 0) if type is bool_ else value


def store(pointer: Value, index: Value, value: Value, predicate: Value = TRUE) -> None:
    stored = pure("cast", value, type=u8) if value.type is bool_ else value
    active().emit("store", [predicate, pointer, index, stored], site=0)


def atomic(kind: str, pointer: Value, index: Value, value: Value, predicate: Value = TRUE) -> Value:
    """On memory that no other launch touches meanwhile."""
    attrs = {"kind": kind, "order": "relaxed", "scope": "block" if pointer.type is SHARED else "grid", "site": 0}
    attrs["is_private"] = True
    return active().emit("atomic", [predicate, pointer, index, value], [value.type], **attrs).result


def exchange(pointer: Value, index: Value, value: Value, predicate: Value = TRUE) -> Value:
    bits = atomic("exchange", pointer, index, pure("bitcast", value, type=value.type.unsigned), predicate)
    return pure("bitcast", bits, type=value.type)


def clear(pointer: Value, type: DType, count: Value) -> None:
    """Zero new memory. All of a block's threads share the work on shared memory, and must then wait."""

    def turn(index: Value, _: Any) -> tuple[list[Value], None]:
        store(pointer, index, zero(type))
        return [], None

    if pointer.type is LOCAL:
        loop([ZERO, count, ONE], [], turn)
    elif pointer.type is SHARED:
        x, y, z = (pure("block_dim", type=i64, axis=axis) for axis in range(3))
        bounds = [pure("thread_rank", type=i64), count, pure("mul", pure("mul", x, y), z)]
        loop(bounds, [], turn)
    else:
        pointer.op.attrs["zeroed"] = True  # type: ignore[union-attr]
