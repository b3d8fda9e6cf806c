"""Gathers a worker's atomic adds, so that few of them need a locked instruction.

A locked instruction takes some twenty cycles, and far more if cores share the line. So adds that are marked `buffered`
go to a table of the worker's own, whose entries each gather the adds to one line of 64 bytes. An entry is added to
memory when another line needs its place, and when the worker ends. The table has each entry's address, or 0, and then
each entry's sums.
"""

from __future__ import annotations

from gridwork.core.dtypes import DType
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Op
from gridwork.targets.cpu import page_locks, rows
from gridwork.targets.cpu.frame import size_of
from gridwork.targets.cpu.memory import allowed_lanes, has_masked_stores, run_or_scattered, runs_of, split_runs
from gridwork.targets.cpu.warp import BUFFER_BYTES, BUFFER_ENTRIES, BUFFER_LINE, Warp, vector_of
from gridwork.targets.llvm.text import CPU_ATTRIBUTES, LIKELY, TRUE, UNLIKELY, Code, Operand, literal, scalar_type, word

_TABLE, _ADDRESS = Operand("ptr", "%table"), Operand("ptr", "%address")


def add(warp: Warp, op: Op) -> None:
    code, dtype, (pointer, index), values = warp.code, op.operands[3].type, op.operands[1:3], op.operands[3:]
    element = scalar_type(dtype)

    def lane_by_lane() -> None:
        rows.each_row(warp, op, lambda address, row: add_row(warp, dtype, address, row))

    def terms(bits: Operand) -> list[Operand]:
        return [code.select(warp.flags(bits), warp.vector(value), _identity(dtype, WARP_SIZE)) for value in values]

    if warp.is_brief or warp.is_rare or warp.single_thread:
        lane_by_lane()
    elif "row" in op.attrs:
        if not rows.follow_each_other(warp, op):
            return lane_by_lane()
        start = code.element(warp.scalar(pointer), element, warp.scalar(index))
        whole = rows.interleaved(warp, terms(allowed_lanes(warp, op)))
        _add_run(warp, dtype, code.element(start, element, word(op.attrs["row"][0])), whole)
    elif found := runs_of(warp, op, element, steps=(1, 0, -1)):
        (addresses, step), bits = found, allowed_lanes(warp, op)
        for address, run in zip(addresses, split_runs(warp, terms(bits)[0], len(addresses), step), strict=True):
            _add_run(warp, dtype, address, run) if step else add_row(warp, dtype, address, sum_of(code, dtype, run))
    else:
        bits = allowed_lanes(warp, op)
        run_or_scattered(warp, op, element, bits, lambda at: _add_run(warp, dtype, at, terms(bits)[0]), lane_by_lane)


def sum_of(code: Code, dtype: DType, vector: Operand) -> Operand:
    element = scalar_type(dtype)
    if dtype.is_float:
        return code.emit(element, f"call reassoc {element} @llvm.vector.reduce.fadd({element} -0.0, {vector})")
    return code.call(element, "llvm.vector.reduce.add", vector)


