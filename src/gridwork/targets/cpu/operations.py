"""A warp's operations, other than control flow and memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gridwork.core import plan
from gridwork.core.dtypes import bool_, i64
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Op, Value
from gridwork.targets.cpu import atomics, gathers, masks, memory, regrouping, rows
from gridwork.targets.cpu.lanes import IOTA, constant_of
from gridwork.targets.cpu.masks import ALL, Mask
from gridwork.targets.cpu.warp import Warp, constant_vector, element_type, vector_of
from gridwork.targets.llvm import records
from gridwork.targets.llvm.text import UNLIKELY, Code, Operand, word

_LARGEST_OFFSET = 2**62


def job_word(code: Code, index: int, type: str) -> Operand:
    """Read a word of the job in the entry block, so that it holds after every resumption."""
    name = code.fresh("%job")
    stored = "i8" if type == "i1" else type
    code.entry.append(f"{name}.at = getelementptr i64, ptr %job, i64 {index}")
    code.entry.append(f"{name} = load {stored}, ptr {name}.at, !invariant.load !{{}}")
    if type == "i1":
        code.entry.append(f"{name}.flag = trunc i8 {name} to i1")
    return Operand(type, name + ".flag" * (type == "i1"))


def emit(warp: Warp, op: Op) -> None:
    if op.results and warp.lanes.of(op.result).fixed:
        return
    if "row" in op.attrs and op.name != "atomic":
        return rows.load(warp, op) if op.name == "load" else rows.store(warp, op)
    rule: Callable[[Warp, Op], Any] = _RULES.get(op.name) or memory.RULES.get(op.name) or _pure
    rule(warp, op)


def _pure(warp: Warp, op: Op) -> None:
    spread = warp.lanes.of(op.result)
    if not spread.is_varying:
        base = warp.scalars.apply(op, [warp.scalar(value) for value in op.operands])
        warp.define(op.result, base, *(_factors(warp, op) if spread.scaled else ()))
    elif op.result.type is bool_ and op.name in ("lt", "le", "eq", "ne", "inrange"):
        warp.lazy[op.result] = comparison(warp, op)
    elif op.result.type is bool_ and op.name == "xor" and op.operands[1].constant is True:
        warp.lazy[op.result] = masks.Negation(warp.code, warp.mask(op.operands[0]))
    elif op.result.type is bool_ and op.name in ("and", "or"):
        warp.lazy[op.result] = masks.combine(warp, op.name, *map(warp.mask, op.operands))
    elif op.name == "select" and warp.lanes.of(op.operands[0]).is_uniform:
        warp.define(op.result, warp.code.select(warp.scalar(op.operands[0]), *map(warp.vector, op.operands[1:])))
    else:
        warp.define(op.result, warp.vectors.apply(op, [warp.vector(value) for value in op.operands]))


def _factors(warp: Warp, op: Op) -> list[Operand]:
    """The scalars that multiply a result's patterns, in the order that `lanes.py` lists those."""
    code = warp.code
    if op.name == "select":
        condition = warp.scalar(op.operands[0])
        return [code.select(condition, *pair) for pair in zip(*map(warp.factors, op.operands[1:]), strict=True)]
    regular, other = op.operands[::-1] if op.name == "mul" and warp.lanes.of(op.operands[0]).is_uniform else op.operands
    if op.name != "mul" or constant_of(warp.lanes.of(other)) is not None:
        return warp.factors(regular) + warp.factors(other)
    multiplier = warp.scalar(other)
    factors = [code.binary("mul", factor, multiplier) for factor in warp.factors(regular)]
    return [*factors, multiplier][: len(warp.lanes.of(op.result).scaled)]


def comparison(warp: Warp, op: Op) -> Mask:
    mask = masks.Comparison(warp, op)
    spreads = [warp.lanes.of(value) for value in op.operands]
    is_regular = all(spread.offsets and not spread.scaled for spread in spreads)
    if op.operands[0].type is i64 and is_regular:
        if all(abs(offset) < _LARGEST_OFFSET for spread in spreads for offset in spread.offsets or ()):
            return mask
    return masks.Bits(warp.code, warp.frame.keep(mask.bits()))


# Indices.


def _block_extent(warp: Warp, axis: int) -> Operand:
    return word(warp.block[axis]) if warp.function.block else job_word(warp.code, plan.JOB_BLOCK + axis, "i64")


