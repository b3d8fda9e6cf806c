"""Moves each lane's neighbouring elements together, such as a struct's fields, where each would be a gather.

The neighbours become one `load` with several results, or one `store` or buffered add with several values. Its
attribute `row` says how far each lies beyond the index.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import bool_
from gridwork.core.target import CPU_LINE_BYTES, WARP_SIZE
from gridwork.ir.nodes import GLOBAL, Op, identity
from gridwork.ir.ops import only_computes
from gridwork.passes.analyses.lane_axis import LONGEST_STEP
from gridwork.targets.cpu import masks, transposing
from gridwork.targets.cpu.lanes import IOTA
from gridwork.targets.cpu.memory import allowed_lanes, has_masked_stores, lane_addresses
from gridwork.targets.cpu.transposing import SIZES
from gridwork.targets.cpu.warp import Warp, pick, vector_of
from gridwork.targets.llvm.text import LIKELY, Operand, scalar_type, word

_WORD = 4  # Smaller elements are loaded in words of so many bytes.
_SHORT_ROW = 16  # Bytes that are loaded together even if only some are wanted.
_LONGEST_STORE, _LONGEST_ADD = 16, 4
_Group = list[tuple[int, Op]]  # Each with the constant in its index.


def merge(ops: list[Op], warp: Warp) -> list[Op]:
    """A load moves up to the first of its row, and a store down to the last, past nothing that could tell."""
    if warp.is_brief:
        return ops
    groups, joinable, stored = list[_Group](), dict[Any, _Group](), set[tuple[Any, int]]()
    for op in ops:
        key, start, offset = None, None, 0
        if (op.name in ("load", "store") or "buffered" in op.attrs) and _is_candidate(op, warp):
            total, dtype = warp.indices.sum_of(op.operands[2]), (op.results or op.operands)[-1].type
            start, offset = (identity(op.operands[1]), dtype.itemsize, frozenset(total.terms.items())), total.offset
            key = start, op.name, None if op.name == "load" else dtype, identity(op.operands[0])
            if key not in joinable or (op.name == "load" and (start, offset) in stored):
                groups.append([])
                joinable[key] = groups[-1]
            joinable[key].append((offset, op))
            stored.update([(start, offset)] * (op.name == "store"))
        if joinable and not only_computes(op):
            kept = (x for x, group in joinable.items() if x == key or _can_pass(group, op, offset, x[0] == start))
            joinable = {other: joinable[other] for other in kept}
    replaced: dict[Op, list[Op]] = {}
    for group in groups:
        for row in _rows_to_load(group) if group[0][1].name == "load" else _rows_to_store(group):
            replaced |= {op: [] for _, op in row}
            replaced |= _merged(row)
    return [new for op in ops for new in replaced.get(op, [op])]


def _can_pass(group: _Group, op: Op, offset: int, is_same_row: bool) -> bool:
    """Whether the group's members may change places with `op`. `merge` keeps a load after a store to its element."""
    member = group[0][1]
    if op.name == "store":
        is_apart = op.operands[1].type is not GLOBAL or "read_only" in member.attrs
        return member.name == "load" and (is_apart or is_same_row)
    if member.name != "store":
        return op.name in ("load", "require") or "buffered" in op.attrs
    if op.name != "load":
        return False
    is_apart = op.operands[1].type is not GLOBAL or "read_only" in op.attrs
    return is_apart or (is_same_row and all(offset != other for other, _ in group))


def _is_candidate(op: Op, warp: Warp) -> bool:
    pointer, spread, dtype = op.operands[1], warp.lanes.of(op.operands[2]), (op.results or op.operands)[-1].type
    if pointer.type is not GLOBAL or not warp.lanes.of(pointer).is_uniform or spread.is_uniform or dtype is bool_:
        return False
    # Short rows that follow each other are loaded as well by one wide load and a shuffle.
    least_step = LONGEST_STEP if op.name == "load" else 1
    if op.name == "store" and spread.scaled and has_masked_stores(warp, scalar_type(dtype)):
        least_step = LONGEST_STEP  # Such rows do not follow each other across the whole warp.
    is_scattered = spread.offsets is None or abs(spread.offsets[1]) > least_step or any(x[1] for x in spread.scaled)
    return is_scattered


def _rows_to_load(group: _Group) -> list[_Group]:
    rows, rest, size = [], group, group[0][1].result.type.itemsize
    while rest:
        first, end = min(wanted := {offset for offset, _ in rest}), CPU_LINE_BYTES // size
        while end * size > _SHORT_ROW and not wanted.issuperset(range(first, first + end)):
            end //= 2
        end += first
        rows.append([member for member in rest if member[0] < end])
        rest = [member for member in rest if member[0] >= end]
    spans = [max(offset for offset, _ in row) - min(offset for offset, _ in row) + 1 for row in rows]
    return [row for row, span in zip(rows, spans, strict=True) if span > 1 and span * size % _WORD == 0]


