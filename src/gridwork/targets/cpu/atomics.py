"""A warp's atomics and fences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.ir.nodes import SHARED, Op
from gridwork.targets.cpu import add_buffer, masks, page_locks
from gridwork.targets.cpu.lanes import IOTA, Spread
from gridwork.targets.cpu.memory import (
    allowed_lanes,
    has_masked_moves,
    is_one_address,
    masked_load,
    masked_store,
    scalar_access,
)
from gridwork.targets.cpu.warp import Warp, vector_of
from gridwork.targets.llvm.text import Operand, scalar_type

_ORDERS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}


def _atomic(warp: Warp, op: Op) -> None:
    code, element = warp.code, scalar_type(op.result.type)
    is_read = op.result in warp.used
    if "locked" in op.attrs:
        page_locks.exchange(warp, op)
        return
    if warp.lanes.of(op.result).is_uniform and "buffered" not in op.attrs:  # One lane is running alone.
        values = [warp.scalar(value) for value in op.operands[3:]]
        warp.define(op.result, scalar_access(warp, op, element, lambda address: _update(warp, op, address, values)))
        return
    if is_one_address(warp, op) and op.attrs["kind"] == "add" and not is_read:
        # One update serves the whole warp.
        nothing = warp.vectors.constant(-0.0 if op.result.type.is_float else 0, op.result.type)
        terms = warp.blend(warp.active, warp.vector(op.operands[3]), nothing)
        total = add_buffer.sum_of(code, op.result.type, terms)
        if "buffered" in op.attrs:
            scalar_access(warp, op, element, lambda address: add_buffer.add_row(warp, op.result.type, address, total))
        else:
            scalar_access(warp, op, element, lambda address: _update(warp, op, address, [total]))
        return
    if "buffered" in op.attrs:
        add_buffer.add(warp, op)
        return
    if op.attrs["kind"] == "add" and not is_read and _add_as_vector(warp, op):
        return
    pointers, indices, *readers = (warp.reader(value) for value in op.operands[1:])
    results = warp.to_array(Operand(vector_of(element), "zeroinitializer"))
    with warp.each_lane(allowed_lanes(warp, op)) as lane:
        old = _update(warp, op, code.element(pointers(lane), element, indices(lane)), [read(lane) for read in readers])
        if is_read:
            code.store(old, code.element(results, element, lane))
    warp.define(op.result, code.load(vector_of(element), results, 64))


def _update(warp: Warp, op: Op, address: Operand, values: list[Operand]) -> Operand:
    code, dtype, kind = warp.code, op.result.type, op.attrs["kind"]
    element, order = scalar_type(dtype), _ORDERS[op.attrs["order"]]
    if op.operands[1].type is SHARED:
        # One core runs the whole block, so nothing can come in between.
        old = code.load(element, address)
        if kind == "compare_exchange":
            code.store(code.select(code.compare("icmp eq", old, values[0]), values[1], old), address)
        elif kind != "load":
            is_plain = kind in ("store", "exchange")
            code.store(values[0] if is_plain else warp.scalars.apply(Op(kind, [], [dtype]), [old, *values]), address)
        return old
    if kind == "load":
        return code.emit(element, f"load atomic {element}, {address} {order}, align {dtype.itemsize}")
    if kind == "store":
        code.do(f"store atomic {values[0]}, {address} {order}, align {dtype.itemsize}")
        return values[0]
    if kind == "compare_exchange":
        on_failure = "acquire" if order in ("acquire", "acq_rel") else "monotonic"
        pair = code.emit(f"{{{element}, i1}}", f"cmpxchg {address}, {values[0]}, {values[1]} {order} {on_failure}")
        return code.emit(element, f"extractvalue {pair}, 0")
    prefix = "f" if dtype.is_float else "u" if dtype.kind == "u" and kind in ("min", "max") else ""
    return code.emit(
        element, f"atomicrmw {prefix}{'xchg' if kind == 'exchange' else kind} {address}, {values[0]} {order}"
    )


def _fence(warp: Warp, op: Op) -> None:
    warp.code.do("fence seq_cst" if op.attrs["scope"] == "grid" else 'fence syncscope("singlethread") seq_cst')


def _add_as_vector(warp: Warp, op: Op) -> bool:
    """Add to neighbours in shared memory, which no other core can reach."""
    code, (pointer, index), element = warp.code, op.operands[1:3], scalar_type(op.result.type)
    size = op.result.type.itemsize
    is_run = warp.lanes.of(pointer).is_uniform and warp.lanes.of(index)[:2] == Spread(IOTA)[:2]
    if pointer.type is not SHARED or not is_run or not has_masked_moves(warp, element):
        return False
    bits, address = allowed_lanes(warp, op), code.element(warp.scalar(pointer), element, warp.scalar(index))

    def total(old: Operand) -> Operand:
        return warp.vectors.apply(Op("add", [], [op.result.type]), [old, warp.vector(op.operands[3])])

    code.either(
        masks.is_full(code, bits),
        lambda: code.store(total(code.load(vector_of(element), address, size)), address, size),
        lambda: masked_store(warp, element, address, total(masked_load(warp, element, address, bits)), bits),
    )
    return True


RULES: dict[str, Callable[[Warp, Op], Any]] = {"atomic": _atomic, "fence": _fence}
