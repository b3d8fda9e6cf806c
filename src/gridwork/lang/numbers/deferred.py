"""Calls on adaptive floats, which are inlined only once it is known whether they need `f64`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import DType, c64, c128, f32, f64
from gridwork.core.promotion import NumberType, adaptive, meet
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, type_of
from gridwork.ir.nodes import Op, Region, Value
from gridwork.lang.numbers.conversion import as_type, cast, may_narrow


def defer(function: Callable[..., Any], numbers: list[Scalar], results: tuple[DType, ...]) -> tuple[Any, ...]:
    """The adaptive numbers that `function` gives. It is called with each adaptive one of `numbers` as a typed one."""
    session = active()
    context = session.frame, session.node, session.options

    def evaluate(operands: list[Scalar], is_single: bool) -> list[Any]:
        outer = session.frame, session.node, session.options, session.contract
        session.frame, session.node, session.options, session.contract = *context, is_single
        try:
            answer = call(function, *operands)
            pairs = zip(results, answer if isinstance(answer, tuple) else (answer,), strict=True)
            return [cast(_single(dtype) if is_single else dtype, number) for dtype, number in pairs]
        finally:
            session.frame, session.node, session.options, session.contract = outer

    def expand(region: Region, values: list[Value]) -> list[Value]:
        is_single, remaining = all(value.type is not f64 for value in values), iter(values)
        operands = [
            _number(NumberType(_single(number.dtype) if is_single else number.dtype), remaining) for number in numbers
        ]
        with session.builder.inside(region):
            return [part for number in evaluate(operands, is_single) for part in number.parts]

    parts = [part for number in numbers for part in number.parts]
    if not may_narrow(adaptive(f64)) or all(part.constant is not None for part in parts):
        answers = evaluate([cast(number.dtype, number) for number in numbers], is_single=False)
        return tuple(as_type(answer, adaptive(answer.dtype)) for answer in answers)
    types = [f64] * sum(1 + dtype.is_complex for dtype in results)
    op = session.builder.append(Op("deferred", parts, types, adaptive=True, expand=expand), session.location())
    remaining = iter(op.results)
    return tuple(_number(adaptive(dtype), remaining) for dtype in results)


def _single(dtype: DType) -> DType:
    return {f64: f32, c128: c64}.get(dtype, dtype)


def _number(type: NumberType, parts: Any) -> Scalar:
    return Scalar(next(parts), type, next(parts) if type.dtype.is_complex else None)


def continuous(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function whose one result moves little when its arguments do, though it compares them inside.

    Those comparisons are then no reason to compute adaptive arguments in `f64`.
    """

    @in_cpython
    @functools.wraps(function)
    def rule(*numbers: Any) -> Any:
        types = list(map(type_of, numbers))
        result = functools.reduce(lambda a, b: meet(a, b, active().default_float), types)
        if not result.adaptive:
            return call(function, *numbers)
        pairs = zip(numbers, types, strict=True)
        operands = [as_type(number, adaptive(c128 if type.dtype.is_complex else f64)) for number, type in pairs]
        return defer(function, operands, (result.dtype,))[0]

    return rule
