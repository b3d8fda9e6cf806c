"""Recognises a small integer as some bits of a word."""

from __future__ import annotations

from typing import NamedTuple

from gridwork.ir.nodes import Op, Value
from gridwork.passes.analyses.ranges import Interval, Linear

_DEEPEST_SUM = 6


class Field(NamedTuple):
    """The integer `(word >> shift & mask ^ flip) + offset`. To flip the top bit makes a signed one unsigned."""

    word: Value
    shift: int
    width: int
    flip: int
    offset: int

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1

    @property
    def largest(self) -> int:
        """The greatest magnitude that it can have."""
        return max(-self.offset, self.mask + self.offset)


def interval(value: Value) -> Interval:
    if value.constant is not None:
        return value.constant, value.constant
    return value.bounds or (value.type.min, value.type.max)


def _keeps_value(op: Op) -> bool:
    """Whether `op` is a cast between integers that does not wrap."""
    if op.name != "cast" or not op.operands[0].type.is_integer:
        return False
    low, high = interval(op.operands[0])
    return op.result.type.min <= low and high <= op.result.type.max


def field_of(integer: Value) -> Field:
    offset = 0
    while op := integer.op:
        if op.name in ("add", "sub") and "no_wrap" in op.attrs and (number := op.operands[1].constant) is not None:
            offset += number if op.name == "add" else -number
        elif not _keeps_value(op):
            break
        integer = op.operands[0]
    low, high = interval(integer)
    width = max(high, ~low, 1).bit_length() + (low < 0)
    flip = (low < 0) << width - 1
    field = Field(integer, 0, width, flip, offset - flip)
    while earlier := _step_back(field):
        field = earlier
    return field


def _step_back(field: Field) -> Field | None:
    """The same field, in the first operand of what made its word."""
    op, shift = field.word.op, field.shift
    if op is None or op.name not in ("cast", "bitcast", "shl", "shr", "and", "xor"):
        return None
    source, number, flip = op.operands[0], op.operands[-1].constant, field.flip
    if len(op.operands) == 2 and number is None:
        return None
    if op.name in ("shl", "shr"):
        shift = -1 if number < 0 else shift + number if op.name == "shr" else shift - number
    elif op.name == "xor":
        flip ^= number >> shift & field.mask
    elif op.name == "and" and ~number >> shift & field.mask:
        return None
    is_inside = source.type.is_integer and 0 <= shift <= source.type.bits - field.width
    return field._replace(word=source, shift=shift, flip=flip) if is_inside else None


def in_word_of(first: Field, second: Field) -> Field:
    """`second` as part of `first`'s word, if they are one word shifted by `s` and by `s` plus a constant."""
    a, b = first.word.op, second.word.op
    if not (
        a and b and a.name == b.name == "shr" and a.operands[0] is b.operands[0] and interval(a.operands[1])[0] >= 0
    ):
        return second
    terms, further = _linear(b.operands[1]).plus(_linear(a.operands[1]), -1)
    if terms or not 0 < further <= first.word.type.bits - second.shift - second.width:
        return second
    return second._replace(word=first.word, shift=second.shift + further)


def _linear(value: Value, depth: int = _DEEPEST_SUM) -> Linear:
    if value.constant is not None:
        return Linear({}, value.constant)
    if (op := value.op) and depth:
        if _keeps_value(op):
            return _linear(op.operands[0], depth - 1)
        if op.name in ("add", "sub") and "no_wrap" in op.attrs:
            a, b = (_linear(operand, depth - 1) for operand in op.operands)
            return a.plus(b, 1 if op.name == "add" else -1)
        number = op.operands[1].constant if op.name in ("mul", "shl") else None
        if number is not None and 0 <= number < value.type.bits:
            factor, (low, high) = number if op.name == "mul" else 1 << number, interval(op.operands[0])
            if value.type.min <= low * factor and high * factor <= value.type.max:
                return Linear({}).plus(_linear(op.operands[0], depth - 1), factor)
    return Linear({value: 1})
