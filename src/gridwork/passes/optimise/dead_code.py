"""Removes what nothing uses, down to single results of blocks and values that loops carry."""

from __future__ import annotations

from collections import defaultdict

from gridwork.ir.nodes import Function, Op, Region, Value
from gridwork.ir.ops import can_fail, carried_values, effect_of, passed_on, predicate_of
from gridwork.ir.ops.declaration import Effect

_DROPPED_IF_UNUSED = (Effect.PURE, Effect.READS)


def remove_dead_code(function: Function) -> None:
    _sweep(function.body, live_values(function.body))


def live_values(body: Region) -> set[Value]:
    needs: dict[Value, list[Value]] = defaultdict(list)
    pending: list[Value] = []
    for op in body.walk():
        if effect_of(op) in _DROPPED_IF_UNUSED:
            for result in op.results:
                needs[result] = op.operands
            if can_fail(op):
                pending.append(predicate_of(op))
        elif op.name in ("leave", "repeat", "for", "loop"):
            for user, used in passed_on(op):
                needs[user].append(used)
            pending += op.operands[:3] if op.name == "for" else ()
        else:
            pending += op.operands
    live: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in live:
            live.add(value)
            pending += needs.get(value, ())
    return live


def _sweep(region: Region, live: set[Value]) -> None:
    kept = []
    for op in region.ops:
        for inner in op.regions:
            _sweep(inner, live)
        if op.name == "leave":
            op.operands = _where_live(op.operands, op.target.results, live)
        elif op.name == "repeat":
            op.operands = _where_live(op.operands, carried_values(op.target), live)
        elif op.name == "block":
            op.results = _where_live(op.results, op.results, live)
        elif op.name in ("for", "loop"):
            carried = list(carried_values(op))
            for values in (op.operands, op.body.params, op.results) if op.results else (op.operands, op.body.params):
                first = len(values) - len(carried)
                values[first:] = _where_live(values[first:], carried, live)
        elif op.name == "if" and not any(inner.ops for inner in op.regions):
            continue
        elif live.isdisjoint(op.results) and effect_of(op) in _DROPPED_IF_UNUSED:
            if not can_fail(op):
                continue
            location, op = op.location, Op("require", [predicate_of(op)], site=op.attrs["site"])
            op.location = location
        kept.append(op)
    region.ops = kept


def _where_live(values: list[Value], keys: list[Value], live: set[Value]) -> list[Value]:
    return [value for value, key in zip(values, keys, strict=True) if key in live]
