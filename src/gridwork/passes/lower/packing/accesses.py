"""Makes the narrow loads and stores of a wide access into ones of whole words, and shifts."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import DType, u16, u32
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import Op, Region, Value, constant, identity
from gridwork.ir.ops import is_pure


def merge_accesses(region: Region) -> None:
    for op in region.ops:
        for inner in op.regions:
            merge_accesses(inner)
    if not (groups := _groups(region)):
        return
    ops, region.ops = region.ops, []
    builder = Builder(region, lambda: op.location)
    for op in ops:
        if op not in groups:
            builder.append(op)
        elif op.name == "load" and op is groups[op][0]:
            _merge_loads(builder, groups[op])
        elif op.name == "store" and op is groups[op][-1]:
            _merge_stores(builder, groups[op])


def _merge_loads(builder: Builder, loads: list[Op]) -> None:
    word = _whole(builder, loads[0], [], [_word_type(loads[0])]).result
    for load, shift in [(load, _shift(load, loads[0])) for load in loads]:
        load.name, load.operands, load.attrs = "cast", [builder.pure("shr", word, shift)], {}
        builder.append(load)


def _merge_stores(builder: Builder, stores: list[Op]) -> None:
    word = constant(0, _word_type(stores[0]))
    for store in stores:
        bits = builder.pure("cast", store.operands[3], type=_element(store).unsigned)
        bits = builder.pure("shl", builder.pure("cast", bits, type=word.type), _shift(store, stores[0]))
        word = builder.pure("or", word, bits)
    _whole(builder, stores[0], [word], [])


def _element(access: Op) -> DType:
    return (access.results or access.operands)[-1].type


def _word_type(first: Op) -> DType:
    return u32 if first.attrs["align"] >= 4 else u16


def _shift(access: Op, first: Op) -> Value:
    return constant((access.attrs["beyond"] - first.attrs["beyond"]) * _element(access).bits, _word_type(first))


def _whole(builder: Builder, first: Op, values: list[Value], types: list[DType]) -> Op:
    """An access to the word that starts at `first`."""
    op = Op(first.name, [*first.operands[:3], *values], types, **first.attrs, unit=_element(first).itemsize)
    return builder.append(op, first.location)


def _groups(region: Region) -> dict[Op, list[Op]]:
    """For each narrow access that can be merged, those of its word, in order. A load's group may have gaps."""
    groups: list[list[Op]] = []
    wanted: Any = None  # What the next access must have, to join the last group.
    for op in region.ops:
        if is_pure(op):
            continue
        if "beyond" not in op.attrs or op.operands[0].constant is not True or _element(op).itemsize >= 4:
            wanted = None
            continue
        key = op.name, _element(op), *map(identity, op.operands[1:3])
        if key == wanted and _follows(op, groups[-1]):
            groups[-1].append(op)
        elif op.attrs["align"] > _element(op).itemsize:
            groups.append([op])
            wanted = key
        else:
            wanted = None
    whole = (group for group in groups if group[0].name == "load" or len(group) == _capacity(group[0]))
    return {op: group for group in whole for op in group}


def _capacity(first: Op) -> int:
    return _word_type(first).itemsize // _element(first).itemsize


def _follows(access: Op, group: list[Op]) -> bool:
    return group[-1].attrs["beyond"] < access.attrs["beyond"] < group[0].attrs["beyond"] + _capacity(group[0])
