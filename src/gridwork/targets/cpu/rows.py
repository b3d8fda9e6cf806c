"""Moves each lane's neighbouring elements together, such as a struct's fields, where each would be a gather.

The neighbours become one `load` with several results, or one `store` or buffered add with several values. Its
attribute `row` says how far each lies beyond the index.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import bool_
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import GLOBAL, Op, identity
from gridwork.ir.ops import is_pure
from gridwork.targets.cpu import masks
from gridwork.targets.cpu.lanes import IOTA
from gridwork.targets.cpu.memory import allowed_lanes, lane_addresses
from gridwork.targets.cpu.warp import Warp, constant_vector, pick, vector_of
from gridwork.targets.llvm.text import CPU_ATTRIBUTES, LIKELY, Code, Operand, scalar_type, word

_WORDS = 4  # In one load.
_LONGEST_STORE = 16
_Group = list[tuple[int, Op]]  # Each with the constant in its index.


def merge(ops: list[Op], warp: Warp) -> list[Op]:
    """A load moves up to the first of its row, and a store down to the last, past nothing that could tell."""
    if warp.single_thread or warp.is_brief:
        return ops
    groups, joinable = list[_Group](), dict[Any, _Group]()
    for op in ops:
        key = None
        if (op.name in ("load", "store") or "buffered" in op.attrs) and _is_candidate(op, warp):
            total, kind = warp.indices.sum_of(op.operands[2]), None if op.name == "load" else op.operands[3].type
            key = op.name, kind, *map(identity, op.operands[:2]), frozenset(total.terms.items())
            groups += [joinable.setdefault(key, [])] if key not in joinable else []
            joinable[key].append((total.offset, op))
        if not is_pure(op):
            is_unseen = op.name in ("load", "require") or "buffered" in op.attrs
            kept = (other for other in joinable if other == key or (is_unseen and other[0] != "store"))
            joinable = {other: joinable[other] for other in kept}
    replaced: dict[Op, list[Op]] = {}
    for group in groups:
        for row in _rows_to_load(group) if group[0][1].name == "load" else _rows_to_store(group):
            replaced |= {op: [] for _, op in row}
            replaced |= _merged(row)
    return [new for op in ops for new in replaced.get(op, [op])]


def _is_candidate(op: Op, warp: Warp) -> bool:
    pointer, spread, dtype = op.operands[1], warp.lanes.of(op.operands[2]), (op.results or op.operands)[-1].type
    if pointer.type is not GLOBAL or not warp.lanes.of(pointer).is_uniform or spread.is_uniform or dtype is bool_:
        return False
    # Short rows that follow each other are loaded as well by one wide load and a shuffle.
    least_step = _WORDS if op.name == "load" else 1
    is_scattered = spread.offsets is None or abs(spread.offsets[1]) > least_step or any(x[1] for x in spread.scaled)
    return is_scattered and (op.name != "load" or dtype.itemsize == 4)


def _rows_to_load(group: _Group) -> list[_Group]:
    rows, rest = [], group
    while rest:
        end = min(offset for offset, _ in rest) + _WORDS
        rows.append([member for member in rest if member[0] < end])
        rest = [member for member in rest if member[0] >= end]
    return [row for row in rows if len({offset for offset, _ in row}) > 1]


def _rows_to_store(group: _Group) -> list[_Group]:
    offsets = sorted(offset for offset, _ in group)
    is_dense = offsets == list(range(offsets[0], offsets[0] + len(group)))
    return [group] if is_dense and 1 < len(group) <= (_WORDS if group[0][1].results else _LONGEST_STORE) else []


def _merged(row: _Group) -> dict[Op, list[Op]]:
    base, place = row[0 if row[0][1].name == "load" else -1]
    ordered = sorted(row, key=lambda member: member[0])
    op = Op(place.name, [*place.operands[:3], *(value for _, part in ordered for value in part.operands[3:])])
    op.results = [result for _, part in ordered for result in part.results]
    op.attrs = {**row[0][1].attrs, "row": [offset - base for offset, _ in ordered]}
    return {place: [op]}


def load(warp: Warp, op: Op) -> None:
    code, offsets = warp.code, op.attrs["row"]
    length = offsets[-1] - offsets[0] + 1
    name = f"load_rows_of_{length}"
    if name not in code.globals:
        code.globals[name] = _loading_function(name, length)
    starts = code.element(lane_addresses(warp, op, "float"), "float", word(offsets[0]))
    zeros = Operand(starts.type, f"splat (ptr {code.table(bytes(4 * _WORDS))})")  # For the lanes that are off.
    sources, columns = code.scratch(starts.type), code.scratch(f"[{_WORDS} x {vector_of('float')}]")
    code.store(code.select(warp.flags(allowed_lanes(warp, op)), starts, zeros), sources, 64)
    code.do(f"call void @{name}({sources}, {columns})")
    for result, offset in zip(op.results, offsets, strict=True):
        type = vector_of(scalar_type(result.type))
        warp.define(result, code.load(type, code.element(columns, type, word(offset - offsets[0])), 64))


def _loading_function(name: str, length: int) -> str:
    """It reads each lane's row, and transposes them four by four, with the shuffles that every processor has."""
    code, sources, columns = Code(), Operand("ptr", "%sources"), Operand("ptr", "%columns")

    def shuffle(a: Operand, b: Operand, order: Any) -> Operand:
        lanes = constant_vector("i32", order)
        return code.emit(lanes.type.replace("i32", "float"), f"shufflevector {a}, {b}, {lanes}")

    def in_fours(a: Operand, b: Operand, order: tuple[int, ...]) -> Operand:
        return shuffle(a, b, (first + at % 4 + at // 4 * WARP_SIZE for first in IOTA[::4] for at in order))

    def every_fourth(first: int) -> Operand:
        addresses = (code.load("ptr", code.element(sources, "ptr", word(lane))) for lane in IOTA[first::4])
        rows = [code.load(vector_of("float", length), address, 4) for address in addresses]
        rows = [shuffle(row, row, [*range(length), *["poison"] * (_WORDS - length)]) for row in rows]
        while len(rows) > 1:
            rows = [
                shuffle(a, b, range(2 * WARP_SIZE // len(rows))) for a, b in zip(rows[::2], rows[1::2], strict=True)
            ]
        return rows[0]

    a, b, c, d = map(every_fourth, range(4))
    for column in range(length):
        pairs = (2, 6, 3, 7) if column >= 2 else (0, 4, 1, 5)
        whole = in_fours(in_fours(a, b, pairs), in_fours(c, d, pairs), (2, 3, 6, 7) if column % 2 else (0, 1, 4, 5))
        code.store(whole, code.element(columns, whole.type, word(column)), 64)
    code.do("ret void")
    return code.function(f"internal void @{name}({sources}, ptr noalias %columns) noinline {CPU_ATTRIBUTES}")


def follow_each_other(warp: Warp, op: Op) -> bool:
    """Whether each lane's row starts where the last one's ends."""
    spread = warp.lanes.of(op.operands[2])
    return not spread.scaled and spread.offsets == tuple(len(op.operands[3:]) * lane for lane in IOTA)


def interleaved(warp: Warp, columns: list[Operand]) -> Operand:
    parts, lanes = columns, WARP_SIZE
    while len(parts) > 1:
        lanes *= 2
        pairs = (parts[at : at + 2] for at in range(0, len(parts), 2))
        parts = [pick(warp, pair[0], range(lanes), pair[-1]) for pair in pairs]
    return pick(warp, parts[0], (column * WARP_SIZE + lane for lane in IOTA for column in range(len(columns))))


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
        each_row(warp, op, lambda address, row: code.store(row, address, size))

    if not follow_each_other(warp, op) or warp.is_rare:
        return lane_by_lane()
    is_whole = masks.both(code, masks.is_full(code, warp.active), warp.mask(op.operands[0]).surely(True))
    code.either(is_whole, all_at_once, lane_by_lane, LIKELY)
