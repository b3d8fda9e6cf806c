"""Python's built-in functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Sized
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.dtypes import DType, bool_, f64, i64, u64
from gridwork.core.layout.symbolic import known
from gridwork.core.promotion import NumberType, adaptive, settle
from gridwork.core.structs import Record, as_dtype
from gridwork.frontend import registry
from gridwork.frontend.evaluate import iteration, messages
from gridwork.frontend.evaluate.attributes import special_method
from gridwork.frontend.evaluate.calls import call, call_in_cpython
from gridwork.frontend.registry import builtin, in_cpython, replaces
from gridwork.frontend.session import active
from gridwork.frontend.values import Closure, Method, Scalar, Text, describe, is_run_time, subject, to_python, type_of
from gridwork.lang.math import basic
from gridwork.lang.numbers import complex_numbers
from gridwork.lang.numbers.comparison import extreme
from gridwork.lang.numbers.conversion import as_type, cast, expect_integer, expect_number, expect_real, split_complex

_PYTHON_TYPES = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


@builtin(len)
def _len(value: Any) -> Any:
    if method := special_method(value, "len"):
        return call(method, value)
    if isinstance(value, range):
        return call(len, iteration.as_source(value))
    if not isinstance(value, Sized):
        raise TypeError(f"{subject(value)} has no `len`. Use a tensor, a tuple or a list.")
    return len(value)


@builtin(int)
def _int(value: Any = 0, /, base: Number = 10) -> Any:
    if method := special_method(value, "int") or special_method(value, "index"):
        return call(method, value)
    if isinstance(value, str):
        return call_in_cpython(int, value, known(base))
    if isinstance(value := expect_real(value, "`int`"), Scalar):
        is_weak = value.type.weak and not value.type.adaptive
        return value if value.dtype in (i64, u64) else as_type(value, NumberType(i64, is_weak))
    return i64.saturate(value) if isinstance(value, float) and not math.isfinite(value) else int(value)


@builtin(operator.index)
def _index(value: Any) -> Any:
    return _int(expect_integer(value, "`operator.index`"))


@builtin(float)
def _float(value: Any = 0.0) -> Any:
    if method := special_method(value, "float"):
        return call(method, value)
    if isinstance(value, str):
        return call_in_cpython(float, value)
    source = type_of(value := expect_real(value, "`float`"))
    if (source.weak and not source.adaptive) or isinstance(value, bool):
        return as_type(value, NumberType(f64, weak=True))
    if source.adaptive or not source.dtype.is_float:
        return as_type(value, adaptive(f64))
    return cast(f64 if value.dtype is f64 else active().default_float, value)


@builtin(complex)
def _complex(real: Number = 0, imag: Number = 0) -> Any:
    if isinstance(real, str):
        return call_in_cpython(complex, real)
    real, imag = expect_number(real, "`complex`"), expect_number(imag, "`complex`")
    if complex_numbers.is_real(real) and complex_numbers.is_real(imag):
        return complex_numbers.from_parts(real, imag)
    return real + imag * 1j


@builtin(abs, operator.abs)
def _abs(x: Number) -> Any:
    if method := special_method(x, "abs"):
        return call(method, x)
    if not isinstance(x, Scalar):
        return abs(expect_number(x, "`abs`"))
    if x.dtype.is_complex:
        return call(math.hypot, *split_complex(x))
    if x.dtype.is_float:
        return call(math.fabs, x)
    return +x if x.dtype.kind in "bu" else extreme(x, -x, greatest=True)


@builtin(round)
def _round(x: Number, ndigits: Any = None) -> Any:
    if method := special_method(x, "round"):
        return call(method, x, *([] if ndigits is None else [ndigits]))
    if isinstance(digits := known(ndigits), Scalar):
        raise TypeError("The digits to `round` to must be known while compiling. Use a constant.")
    if digits is not None:
        digits = max(-400, min(expect_integer(digits, "The second argument of `round`"), 400))
    if not isinstance(expect_real(x, "`round`"), Scalar):
        is_endless = digits is None and isinstance(x, float) and not math.isfinite(x)
        return _int(x) if is_endless else call_in_cpython(round, x, digits)
    if x.dtype.kind in "biu":
        if digits is None or digits >= 0:
            return +x
        return call(_round_integer, x, 10**-digits) if 10**-digits <= max(x.dtype.max, i64.max) else x * 0
    return (
        _int(basic.rint(x))
        if digits is None
        else as_type(call(basic.round_to_digits, x, digits), x.type._replace(span=None))
    )


def _round_integer(x: Number, unit: int) -> Any:
    quotient, remainder = divmod(x, unit)
    return (quotient + (remainder + (quotient & 1) > unit - remainder)) * unit


@builtin(divmod)
def _divmod(a: Any, b: Any, /) -> Any:
    if method := special_method(a, "divmod"):
        return call(method, a, b)
    return call(operator.floordiv, a, b), call(operator.mod, a, b)


@replaces(pow)
def _pow(base: Number, exp: Any, mod: Number | None = None) -> Any:
    return base**exp if mod is None else _modular_power(base, exp, mod)


@in_cpython
def _modular_power(base: Number, exponent: Number, modulus: Number) -> Any:
    values = to_python((base, exponent, modulus))
    if is_run_time(values):
        raise TypeError("`pow` with a modulus works only on values known while compiling. Square and reduce in a loop.")
    return call_in_cpython(pow, *values)


@builtin(tuple)
def _tuple(iterable: Any = ()) -> tuple[Any, ...]:
    return tuple(iteration.items_of(iterable))


@builtin(list)
def _list(iterable: Any = ()) -> list[Any]:
    return iteration.items_of(iterable)


@builtin(isinstance)
def _isinstance(value: Any, kinds: Any) -> bool:
    options = kinds if isinstance(kinds, tuple) else getattr(kinds, "__args__", None)
    if options is not None:
        return any(_isinstance(value, option) for option in options)
    if isinstance(kinds, DType):
        return (isinstance(value, bool) and kinds is bool_) or (isinstance(value, Scalar) and _dtype(value) is kinds)
    if not isinstance(kinds, type):
        raise TypeError(f"`isinstance` needs a class or a type after the value, not {describe(kinds)}. Use `==`.")
    if isinstance(value, Record):
        return issubclass(value._element.dtype.plain_class, kinds)
    if not isinstance(value, Scalar):
        return isinstance("" if isinstance(value, Text) else value, kinds)
    is_numpy = kinds.__module__ == "numpy" and (value.type.adaptive or not value.type.weak)
    return issubclass(_dtype(value).dtype.type if is_numpy else _PYTHON_TYPES[value.dtype.kind], kinds)


@builtin(type)
def _type(value: Any) -> Any:
    if not isinstance(value, Scalar):
        return type(value)
    return _PYTHON_TYPES[value.dtype.kind] if value.type.weak and not value.type.adaptive else _dtype(value)


def _dtype(number: Scalar) -> DType:
    return settle(number.type, active().default_float) if number.type.adaptive else number.dtype


@builtin(callable)
def _callable(value: Any) -> bool:
    return callable(value) or isinstance(value, Closure | Method)


@builtin(str)
def _str(value: Any = "") -> Any:
    return messages.as_string(messages.format_value(to_python(value), "s"))


@builtin(repr)
def _repr(value: Any, /) -> Any:
    return messages.as_string(messages.format_value(to_python(value), "r"))


@builtin(format)
def _format(value: Any, spec: Any = "", /) -> Any:
    if not isinstance(spec, str):
        raise TypeError(f'A format must be a string known while compiling, not {describe(spec)}. Write one like ".3f".')
    return messages.as_string(messages.format_value(value, "", spec))


@builtin(print)
def _print(*values: Any, sep: Any = " ", end: Any = "\n", flush: Any = False) -> None:
    sep, end = " " if sep is None else sep, "\n" if end is None else end
    if not isinstance(sep, str) or not isinstance(end, str):
        raise TypeError("The `sep` and `end` of `print` must be known while compiling. Use plain strings.")
    pieces: messages.Pieces = []
    for index, value in enumerate(values):
        pieces += [sep * (index > 0), *messages.format_value(value, "s")]
    messages.emit_message("print", None, [*pieces, end])


def _member(name: str, function: Any) -> None:
    registry.members[Scalar, name] = lambda number: Method(function, number)


registry.members[Scalar, "dtype"] = _dtype
registry.members[Scalar, "value"] = lambda number: expect_integer(number, "`.value`, which is an `IntEnum`'s,")
registry.members[Scalar, "real"] = lambda number: split_complex(number)[0]
registry.members[Scalar, "imag"] = lambda number: split_complex(number)[1]
_member("astype", in_cpython(lambda number, dtype: cast(as_dtype(dtype), number)))
_member("item", in_cpython(lambda number: number))
_member(
    "conjugate", in_cpython(lambda z: z if z.imaginary is None else _complex(split_complex(z)[0], -split_complex(z)[1]))
)
_member(
    "is_integer", in_cpython(lambda x: (call(math.isfinite, x) & (basic.rint(x) == x)) if x.dtype.is_float else True)
)