def block_threads(code: Code) -> Operand:
    """The block's size, read from the job, for code that serves any block."""
    x, y, z = (job_word(code, plan.JOB_BLOCK + axis, "i64") for axis in range(3))
    return code.binary("mul", code.binary("mul", x, y), z)


def _coordinate(warp: Warp, rank: Operand, axis: int | None, constant: Callable[[int], Operand]) -> Operand:
    """Emit what `lanes.thread_coordinate` computes."""
    if axis is None:
        return rank
    if warp.function.block is None:
        return _coordinate_in_any_block(warp, rank, axis)
    if warp.block[axis] == 1:
        return constant(0)
    quotient = warp.code.binary("udiv", rank, constant(math.prod(warp.block[:axis])))
    is_outermost = math.prod(warp.block[axis + 1 :]) == 1
    return quotient if is_outermost else warp.code.binary("urem", quotient, constant(warp.block[axis]))


def _coordinate_in_any_block(warp: Warp, rank: Operand, axis: int) -> Operand:
    code, is_vector = warp.code, rank.type != "i64"

    def quotient(number: Operand, along: int) -> tuple[Operand, Operand]:
        extent = _block_extent(warp, along)
        if not is_vector:
            return code.binary("udiv", number, extent), extent
        # Vector units cannot divide integers, and for numbers this small a float gives the same.
        extents = warp.splat(code.convert("trunc", extent, "i16"))
        ratio = code.binary("fdiv", *(code.convert("uitofp", side, vector_of("float")) for side in (number, extents)))
        return code.convert("fptoui", ratio, number.type), extents

    for inner in range(axis):
        rank, _ = quotient(rank, inner)
    return code.binary("sub", rank, code.binary("mul", *quotient(rank, axis)))


def _first_rank(warp: Warp) -> Operand:
    return warp.code.binary("mul nuw nsw", Operand("i64", "%warp"), word(WARP_SIZE))


def _rank(warp: Warp, lane: Operand) -> Operand:
    """The rank of the thread that `lane` is working for."""
    return warp.code.binary("add", _first_rank(warp), warp.single_thread.lane if warp.single_thread else lane)


def _thread_index(warp: Warp, op: Op) -> None:
    code, axis = warp.code, op.attrs.get("axis")
    if not warp.lanes.of(op.result).is_varying:
        warp.define(op.result, _coordinate(warp, _rank(warp, word(0)), axis, word))
        return
    ranks = code.binary(
        "add", warp.splat(code.convert("trunc", _first_rank(warp), "i16")), constant_vector("i16", IOTA)
    )
    narrow = _coordinate(warp, ranks, axis, lambda number: warp.splat(Operand("i16", str(number))))
    warp.define(op.result, code.convert("zext", narrow, vector_of("i64")))


def _launch_size(warp: Warp, op: Op) -> None:
    axis = op.attrs["axis"]
    if op.name == "grid_dim":
        warp.define(op.result, job_word(warp.code, plan.JOB_GRID + regrouping.axes_of(warp.function)[axis], "i64"))
    else:
        warp.define(op.result, Operand("i64", f"%block{axis}") if op.name == "block_idx" else _block_extent(warp, axis))


def _workspace(warp: Warp, op: Op) -> None:
    start = job_word(warp.code, plan.JOB_PARAMETERS + len(warp.function.body.params), "ptr")
    warp.define(op.result, warp.code.element(start, "i8", warp.scalar(op.operands[0])))


# Between lanes.


def _ballot(warp: Warp, op: Op) -> None:
    warp.define(op.result, masks.both(warp.code, warp.active, warp.bits(op.operands[0])))


def _shuffle(warp: Warp, op: Op) -> None:
    code, (value, lane) = warp.code, op.operands
    if warp.lanes.of(value).is_uniform:
        warp.define(op.result, warp.scalar(value))
        return
    own, active = warp.vector(value), warp.active
    sources = code.binary(
        "and", code.convert("trunc", warp.vector(lane), vector_of("i32")), warp.splat(Operand("i32", "31"))
    )
    if fixed := warp.lanes.of(lane).fixed:
        order = constant_vector("i32", (source % WARP_SIZE for source in fixed))
        moved = code.emit(own.type, f"shufflevector {own}, {own.type} poison, {order}")
    else:
        moved = _permute(
            warp, code.convert("zext", own, vector_of("i8")) if value.type is bool_ else own, lane, sources
        )
        moved = code.convert("trunc", moved, own.type)
    if active != ALL and "is_whole" not in op.attrs:
        is_running = code.convert("trunc", code.binary("lshr", warp.splat(active), sources), masks.FLAGS)
        moved = code.select(is_running, moved, own)
    warp.define(op.result, moved)


