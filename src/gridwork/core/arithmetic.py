"""What the IR's basic operations give on Python numbers. It folds constants, and runs launch-time expressions.

Every operation is total, so that it can be computed early, or in a lane that is switched off.
"""

import math
import operator
import struct
from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import DType, bool_, f32


def normalise(number: Any, dtype: DType) -> Any:
    """`number` converted to `dtype`, as a Python bool, int or float."""
    if dtype is bool_:
        return bool(number)
    if dtype.is_integer:
        if type(number) is int and dtype.min <= number <= dtype.max:
            return number
        return dtype.saturate(number) if isinstance(number, float) else dtype.wrap(int(number))
    if dtype is f32:
        return _round_to_f32(number)
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _round_to_f32(number: Any) -> float:
    if isinstance(number, int) and (excess := abs(number).bit_length() - 53) > 0:
        # Keep a sticky bit, or rounding to f64 on the way could land on a tie.
        kept = abs(number) >> excess | bool(abs(number) % (1 << excess))
        number = kept << excess if number > 0 else -kept << excess
    try:
        return struct.unpack("<f", struct.pack("<f", float(number)))[0]
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def to_bits(number: Any, dtype: DType) -> int:
    if dtype.is_float:
        return int.from_bytes(struct.pack("<f" if dtype is f32 else "<d", number), "little")
    return int(number) % (1 << dtype.bits)


def from_bits(bits: int, dtype: DType) -> Any:
    bits %= 1 << dtype.bits
    if dtype.is_float:
        return struct.unpack("<f" if dtype is f32 else "<d", bits.to_bytes(dtype.itemsize, "little"))[0]
    return normalise(bits, dtype)


def _divide(a: float, b: float) -> float:
    if b != 0:
        return a / b
    return math.nan if a == 0 or a != a else math.copysign(math.inf, a) * math.copysign(1, b)


RULES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _divide,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "min": min,
    "max": max,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "inrange": lambda index, extent: 0 <= index < extent,
    "select": lambda condition, a, b: a if condition else b,
    "cast": lambda a: a,
    "address": lambda pointer: pointer,
}


def can_compute(name: str) -> bool:
    return name in RULES


def compute(name: str, result: DType, *operands: Any) -> Any:
    return normalise(RULES[name](*operands), result)