def _add_run(warp: Warp, dtype: DType, address: Operand, run: Operand) -> None:
    """Add a long vector to neighbours. Memory is never touched for terms that add nothing, so those may lie outside."""
    code, size, nothing = warp.code, size_of(run.type), _identity(dtype, BUFFER_LINE // dtype.itemsize)
    padded = code.scratch(f"[{size + 2 * BUFFER_LINE} x i8]")
    for start, part in ((0, nothing), (BUFFER_LINE, run), (BUFFER_LINE + size, nothing)):
        code.store(part, code.element(padded, "i8", word(start)), dtype.itemsize)
    code.do(f"call void @add_run_{dtype}({_buffer_for(warp, dtype)}, {address}, {padded}, {word(size)})")


def _run_function(dtype: DType) -> str:
    """Adds a run a line at a time. `padded` has it between two lines of terms that add nothing."""
    code, padded, size = Code(), Operand("ptr", "%padded"), Operand("i64", "%size")
    type = _identity(dtype, BUFFER_LINE // dtype.itemsize).type
    place = code.binary("and", code.convert("ptrtoint", _ADDRESS, "i64"), word(BUFFER_LINE - 1))
    reach = code.binary("add", code.binary("add", place, size), word(BUFFER_LINE - 1))
    with code.counting(code.binary("udiv", reach, word(BUFFER_LINE)), may_unroll=True) as line:
        shift = code.binary("sub", code.binary("mul", line, word(BUFFER_LINE)), place)
        sums = code.call("ptr", f"sum_for_{dtype}", _TABLE, code.element(_ADDRESS, "i8", shift))
        part = code.load(type, code.element(padded, "i8", code.binary("add", shift, word(BUFFER_LINE))), dtype.itemsize)
        total = code.binary("fadd" if dtype.is_float else "add", code.load(type, sums, BUFFER_LINE), part)
        code.store(total, sums, BUFFER_LINE)
    code.do("ret void")
    return code.function(
        f"internal void @add_run_{dtype}({_TABLE}, {_ADDRESS}, {padded}, {size}) noinline {CPU_ATTRIBUTES}"
    )


def add_row(warp: Warp, dtype: DType, address: Operand, row: Operand) -> Operand:
    """Add a vector to neighbours: at once, unless they lie across two lines."""
    code, table = warp.code, _buffer_for(warp, dtype)
    length, element = size_of(row.type) // dtype.itemsize, scalar_type(dtype)

    def add_at(at: Operand, value: Operand) -> None:
        total = code.call("ptr", f"sum_for_{dtype}", table, at)
        old = code.load(value.type, total, dtype.itemsize)
        code.store(code.binary("fadd" if dtype.is_float else "add", old, value), total, dtype.itemsize)

    def one_by_one() -> None:
        for index in range(length):
            add_at(
                code.element(address, element, word(index)), code.emit(element, f"extractelement {row}, i32 {index}")
            )

    place = code.binary("and", code.convert("ptrtoint", address, "i64"), word(BUFFER_LINE - 1))
    fits = code.compare("icmp ule", place, word(BUFFER_LINE - size_of(row.type))) if length > 1 else TRUE
    code.either(fits, lambda: add_at(address, row), one_by_one, LIKELY)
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


def _add_under_lock(warp: Warp, code: Code, dtype: DType, address: Operand, sums: Operand) -> None:
    """Neighbours in the line may be other memory, so idle elements are neither read nor written."""
    nothing, integers = _identity(dtype, count := BUFFER_LINE // dtype.itemsize), vector_of(f"i{dtype.bits}", count)
    part = code.load(nothing.type, sums, BUFFER_LINE)
    flags = code.compare("icmp ne", *(code.convert("bitcast", x, integers) for x in (part, nothing)))
    at, lock = f"ptr align {BUFFER_LINE} {address.name}", page_locks.lock_of(code, address)
    page_locks.acquire(code, lock)
    old = code.call(nothing.type, "llvm.masked.load", at, flags, nothing)
    total = code.binary("fadd" if dtype.is_float else "add", old, part)

    def masked() -> None:
        code.do(f"call void @llvm.masked.store({total}, {at}, {flags})")

    if has_masked_stores(warp, scalar_type(dtype)):
        masked()
    else:  # Most often the whole line has sums.
        code.either(
            code.call("i1", "llvm.vector.reduce.and", flags), lambda: code.store(total, address, BUFFER_LINE), masked
        )
    page_locks.release(code, lock)


def _add_in_pieces(code: Code, dtype: DType, address: Operand, sums: Operand, size: int) -> None:
    """By a compare and exchange for each `size` bytes. Idle elements keep their bits."""
    count, whole = size // dtype.itemsize, f"i{8 * size}"
    nothing, integers = _identity(dtype, count), vector_of(f"i{dtype.bits}", count)
    line, as_bits = _identity(dtype, length := BUFFER_LINE // dtype.itemsize), vector_of(f"i{dtype.bits}", length)
    differ = code.binary("xor", *(code.convert("bitcast", x, as_bits) for x in (code.load(line.type, sums), line)))
    pieces = code.convert("bitcast", differ, vector_of(whole, BUFFER_LINE // size))
    flags = code.compare("icmp ne", pieces, Operand(pieces.type, "zeroinitializer"))
    bits = code.convert("zext", code.convert("bitcast", flags, f"i{BUFFER_LINE // size}"), "i32")
    with code.each_bit(bits, may_unroll=True) as piece:
        at = code.element(address, f"[{size} x i8]", piece)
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


def _replacing_function(warp: Warp, dtype: DType) -> str:
    """Adds an entry to memory, and gives it to another line."""
    code, tag, sums, start = Code(), Operand("ptr", "%tag"), Operand("ptr", "%sums"), Operand("i64", "%following")
    with code.only_if(code.compare("icmp ne", held := code.load("i64", tag), word(0))):
        address = code.convert("inttoptr", held, "ptr")
        if warp.are_sums_private:
            _add_under_lock(warp, code, dtype, address, sums)
        else:
            _add_in_pieces(code, dtype, address, sums, 16 if "+cx16" in warp.features else 8)
    code.store(start, tag)
    # Locked instructions wait for one miss after another, so the line is fetched long before they need it.
    code.do(f"call void @llvm.prefetch({code.convert('inttoptr', start, 'ptr')}, i32 0, i32 2, i32 1)")
    code.store(_identity(dtype, BUFFER_LINE // dtype.itemsize), sums, BUFFER_LINE)
    code.do("ret void")
    return code.function(f"internal void @replace_{dtype}({tag}, {sums}, {start}) noinline {CPU_ATTRIBUTES}")


def buffer_functions(warp: Warp) -> str:
    return "".join(_finding_function(x) + _run_function(x) + _replacing_function(warp, x) for x in warp.buffered)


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
