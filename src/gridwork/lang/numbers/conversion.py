"""Casts between number types, and choosing between two values."""

from __future__ import annotations

import dataclasses
import enum
import numbers
from typing import Any

import numpy as np

from gridwork.core.aliases import Bool, DTypeLike, Number
from gridwork.core.dtypes import DType, bf16, bool_, f32, f64, find_dtype, i64
from gridwork.core.layout.symbolic import Symbolic, known
from gridwork.core.promotion import NumberType, adaptive, join, settle
from gridwork.core.structs import as_dtype
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import registry
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.flow import control
from gridwork.frontend.registry import builtin, in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import NUMBERS, Scalar, TileValue, describe, scalar, type_of
from gridwork.ir.nodes import Op, Value, constant
from gridwork.lang.differentiable import PASSES, with_rule
from gridwork.lang.numbers import narrow_floats


def expect_number(value: Any, what: str) -> Any:
    if isinstance(value, enum.Enum) and isinstance(value, NUMBERS):
        return value.value
    if not isinstance(value, NUMBERS):
        advice = "Use an int, a float or a bool."
        if isinstance(value, Tensor | tuple | list):
            advice = "Index it to get an element."
        elif isinstance(value, TileValue):
            advice = (
                "Use NumPy's function, such as `np.exp`, or `tile.map(f)`; reduce it; or write it with `scope.store`."
            )
        elif hasattr(type(value), "x") or dataclasses.is_dataclass(value):
            advice = "Use one of its fields."
        raise TypeError(f"{what} needs a number, but got {describe(value)}. {advice}")
    return value


def expect_integer(value: Any, what: str) -> Any:
    if type_of(value := expect_number(value, what)).dtype.kind not in "biu":
        raise TypeError(f"{what} needs an integer, but got {describe(value)}. Convert it with `int(...)`.")
    return value


def expect_real(value: Any, what: str) -> Any:
    if type_of(value := expect_number(value, what)).dtype.is_complex:
        raise TypeError(f"{what} needs a real number, but got a complex one. Take its `.real`, `.imag` or `abs`.")
    return value


