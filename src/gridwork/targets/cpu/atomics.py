"""A warp's atomics and fences.

A locked instruction takes some twenty cycles, and far more if cores share the line. So adds that are marked `buffered`
go to a table of the worker's own, whose entries each gather the adds to one line of 64 bytes. An entry is added to
memory, 16 bytes at a time, when another line needs its place and when the worker ends.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import DType
from gridwork.ir.nodes import SHARED, Op
from gridwork.targets.cpu import rows
from gridwork.targets.cpu.frame import size_of
from gridwork.targets.cpu.lanes import IOTA, Spread
from gridwork.targets.cpu.memory import allowed_lanes, has_masked_moves, is_one_address, scalar_access
from gridwork.targets.cpu.warp import BUFFER_BYTES, BUFFER_ENTRIES, BUFFER_LINE, Warp, vector_of
from gridwork.targets.llvm.text import CPU_ATTRIBUTES, LIKELY, TRUE, UNLIKELY, Code, Operand, literal, scalar_type, word

_ORDERS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}
_TABLE, _ADDRESS = Operand("ptr", "%table"), Operand("ptr", "%address")


def _atomic(warp: Warp, op: Op) -> None:
    code, element = warp.code, scalar_type(op.result.type)
    is_read = op.result in warp.used
    if warp.lanes.of(op.result).is_uniform and "buffered" not in op.attrs:  # One lane is running alone.
        values = [warp.scalar(value) for value in op.operands[3:]]
        warp.define(op.result, scalar_access(warp, op, element, lambda address: _update(warp, op, address, values)))
        return
    if is_one_address(warp, op) and op.attrs["kind"] == "add" and not is_read:
        # One update serves the whole warp.
        nothing = warp.vectors.constant(-0.0 if op.result.type.is_float else 0, op.result.type)
        terms = warp.blend(warp.active, warp.vector(op.operands[3]), nothing)
        if op.result.type.is_float:
            total = code.emit(element, f"call reassoc {element} @llvm.vector.reduce.fadd({element} -0.0, {terms})")
        else:
            total = code.call(element, "llvm.vector.reduce.add", terms)
        if "buffered" in op.attrs:
            table = _buffer_for(warp, op.result.type)
            scalar_access(warp, op, element, lambda address: _add_row(code, op.result.type, table, address, total))
        else:
            scalar_access(warp, op, element, lambda address: _update(warp, op, address, [total]))
        return
    if "buffered" in op.attrs:
        _add_to_buffer(warp, op)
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
    is_run = warp.lanes.of(pointer).is_uniform and warp.lanes.of(index)[:2] == Spread(IOTA)[:2]
    if pointer.type is not SHARED or not is_run or not has_masked_moves(warp, element):
        return False
    flags, type = warp.flags(allowed_lanes(warp, op)), vector_of(element)
    at = f"ptr align {op.result.type.itemsize} {code.element(warp.scalar(pointer), element, warp.scalar(index)).name}"
    old = code.call(type, "llvm.masked.load", at, flags, f"{type} zeroinitializer")
    total = warp.vectors.apply(Op("add", [], [op.result.type]), [old, warp.vector(op.operands[3])])
    code.do(f"call void @llvm.masked.store({total}, {at}, {flags})")
    return True


# The buffer. Its table has each entry's address, or 0, and then each entry's sums.


def _add_to_buffer(warp: Warp, op: Op) -> None:
    dtype = op.result.type
    table = _buffer_for(warp, dtype)
    rows.each_row(warp, op, lambda address, row: _add_row(warp.code, dtype, table, address, row))


def _add_row(code: Code, dtype: DType, table: Operand, address: Operand, row: Operand) -> Operand:
    """Add a vector to neighbours: at once, unless they lie across two lines."""
    length, element = size_of(row.type) // dtype.itemsize, scalar_type(dtype)

    def add(at: Operand, value: Operand) -> None:
        total = code.call("ptr", f"sum_for_{dtype}", table, at)
        old = code.load(value.type, total, dtype.itemsize)
        code.store(code.binary("fadd" if dtype.is_float else "add", old, value), total, dtype.itemsize)

    def one_by_one() -> None:
        for index in range(length):
            add(code.element(address, element, word(index)), code.emit(element, f"extractelement {row}, i32 {index}"))

    place = code.binary("and", code.convert("ptrtoint", address, "i64"), word(BUFFER_LINE - 1))
    fits = code.compare("icmp ule", place, word(BUFFER_LINE - size_of(row.type))) if length > 1 else TRUE
    code.either(fits, lambda: add(address, row), one_by_one, LIKELY)
    return row


def _buffer_for(warp: Warp, dtype: DType) -> Operand:
    return warp.code.element(Operand("ptr", "%work"), "i8", word(warp.buffered.index(dtype) * BUFFER_BYTES))


def _entry(code: Code, table: Operand, number: Operand) -> tuple[Operand, Operand]:
    sums = code.element(table, "i64", word(BUFFER_ENTRIES))
    return code.element(table, "i64", number), code.element(sums, f"[{BUFFER_LINE} x i8]", number)


def _identity(dtype: DType, count: int) -> Operand:
    element = scalar_type(dtype)
    return Operand(vector_of(element, count), f"splat ({element} {literal(-0.0 if dtype.is_float else 0, dtype)})")


def _finding_function(dtype: DType) -> str:
    """Gives the place in the table of the sum for an address."""
    code = Code()
    bits = code.convert("ptrtoint", _ADDRESS, "i64")
    mixed = code.binary("xor", *(code.binary("lshr", bits, word(shift)) for shift in (6, 15)))
    tag, sums = _entry(code, _TABLE, code.binary("and", mixed, word(BUFFER_ENTRIES - 1)))
    start = code.binary("and", bits, word(-BUFFER_LINE))
    with code.only_if(code.compare("icmp ne", code.load("i64", tag), start), UNLIKELY):
        code.do(f"call void @replace_{dtype}({tag}, {sums}, {start})")
    code.do(f"ret {code.element(sums, 'i8', code.binary('and', bits, word(BUFFER_LINE - 1)))}")
    return code.function(f"internal ptr @sum_for_{dtype}({_TABLE}, {_ADDRESS}) alwaysinline {CPU_ATTRIBUTES}")


def _replacing_function(dtype: DType, size: int) -> str:
    """Adds an entry to memory in pieces of `size`, and gives it to another line. Idle elements keep their bits."""
    code, count, whole = Code(), size // dtype.itemsize, f"i{8 * size}"
    tag, sums, start = Operand("ptr", "%tag"), Operand("ptr", "%sums"), Operand("i64", "%following")
    nothing, integers, held = _identity(dtype, count), vector_of(f"i{dtype.bits}", count), code.load("i64", tag)
    line = _identity(dtype, BUFFER_LINE // dtype.itemsize)
    with code.only_if(code.compare("icmp ne", held, word(0))):
        as_bits = vector_of(f"i{dtype.bits}", BUFFER_LINE // dtype.itemsize)
        differ = code.binary("xor", *(code.convert("bitcast", x, as_bits) for x in (code.load(line.type, sums), line)))
        pieces = code.convert("bitcast", differ, vector_of(whole, BUFFER_LINE // size))
        flags = code.compare("icmp ne", pieces, Operand(pieces.type, "zeroinitializer"))
        bits = code.convert("zext", code.convert("bitcast", flags, f"i{BUFFER_LINE // size}"), "i32")
        with code.each_bit(bits, may_unroll=True) as piece:
            at = code.element(code.convert("inttoptr", held, "ptr"), f"[{size} x i8]", piece)
            part = code.load(nothing.type, code.element(sums, f"[{size} x i8]", piece), size)
            is_idle = code.compare("icmp eq", *(code.convert("bitcast", x, integers) for x in (part, nothing)))
            code.jump(again := code.fresh("again"))
            code.begin(again)
            old = code.emit(nothing.type, f"load volatile {nothing.type}, {at}, align {size}")
            new = code.select(is_idle, old, code.binary("fadd" if dtype.is_float else "add", old, part))
            old, new = (code.convert("bitcast", side, whole) for side in (old, new))
            code.jump_unless(code.compare("icmp ne", old, new), done := code.fresh("done"))
            pair = code.emit(f"{{{whole}, i1}}", f"cmpxchg {at}, {old}, {new} monotonic monotonic, align {size}")
            code.branch(code.emit("i1", f"extractvalue {pair}, 1"), done, again)
            code.begin(done)
    code.store(start, tag)
    code.store(line, sums, BUFFER_LINE)
    code.do("ret void")
    return code.function(f"internal void @replace_{dtype}({tag}, {sums}, {start}) noinline {CPU_ATTRIBUTES}")


def buffer_functions(warp: Warp) -> str:
    size = 16 if "+cx16" in warp.features else 8
    return "".join(_finding_function(dtype) + _replacing_function(dtype, size) for dtype in warp.buffered)


def clear_buffers(code: Code, warp: Warp) -> None:
    for number in range(len(warp.buffered)):
        table = code.element(Operand("ptr", "%work"), "i8", word(number * BUFFER_BYTES))
        code.do(f"call void @llvm.memset({table}, i8 0, i64 {8 * BUFFER_ENTRIES}, i1 false)")


def flush_buffers(code: Code, warp: Warp) -> None:
    for number, dtype in enumerate(warp.buffered):
        table = code.element(Operand("ptr", "%work"), "i8", word(number * BUFFER_BYTES))
        with code.counting(word(BUFFER_ENTRIES)) as entry:
            tag, sums = _entry(code, table, entry)
            with code.only_if(code.compare("icmp ne", code.load("i64", tag), word(0))):
                code.do(f"call void @replace_{dtype}({tag}, {sums}, i64 0)")


RULES: dict[str, Callable[[Warp, Op], Any]] = {"atomic": _atomic, "fence": _fence}
