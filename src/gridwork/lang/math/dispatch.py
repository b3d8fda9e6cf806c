"""Turns a function on `f32` and `f64` into one that takes any real numbers."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gridwork.core.aliases import Bool, Number
from gridwork.core.dtypes import bool_, f32, f64
from gridwork.core.promotion import NumberType, adaptive, meet
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import F, builtin, in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, TileValue, type_of
from gridwork.lang.differentiable import with_rule
from gridwork.lang.numbers.arithmetic import common_type
from gridwork.lang.numbers.conversion import as_type, cast, expect_number, in_f32, is_narrow_float, value_of
from gridwork.lang.numbers.deferred import defer

Function = Callable[..., Any]


def float_type(name: str, *numbers: Any) -> NumberType:
    """The float type in which a function of these numbers is computed."""
    result = type_of(1.0)
    for number in numbers:
        common_type(expect_number(number, f"`{name}`"), number)
        if type_of(number).dtype.is_complex:
            raise TypeError(f"`{name}` takes real numbers. For complex ones, use `cmath` or NumPy's function.")
        if type_of(number).dtype.is_float:
            result = meet(result, type_of(number), active().default_float)
    if result.weak and any(isinstance(number, Scalar) and not number.type.weak for number in numbers):
        return adaptive(f64)
    return result._replace(span=None)


@in_cpython
def require(condition: Bool, error: type[Exception], message: str) -> None:
    active().require(value_of(condition, bool_), error, message)


@contextmanager
def _arithmetic_mode(fast_math: bool, contract: bool) -> Iterator[None]:
    session = active()
    outer = session.options, session.contract
    session.options, session.contract = dataclasses.replace(session.options, fast_math=fast_math), contract
    try:
        yield
    finally:
        session.options, session.contract = outer


def float_function(
    original: Any = None,
    fast: Function | None = None,
    replace: bool = True,
    results: int = 1,
    steps: bool = False,
    name: str = "",
) -> Callable[[F], F]:
    """Define a function, and what `original` means in a kernel, by kernel code on floats of one type: `f32` or `f64`.

    Inside that code every operation is rounded as IEEE says, and only `fma` fuses. Under `fast_math`, `fast` serves
    `f32` instead. Python's numbers go to `original`. It gives `results` floats, unless it has `steps`: then it
    jumps as its argument moves, and so sees all of an adaptive one. Its derivative is found by its `name`.
    """

    def register(body: F) -> F:
        shown = name or (original or body).__name__.strip("_")

        @builtin(*[original] if original and replace else [])
        @functools.wraps(body)
        def rule(*numbers: Any) -> Any:
            result = float_type(shown, *numbers)
            if original and not any(isinstance(number, Scalar) for number in numbers):
                try:
                    return original(*numbers)
                except (ValueError, OverflowError, ZeroDivisionError):
                    pass  # A kernel's floats never raise.
            if result.adaptive and not steps:
                answers = defer(rule, [as_type(number, result) for number in numbers], (f64,) * results)
                return answers if results > 1 else answers[0]
            working = f32 if is_narrow_float(result.dtype) else result.dtype
            operands = [(cast if working is result.dtype else in_f32)(result.dtype, number) for number in numbers]
            is_fast = fast is not None and working is f32 and active().options.fast_math
            with _arithmetic_mode(fast_math=is_fast, contract=is_fast):
                answer = with_rule(shown, shown, operands, lambda: call(fast if is_fast else body, *operands))
                return _restore(answer, result)

        return typing.cast(F, rule)

    return register


def predicate(original: Any = None) -> Callable[[Function], Function]:
    """A `float_function` that tells what class of float its argument is in, which `f32` shows for any integer."""

    def register(body: Function) -> Function:
        of_float = float_function(original, replace=False, steps=True)(body)

        @builtin(*[original] if original else [])
        @functools.wraps(body)
        def rule(x: Number) -> Any:
            return of_float(cast(f32, x) if isinstance(x, Scalar) and x.dtype.kind in "biu" else x)

        return rule

    return register


def elementwise(function: F) -> F:
    """Let a function of numbers take tensors and tiles too, as a ufunc does."""

    @in_cpython
    @functools.wraps(function)
    def rule(*operands: Any) -> Any:
        for tile in (operand for operand in operands if isinstance(operand, TileValue)):
            return tile._apply(function, operands)
        for tensor in (operand for operand in operands if isinstance(operand, Tensor)):
            return tensor._storage.operations.apply(function, operands, None)
        return function(*operands)

    return typing.cast(F, rule)


def with_fast_math(function: F) -> F:
    """Compile `function` as it is under `fast_math`, and let it take tensors too."""

    @in_cpython
    @functools.wraps(function)
    def rule(*numbers: Number) -> Number:
        with _arithmetic_mode(fast_math=True, contract=active().contract):
            return call(function, *numbers)

    return elementwise(typing.cast(F, rule))


def _restore(answer: Any, result: NumberType) -> Any:
    if isinstance(answer, tuple):
        return tuple(_restore(part, result) for part in answer)
    return as_type(answer, result) if type_of(answer).dtype in (f32, f64) else answer
