"""Identities that need no analysis. The builder and the passes both apply them."""

from collections.abc import Sequence
from typing import Any

from gridwork.core.arithmetic import can_compute, compute, from_bits, to_bits
from gridwork.core.dtypes import bool_
from gridwork.ir.nodes import Value, constant, identity

COMMUTATIVE = ("add", "mul", "and", "or", "xor", "min", "max", "eq", "ne")


def fold(name: str, operands: Sequence[Value], type: Any) -> Value | None:
    """An existing value or a constant that equals the operation's result, if one is plain to see."""
    if not operands:
        return None
    first = operands[0]
    if name in ("cast", "bitcast") and first.type is type:
        return first
    if first.constant is not None and all(operand.constant is not None for operand in operands):
        if can_compute(name):
            return constant(compute(name, type, *(operand.constant for operand in operands)), type)
        if name == "bitcast":
            number = from_bits(to_bits(first.constant, first.type), type)
            # Python does not keep a NaN's payload.
            return constant(number, type) if number == number else None
    if name == "select":
        return _fold_select(*operands)
    if len(operands) == 2 and can_compute(name) and not first.type.is_float:
        return _fold_integers(name, first, operands[1], type)
    return None


def _fold_select(condition: Value, if_true: Value, if_false: Value) -> Value | None:
    if condition.constant is not None:
        return if_true if condition.constant else if_false
    if identity(if_true) == identity(if_false):
        return if_true
    return condition if if_true.constant is True and if_false.constant is False else None


def _fold_integers(name: str, a: Value, b: Value, type: Any) -> Value | None:
    if name in COMMUTATIVE and a.constant is not None:
        a, b = b, a
    if a is b:
        if name in ("and", "or", "min", "max"):
            return a
        if name in ("sub", "xor", "ne", "lt", "inrange", "eq", "le"):
            return constant(name in ("eq", "le"), type)
    if b.constant is None:
        return None
    if b.constant == 0:
        if name in ("add", "sub", "or", "xor", "shl", "shr"):
            return a
        if name in ("mul", "and"):
            return b
    if b.constant == 1:
        if name in ("mul", "floordiv") or (name == "and" and type is bool_):
            return a
        if name == "or" and type is bool_:
            return b
        if name == "mod":
            return constant(0, type)
        if name == "xor" and a.op and a.op.name == "xor" and a.op.operands[1].constant == 1:
            return a.op.operands[0]
    return None