def _permute(warp: Warp, vector: Operand, lane: Value, sources: Operand) -> Operand:
    code, element = warp.code, vector.type.strip("<>").partition(" x ")[2]
    array = warp.to_array(vector)
    if warp.lanes.of(lane).is_uniform:
        source = code.binary("and", warp.scalar(lane), word(WARP_SIZE - 1))
        return warp.splat(code.load(element, code.element(array, element, source)))
    return gathers.gather(warp, element, array, sources, ALL)


# Messages.


def _record(warp: Warp, site: Operand, lane: Operand, values: list[Operand]) -> list[Operand]:
    rank = _rank(warp, lane)
    number = job_word(warp.code, plan.JOB_PARAMETERS + len(warp.function.body.params) + 2, "i64")
    blocks = [Operand("i64", f"%block{axis}") for axis in range(3)]
    threads = [_coordinate(warp, rank, axis, word) for axis in range(3)]
    return [number, site, *regrouping.as_launched(warp.code, warp.function, blocks, threads), *values]


def _status(warp: Warp) -> Operand:
    return job_word(warp.code, plan.JOB_PARAMETERS + len(warp.function.body.params) + 1, "ptr")


def _first_lane(warp: Warp, bits: Operand) -> Operand:
    return warp.code.convert("zext", warp.code.call("i32", "llvm.cttz", bits, "i1 true"), "i64")


def report_noted_fault(warp: Warp) -> None:
    code = warp.code
    fault = code.load("i64", warp.fault)

    def record() -> list[Operand]:
        def late_word(index: int, type: str) -> Operand:
            # Volatile, so that these are read here, and hold no registers through the rest of the kernel.
            return code.emit(type, f"load volatile {type}, {code.element(Operand('ptr', '%job'), 'i64', word(index))}")

        parameters = warp.function.body.params
        values = [late_word(plan.JOB_GRID + axis, "i64") for axis in range(3)]
        values += [_block_extent(warp, axis) for axis in range(3)]
        for value in warp.function.reported:
            values.append(late_word(plan.JOB_PARAMETERS + parameters.index(value), element_type(value.type)))
        lane = _first_lane(warp, code.convert("trunc", fault, "i32"))
        return _record(warp, code.binary("lshr", fault, word(32)), lane, values)

    with code.only_if(code.compare("icmp ne", fault, word(0)), UNLIKELY):
        records.report_fault(code, _status(warp), record)


def _faulted(warp: Warp, op: Op) -> None:
    warp.define(op.result, warp.code.compare("icmp ne", warp.code.load("i64", warp.fault), word(0)))


def _fail(warp: Warp, op: Op) -> None:
    code = warp.code

    def record() -> list[Operand]:
        lane = _first_lane(warp, warp.active)
        return _record(warp, word(op.attrs["site"]), lane, [warp.reader(value)(lane) for value in op.operands])

    with code.only_if(code.compare("icmp eq", code.load("i64", warp.fault), word(0))):
        records.report_fault(code, _status(warp), record)


def _print(warp: Warp, op: Op) -> None:
    readers = [warp.reader(value) for value in op.operands]
    with warp.each_lane(warp.active) as lane:
        values = [read(lane) for read in readers]
        records.print_line(warp.code, _status(warp), _record(warp, word(op.attrs["site"]), lane, values))


_RULES: dict[str, Callable[[Warp, Op], None]] = {
    "thread_idx": _thread_index,
    "thread_rank": _thread_index,
    "block_idx": _launch_size,
    "block_dim": _launch_size,
    "grid_dim": _launch_size,
    "workspace_at": _workspace,
    "resident": lambda warp, op: None,
    "ballot": _ballot,
    "shuffle": _shuffle,
    "faulted": _faulted,
    "fail": _fail,
    "print": _print,
    **atomics.RULES,
}