def is_narrow_float(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


@builtin(DType.__call__)
def cast(dtype: DType, value: Any = 0) -> Number:
    """`value` as a typed number."""
    if isinstance(value, Scalar) and value.dtype is dtype:
        if not value.type.weak:
            return value
        first, *rest = map(_opaque, value.parts) if may_narrow(value.type) else value.parts
        return Scalar(first, NumberType(dtype), *rest)
    if isinstance(value, TileValue):
        return value if value._value.type.dtype is dtype else value._apply(dtype, (value,))
    if isinstance(value, str) and dtype.is_float:
        value = call(float, value)
    source = type_of(value := expect_number(value, f"`gw.{dtype}`")).dtype
    if dtype.is_complex:
        real, imaginary = split_complex(value)
        return Scalar(value_of(real, dtype.real), NumberType(dtype), value_of(imaginary, dtype.real))
    if source.is_complex:
        if dtype is bool_:
            return value != 0
        raise TypeError(f"A complex number cannot become {dtype}. Take its `.real`, `.imag` or `abs`.")
    if is_narrow_float(source) or is_narrow_float(dtype):
        return _cast_narrow(dtype, value, source)
    if not isinstance(value, Scalar):
        return scalar(constant(value, dtype))
    if dtype is bool_:
        return scalar(active().builder.pure("ne", value.value, constant(0, source)))
    return scalar(active().builder.pure("cast", value.value, type=dtype))


def may_narrow(type: NumberType) -> bool:
    """Whether a number of this type is computed in `f32` if nothing sees more of it."""
    return type.adaptive and active().default_float is f32


def _opaque(value: Value) -> Value:
    """A cast that changes nothing. To the passes that decide roundings, it is a use of the value just as it is."""
    builder = active().builder
    return value if value.op is None else builder.append(Op("cast", [value], [value.type]), builder.locate()).result


@in_cpython
def rounded(number: Number) -> Number:
    """`number`, which will not be fused into a sum if it is a product."""
    if not isinstance(number, Scalar) or number.dtype.real not in (f32, f64):
        return number
    first, *rest = map(_opaque, number.parts)
    return Scalar(first, number.type, *rest)


def _cast_narrow(dtype: DType, value: Any, source: DType) -> Any:
    if is_narrow_float(source):
        return cast(dtype, with_rule("a cast", PASSES, value, lambda: narrow_floats.widen(value)))
    # An integer that an `f32` cannot hold is out of range for all but `bf16`.
    if source is f32 or source.bits <= 16 or may_narrow(type_of(value)) or (source.is_integer and dtype is not bf16):
        single = cast(f32, value)
    elif source.is_integer and isinstance(value, Scalar):
        single = narrow_floats.integer_to_odd(value)
    else:
        double = cast(f64, value)
        single = with_rule("a cast", PASSES, double, lambda: call(narrow_floats.round_to_odd, double))
    return with_rule("a cast", PASSES, single, lambda: narrow_floats.narrow(single, dtype))


def in_f32(narrow: DType, number: Number) -> Number:
    """An operand of an operation in a narrow float. An integer is not rounded to that, where it could overflow."""
    return cast(f32, cast(narrow, number) if type_of(number).dtype.is_float else number)


def value_of(number: Number, dtype: DType) -> Value:
    """The IR value of `number`, cast to a real type."""
    if type(number) is Scalar and number.type.dtype is dtype:  # These two cases are most of a compile's calls.
        return number.value
    if type(number) is int and dtype.is_integer:
        return constant(number, dtype)
    converted = cast(dtype, number)
    return converted.value if isinstance(converted, Scalar) else constant(converted, bool_)


def split_complex(number: Number) -> tuple[Any, Any]:
    if not isinstance(number, Scalar):
        return number.real, number.imag
    if number.imaginary is None:
        return number, 0
    if number.type.adaptive:
        return Scalar(number.value, adaptive(f64)), Scalar(number.imaginary, adaptive(f64))
    return scalar(number.value, weak=number.type.weak), scalar(number.imaginary, weak=number.type.weak)


def as_type(number: Number, result: NumberType) -> Number:
    """Like `cast`, but the result may be weak."""
    if not result.weak:
        return cast(result.dtype, number)
    converted = number if isinstance(number, Scalar) and number.dtype is result.dtype else cast(result.dtype, number)
    number = converted if result.adaptive else known(converted)
    return Scalar(converted.value, result, converted.imaginary) if isinstance(number, Scalar) else number


@in_cpython
def settled(number: Number) -> Number:
    """`number` with the type that it takes when left alone."""
    return cast(settle(type_of(expect_number(number, "This")), active().default_float), number)


@in_cpython
def bitcast(value: Any, dtype: DTypeLike) -> Number:
    """The same bits as another type of the same size."""
    target = as_dtype(dtype)
    if isinstance(value, TileValue):
        return value._apply(bitcast, (value, target))
    source = type_of(value := expect_number(value, "`gw.bitcast`"))
    if source.weak and not source.dtype.is_complex:
        same_size = find_dtype(f"{source.dtype.kind}{target.bits}")
        value = cast(same_size or source.dtype, value)
    source_dtype = type_of(value).dtype
    if source_dtype.bits != target.bits or {source_dtype.kind, target.kind} & {"b", "c"}:
        raise TypeError(f"`gw.bitcast` needs real types of one size, not {source_dtype} and {target}. Cast it first.")
    return narrow_floats.reinterpret(value, target)


@builtin(Symbolic._select)
def select(condition: Bool, if_true: Any, if_false: Any) -> Any:
    """One of two values that are both already computed. It never branches on numbers."""
    if not (isinstance(if_true, NUMBERS) and isinstance(if_false, NUMBERS)):
        return control.branch(condition, lambda: if_true, lambda: if_false)
    result = join(type_of(if_true), type_of(if_false), active().default_float)
    if not isinstance(condition, Scalar):
        chosen = if_true if condition else if_false
        is_plain = result.weak and not result.adaptive
        return chosen if is_plain else as_type(chosen, result)  # The type does not depend on what is known.
    sides = [as_type(side, result) if result.adaptive else cast(result.dtype, side) for side in (if_true, if_false)]
    parts = [side.parts if isinstance(side, Scalar) else [constant(side, bool_)] for side in sides]
    picked = [active().builder.pure("select", condition.value, *pair) for pair in zip(*parts, strict=True)]
    if len(picked) == 1 and picked[0].constant is not None and not result.adaptive:
        return scalar(picked[0], result.dtype, result.weak)
    return Scalar(picked[0], result, *picked[1:])


@builtin(Symbolic._as_index)
def _as_index(number: Scalar) -> Any:
    return known(cast(i64, number)) if number.dtype.kind in "biu" else None


def _capture_numpy_scalar(number: np.generic) -> Any:
    if isinstance(number, np.float64 | np.complex128 | np.bool_ | np.str_):
        return number.item()
    dtype = as_dtype(number.dtype)
    return cast(dtype, number.item() if isinstance(number, numbers.Number) else float(number))


registry.captures[np.generic] = _capture_numpy_scalar
registry.composites[slice] = registry.Composite(lambda span: (span.start, span.stop, span.step), lambda p: slice(*p))
