"""Tests a whole mask at once, from the least and the greatest of the indices that it compares."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Bool
from gridwork.core.dtypes import bool_, i64
from gridwork.core.layout.symbolic import known
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import Op, Value
from gridwork.lib.tiles.bodies import captured_by
from gridwork.lib.tiles.plan.graph import definition, tiles_in
from gridwork.lib.tiles.plan.lines import is_formula

# For an i64: its least, its greatest, and whether those have not wrapped. For a bool: whether it is always true, and
# whether it is never true. None if nothing is known.
Bounds = tuple[Any, ...] | None
_LARGEST_FACTOR = 1 << 16
_UNSURE = False, False


def is_all_true(mask: Value) -> Bool:
    """True only if every element is."""
    return mask.type.dtype is bool_ and (_of_tile(mask, {}) or _UNSURE)[0]


def _of_tile(tile: Value, found: dict[Value, Bounds]) -> Bounds:
    op = definition(tile)
    if tile not in found:
        if not is_formula(tile) or op.name == "tile_concatenate":
            found[tile] = None
        elif op.name == "tile_arange":
            found[tile] = 0, tile.type.shape[0] - 1, True
        else:
            inputs = [_of_tile(operand, found) for operand in tiles_in(op.operands)]
            found[tile] = inputs[0] if op.name == "tile_view" else _of_body(op, inputs)
    return found[tile]


def _of_body(op: Op, inputs: list[Bounds]) -> Bounds:
    body = op.attrs["body"]
    bounds = dict(zip(body.parameters, inputs, strict=False))
    bounds.update(zip(body.captured, map(_of_number, captured_by(op)), strict=True))

    def of(value: Value) -> Bounds:
        return bounds.get(value) if value.constant is None else _of_number(value)

    for inner in body.ops:
        if len(inner.results) == 1 and not inner.regions:
            bounds[inner.result] = _of_operation(inner, list(map(of, inner.operands)))
    return of(body.results[0])


def _of_number(value: Value) -> Bounds:
    if value.type is bool_:
        return (flag := known(scalar(value))), flag ^ True
    is_exact = value.type is i64 or (getattr(value.type, "kind", "") in ("i", "u") and value.type.bits < 64)
    return (known(scalar(value)._as_index()),) * 2 + (True,) if is_exact else None


def _of_operation(op: Op, operands: list[Bounds]) -> Bounds:
    if op.result.type is bool_ and op.name in ("and", "or", "xor"):
        (a_always, a_never), (b_always, b_never) = (bounds or _UNSURE for bounds in operands)
        if op.name == "xor":
            return (a_never, a_always) if b_always is True else None
        return (
            (a_always & b_always, a_never | b_never) if op.name == "and" else (a_always | b_always, a_never & b_never)
        )
    if not operands or any(bounds is None or len(bounds) != 3 for bounds in operands):
        return None
    if op.name == "cast":
        return operands[0] if op.result.type is i64 else None
    if len(operands) != 2 or op.operands[0].type is not i64:
        return None
    (a_low, a_high, a_holds), (b_low, b_high, b_holds) = operands  # type: ignore[misc]
    holds = a_holds & b_holds
    if op.name == "lt":
        return holds & (a_high < b_low), holds & (a_low >= b_high)
    if op.name == "le":
        return holds & (a_high <= b_low), holds & (a_low > b_high)
    if op.name == "mul" and 0 <= (op.operands[1].constant or -1) <= _LARGEST_FACTOR:
        low, high, holds = a_low * b_low, a_high * b_low, holds & (a_high - a_low < 1 << 40)
    elif op.name in ("add", "sub"):
        low, high = (a_low + b_low, a_high + b_high) if op.name == "add" else (a_low - b_high, a_high - b_low)
    else:
        return None
    return low, high, holds & (low <= high)
