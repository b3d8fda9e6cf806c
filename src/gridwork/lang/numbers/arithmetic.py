"""Python's arithmetic on numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from gridwork.core.aliases import Bool, Int, Number
from gridwork.core.dtypes import DType, bool_, f32, f64, i64, u64
from gridwork.core.layout.symbolic import known
from gridwork.core.promotion import NumberType, adaptive, meet, meet_without_loss, mixes_signs
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, describe, scalar, type_of
from gridwork.lang.numbers import complex_numbers
from gridwork.lang.numbers.conversion import as_type, cast, in_f32, is_narrow_float, may_narrow, value_of

_LARGEST_CONSTANT_BITS = 4096
_GROW_QUICKLY = (operator.pow, operator.lshift, operator.mul)
_LARGEST_MULTIPLIED_POWER = 4  # Beyond this, repeated products are further than 3 ulp from the true power.


def common_type(a: Number, b: Number, lossless: bool = False) -> NumberType:
    """The type in which an operation on two numbers is done."""
    left, right = type_of(a), type_of(b)
    for side in (left, right):
        if side.dtype.bits == 8 and side.dtype.is_float:
            raise TypeError(f"{side.dtype} is only for storage. Convert it first, as in `gw.f32(x)`.")
    result = (meet_without_loss if lossless else meet)(left, right, active().default_float)
    if lossless and result.dtype.is_integer:
        _expect_64_bits(a)
        _expect_64_bits(b)
    return result


def as_integer_if_bool(result: NumberType) -> NumberType:
    return NumberType(i64) if result.dtype is bool_ else result


def marks_of(result: NumberType) -> dict[str, Any]:
    """The attributes that tell `passes/lower/precision.py` that an operation in this type is its to decide."""
    return {"adaptive": True} if may_narrow(result) else {}


def emit(name: str, result: NumberType, *operands: Any, **attrs: Any) -> Any:
    """An IR operation in a real type. A narrow float is computed in `f32`, which rounds to the same answer."""
    dtype = result.dtype
    if is_narrow_float(dtype):
        return cast(dtype, emit(name, NumberType(f32), *(in_f32(dtype, operand) for operand in operands)))
    values = [value_of(operand, dtype) for operand in operands]
    if result.adaptive:
        return Scalar(active().builder.pure(name, *values, **attrs, **marks_of(result)), result)
    return scalar(active().builder.pure(name, *values, **attrs), None, result.weak)


def _contractible(name: str, on_complex: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    def rule(a: Number, b: Number) -> Any:
        result = as_integer_if_bool(common_type(a, b))
        if result.dtype.is_complex:
            return call(on_complex, *_in_complex(result, a, b))
        rounds_as_python_does = result.weak and name != "mul" and not may_narrow(result)
        if result.dtype.is_float and active().contract and not rounds_as_python_does:
            return emit(name, result, a, b, contract=True)
        return emit(name, result, a, b)

    return rule


def _in_complex(result: NumberType, *operands: Any) -> list[Any]:
    """A real operand stays real, which saves multiplying by its zero imaginary part."""
    part = result._replace(dtype=result.dtype.real)
    return [as_type(x, result if type_of(x).dtype.is_complex else part) for x in operands]


def _bitwise(name: str, symbol: str) -> Callable[[Any, Any], Any]:
    def rule(a: Number, b: Number) -> Any:
        _expect_integers(symbol, a, b)
        return emit(name, common_type(a, b), a, b)

    return rule


def _expect_integers(symbol: str, *operands: Any) -> None:
    for operand in operands:
        if type_of(operand).dtype.kind not in "biu":
            raise TypeError(f"`{symbol}` needs integers, but got {describe(operand)}. Convert it with `int(...)`.")


def _expect_64_bits(number: Number) -> None:
    if isinstance(number, int) and not i64.min <= number <= u64.max:
        raise ValueError(f"An integer of {number.bit_length()} bits does not fit in 64. Use a float, or mask it.")


def _require(condition: Bool, error: type[Exception], message: str) -> None:
    active().require(value_of(condition, bool_), error, message)


def true_divide(a: Number, b: Number) -> Any:
    session, result = active(), common_type(a, b)
    if result.dtype.is_complex:
        return call(complex_numbers.divide, *_in_complex(result, a, b))
    if not result.dtype.is_float:
        _require(b != 0, ZeroDivisionError, "Integer division by zero")
        result = NumberType(f64, weak=True) if result.weak else adaptive(f64)
    quick = session.options.fast_math and (result.dtype is f32 or may_narrow(result))
    return emit("div", result, a, b, **({"approximate": True} if quick else {}))


def floor_division(name: str, symbol: str, on_floats: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """The rule for `//` or `%`. Floats need the math library, which is written with the rules here."""

    def rule(a: Number, b: Number) -> Any:
        result = as_integer_if_bool(common_type(a, b, lossless=True))
        if result.dtype.is_complex:
            raise TypeError(f"`{symbol}` is not defined on complex numbers. Use `/`, or take `.real`.")
        if result.dtype.is_float:
            return call(on_floats, a, b)
        _require(b != 0, ZeroDivisionError, "Integer division or modulo by zero")
        if not mixes_signs(type_of(a), type_of(b)):
            return emit(name, result, a, b)
        if type_of(a).dtype is not u64:
            return call(_divide_by_unsigned, cast(i64, a), cast(u64, b), name == "mod")
        _require(b >= 0, OverflowError, "A u64 is divided by a negative number. Convert it with `gw.i64` first")
        return emit(name, result, a, b)

    return rule


def _divide_by_unsigned(a: Number, b: Number, wants_remainder: bool) -> Any:
    """The quotient of an `i64` and a `u64` is an `i64`, and the remainder a `u64`."""
    signs = a >> 63
    quotient = i64(u64(a ^ signs) // b) ^ signs
    return u64(a) - u64(quotient) * b if wants_remainder else quotient


def _shift(name: str, symbol: str) -> Callable[[Any, Any], Any]:
    def rule(a: Number, count: Int) -> Any:
        _expect_integers(symbol, a, count)
        _expect_64_bits(a)
        left = as_integer_if_bool(type_of(a))
        _require(count >= 0, ValueError, "A shift's count is negative")
        if not isinstance(count, Scalar):
            count = min(max(count, -1), 64)
        elif count.dtype.bits > left.dtype.bits:
            count = emit("min", NumberType(count.dtype), count, 64)
        return emit(name, NumberType(left.dtype, left.weak and type_of(count).weak), a, count)

    return rule


def power(base: Number, exponent: Number) -> Any:
    result = as_integer_if_bool(common_type(base, exponent, lossless=True))
    fixed = known(exponent)
    is_fixed = not isinstance(fixed, Scalar | complex)
    if result.dtype.is_integer:
        if is_fixed and fixed < 0 and not isinstance(exponent, Scalar):
            _require(base != 0, ZeroDivisionError, "Zero cannot be raised to a negative power")
            return power(base * 1.0, exponent)
        _require(exponent >= 0, ValueError, "An integer's exponent is negative")
        if is_fixed:
            return _multiply_out(as_type(base, result), max(int(fixed), 0), result)
        return as_type(call(_integer_power, cast(result.dtype, base), exponent), result)
    limit = 100 if result.dtype.is_complex else _LARGEST_MULTIPLIED_POWER
    if is_fixed and fixed in range(-1, limit + 1) and not is_narrow_float(result.dtype):
        product = _multiply_out(as_type(base, result), abs(int(fixed)), result)
        return product if fixed >= 0 else 1 / product
    if result.dtype.is_complex:
        return call(complex_numbers.power, as_type(base, result), as_type(exponent, result))
    return call(math.pow, base, exponent)


def _multiply_out(base: Number, exponent: int, result: NumberType) -> Any:
    if exponent <= 1:
        return base if exponent else as_type(1, result)
    half = _multiply_out(base, exponent // 2, result)
    return half * half * base if exponent % 2 else half * half


def _integer_power(base: Number, exponent: Number) -> Any:
    result, remaining = base.dtype(1), u64(max(exponent, 0))
    while remaining:
        if remaining & 1:
            result *= base
        base *= base
        remaining >>= 1
    return result


def negate(x: Scalar) -> Any:
    result = as_integer_if_bool(common_type(x, x))
    if result.dtype.is_complex:
        return call(complex_numbers.negate, x)
    return emit("neg", result, x) if result.dtype.is_float else emit("sub", result, 0, x)


def invert(x: Scalar) -> Any:
    _expect_integers("~", x)
    # As in NumPy, whose bools are what a tensor holds. Python has deprecated `~True`.
    return emit("xor", common_type(x, x), x, True if x.dtype is bool_ else -1)


def on_constants(function: Callable[..., Any], a: Number, b: Number) -> Any:
    """What Python gives for two Python numbers, or None where it would raise and the kernel's own rule decides."""
    if function in _GROW_QUICKLY and isinstance(a, int) and isinstance(b, int):
        size = {operator.pow: (abs(a).bit_length() - 1) * b, operator.lshift: b * bool(a)}.get(function, a.bit_length())
        if size > _LARGEST_CONSTANT_BITS:
            raise ValueError("This integer is far too large for any type that a kernel has. Use a float.")
    try:
        result = function(a, b)
    except (ZeroDivisionError, OverflowError, ValueError, TypeError):
        return None
    went_complex = isinstance(result, complex) and not isinstance(a, complex) and not isinstance(b, complex)
    return math.nan if went_complex else result


def in_dtype(dtype: DType, number: Number) -> Scalar:
    """A weak constant as a `Scalar`, so that run-time rules apply to it."""
    _expect_64_bits(number)
    typed = cast(dtype, number)
    return Scalar(typed.value, NumberType(dtype, weak=True), typed.imaginary)


BINARY: dict[Any, Callable[[Any, Any], Any]] = {
    operator.add: _contractible("add", complex_numbers.add),
    operator.sub: _contractible("sub", complex_numbers.subtract),
    operator.mul: _contractible("mul", complex_numbers.multiply),
    operator.truediv: true_divide,
    operator.pow: power,
    operator.and_: _bitwise("and", "&"),
    operator.or_: _bitwise("or", "|"),
    operator.xor: _bitwise("xor", "^"),
    operator.lshift: _shift("shl", "<<"),
    operator.rshift: _shift("shr", ">>"),
}