def _rows_to_store(group: _Group) -> list[_Group]:
    offsets = sorted(offset for offset, _ in group)
    is_dense = offsets == list(range(offsets[0], offsets[0] + len(group)))
    return [group] if is_dense and 1 < len(group) <= (_LONGEST_ADD if group[0][1].results else _LONGEST_STORE) else []


def _merged(row: _Group) -> dict[Op, list[Op]]:
    base, place = row[0 if row[0][1].name == "load" else -1]
    ordered = sorted(row, key=lambda member: member[0])
    op = Op(place.name, [*place.operands[:3], *(value for _, part in ordered for value in part.operands[3:])])
    op.results = [result for _, part in ordered for result in part.results]
    op.attrs = {**row[0][1].attrs, "row": [offset - base for offset, _ in ordered]}
    return {place: [op]}


def load(warp: Warp, op: Op) -> None:
    code, offsets, size = warp.code, op.attrs["row"], op.results[0].type.itemsize
    rows, each = _rows_of(warp, op, size, f"splat (ptr {code.table(bytes(CPU_LINE_BYTES))})"), max(_WORD // size, 1)
    transposing.load(code, rows._replace(size=size * each, length=rows.length // each))
    for result, offset in zip(op.results, offsets, strict=True):
        (column, part), type = divmod(offset - offsets[0], each), vector_of(scalar_type(result.type))
        whole = type if each == 1 else vector_of("i32")
        vector = code.load(whole, code.element(transposing.columns(code), whole, word(column)), 64)
        if each > 1:
            vector = code.binary("lshr", vector, warp.splat(Operand("i32", str(8 * size * part))))
            vector = code.convert("trunc", vector, type)
        warp.define(result, vector)


def _rows_of(warp: Warp, op: Op, size: int, others: str) -> transposing.Rows:
    """`others` is where the lanes that are off have theirs."""
    code, element, offsets = warp.code, f"i{8 * size}", op.attrs["row"]
    starts = code.element(lane_addresses(warp, op, element), element, word(offsets[0]))
    slot = code.scratch(starts.type)
    code.store(code.select(warp.flags(allowed_lanes(warp, op)), starts, Operand(starts.type, others)), slot, 64)
    return transposing.Rows(slot, size, offsets[-1] - offsets[0] + 1)


def follow_each_other(warp: Warp, op: Op) -> bool:
    """Whether each lane's row starts where the last one's ends."""
    spread = warp.lanes.of(op.operands[2])
    return not spread.scaled and spread.offsets == tuple(len(op.operands[3:]) * lane for lane in IOTA)


def interleaved(warp: Warp, columns: list[Operand]) -> Operand:
    parts, lanes = columns, WARP_SIZE
    while len(parts) > 1:
        lanes *= 2
        pairs = (parts[at : at + 2] for at in range(0, len(parts), 2))
        parts = [pick(warp.code, pair[0], range(lanes), pair[-1]) for pair in pairs]
    return pick(warp.code, parts[0], (column * WARP_SIZE + lane for lane in IOTA for column in range(len(columns))))


def each_row(warp: Warp, op: Op, write: Callable[[Operand, Operand], Any]) -> None:
    """Emit a loop in which `write` is given each allowed lane's address, and its values as a vector."""
    code, values = warp.code, op.operands[3:]
    element, rows = scalar_type(values[0].type), interleaved(warp, [warp.vector(value) for value in values])
    starts = code.element(lane_addresses(warp, op, element), element, word(op.attrs.get("row", [0])[0]))
    targets, sources = code.scratch(starts.type), code.scratch(rows.type)
    code.store(starts, targets, 64)
    code.store(rows, sources, 64)
    with warp.each_lane(allowed_lanes(warp, op, is_rare=True)) as lane:
        source = code.element(sources, f"[{len(values)} x {element}]", lane)
        row = code.load(vector_of(element, len(values)), source, values[0].type.itemsize)
        write(code.load("ptr", code.element(targets, "ptr", lane)), row)


def store(warp: Warp, op: Op) -> None:
    code, (pointer, index), values = warp.code, op.operands[1:3], op.operands[3:]
    element, size = scalar_type(values[0].type), values[0].type.itemsize

    def all_at_once() -> None:
        start = code.element(warp.scalar(pointer), element, warp.scalar(index))
        whole = interleaved(warp, [warp.vector(value) for value in values])
        code.store(whole, code.element(start, element, word(op.attrs["row"][0])), size)

    def lane_by_lane() -> None:
        if size not in SIZES or len(values) * size > CPU_LINE_BYTES:
            return each_row(warp, op, lambda address, row: code.store(row, address, size))
        columns, dump = transposing.columns(code), warp.splat(code.scratch(f"[{CPU_LINE_BYTES} x i8]"))
        for place, value in enumerate(map(warp.vector, values)):
            code.store(value, code.element(columns, value.type, word(place)), 64)
        transposing.store(code, _rows_of(warp, op, size, dump.name))

    if not follow_each_other(warp, op) or warp.is_rare:
        return lane_by_lane()
    is_whole = masks.both(code, masks.is_full(code, warp.active), warp.mask(op.operands[0]).surely(True))
    code.either(is_whole, all_at_once, lane_by_lane, LIKELY)
