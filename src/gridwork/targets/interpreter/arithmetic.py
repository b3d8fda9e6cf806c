"""The pure operations, on NumPy scalars and arrays alike. The caller silences NumPy's warnings."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from gridwork.core.arithmetic import normalise
from gridwork.core.dtypes import DType, f64
from gridwork.ir.nodes import Op, PointerType


def numpy_type(type: Any) -> Any:
    """The NumPy type for an IR type. A pointer is the number of the buffer that it points to."""
    return np.int64 if isinstance(type, PointerType) else type.dtype.type


def function_for(op: Op) -> Callable[..., Any] | None:
    if op.name == "cast":
        source, target = op.operands[0].type, op.result.type
        if source.is_float and target.is_integer:
            return functools.partial(_saturate, target)
        return operator.methodcaller("astype", target.dtype)
    if op.name == "bitcast":
        return operator.methodcaller("view", op.result.type.dtype)
    return FUNCTIONS.get(op.name)


def _saturate(target: DType, x: Any) -> Any:
    wide, kind = x.astype(np.float64), target.dtype.type
    too_high = wide >= float(target.max + 1)
    inside = _select(too_high | (wide != wide), np.float64(0), np.maximum(wide, float(target.min)))
    return _select(too_high, kind(target.max), inside.astype(kind))


def _select(condition: Any, if_true: Any, if_false: Any) -> Any:
    if condition.ndim:
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def _maximum_number(a: Any, b: Any) -> Any:
    return _select((a != a) | (b > a) | ((b == a) & np.signbit(a)), b, a)


def in_range(index: Any, extent: Any) -> Any:
    return (index >= 0) & (index < extent)


def all_within(index: Any, low: Any, high: Any) -> Any:
    """Whether low <= index < high in every lane. `argmax` starts several times faster than `max`."""
    if not index.ndim:
        return low <= index < high
    return low <= index[index.argmin()] and index[index.argmax()] < high


def _modulo(a: Any, b: Any) -> Any:
    # NumPy divides by one number far faster than it takes remainders.
    return a - a // b * b if a.ndim and not b.ndim and b else a % b


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _sum_rounded_to_odd(a: Any, b: Any) -> Any:
    """An inexact sum gets an odd last bit, so that rounding it again gives what rounding once would."""
    total, error = _two_sum(a, b)
    is_inexact = np.abs(error) > 0
    went_outwards = is_inexact & ((error < 0) != (total < 0))
    return ((total.view(np.int64) - went_outwards) | is_inexact).view(np.float64)


def _halves(x: Any) -> tuple[Any, Any]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fused_multiply_add(a: Any, b: Any, c: Any) -> Any:
    if a.dtype == np.float32:
        return _sum_rounded_to_odd(a.astype(np.float64) * b, c.astype(np.float64)).astype(np.float32)
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_error = _two_sum(c, product)
    result = total + _sum_rounded_to_odd(total_error, product_error)
    is_plain = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b)
    result = _select(is_plain, total, _select(np.isfinite(c), result, c))
    # Near the ends of the range, the errors above overflow or are themselves rounded.
    is_hard = ~is_plain & np.isfinite(c) & ~(np.isfinite(result) & (np.abs(product) > 2.0**-900))
    if not is_hard.any():
        return result
    hard, result, *columns = np.broadcast_arrays(*np.atleast_1d(is_hard, result, a, b, c))
    result = result.copy()
    result[hard] = [_exact_fma(*row) for row in zip(*(column[hard].tolist() for column in columns), strict=True)]
    return result if is_hard.ndim else result[0]


def _exact_fma(a: float, b: float, c: float) -> float:
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return math.copysign(normalise(exact, f64), -1 if exact < 0 else 1)


OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<="},
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "neg": operator.neg,
    "mod": _modulo,
    "min": np.minimum,
    "max": np.maximum,
    "minimum_number": lambda a, b: -_maximum_number(-a, -b),
    "maximum_number": _maximum_number,
    "inrange": in_range,
    "select": _select,
    "fused_multiply_add": _fused_multiply_add,
    "square_root": np.sqrt,
    "magnitude": np.abs,
    "round_down": np.floor,
    "round_up": np.ceil,
    "round_towards_zero": np.trunc,
    "round_to_even": np.rint,
}
