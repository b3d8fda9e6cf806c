"""Operations that some hardware has an instruction for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import DType
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, scalar, storage_of
from gridwork.ir.nodes import constant
from gridwork.ir.ops.declaration import ARITHMETIC, declare

PORTABLE: set[str] = set()  # The intrinsics that a target may do without.


def intrinsic(
    result: DType | None = None, cost: int = 1, fold: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare a pure IR operation with the function's name, on typed `Scalar`s that the caller has converted.

    The result has the type of the first operand unless `result` is given. The function's body is kernel code, used
    for constants and on the targets that do not list it in `intrinsics`. With `fold`, which computes constants in
    Python, there is no such body, and every target must have the operation.
    """

    def register(body: Callable[..., Any]) -> Callable[..., Any]:
        name = body.__name__
        declare(ARITHMETIC._replace(cost=cost), {name: body.__doc__ or ""})
        if not fold:
            PORTABLE.add(name)

        @in_cpython
        @functools.wraps(body)
        def emit(*operands: Scalar) -> Any:
            session, dtype = active(), result or operands[0].dtype
            numbers = [operand.value.constant for operand in operands]
            if fold and None not in numbers:
                return scalar(constant(fold(*numbers), dtype))
            if not fold and (None not in numbers or name not in session.target.intrinsics):
                return call(body, *operands)
            values = (operand.value for operand in operands)
            return scalar(session.builder.pure(name, *values, type=storage_of(dtype)), dtype)

        return emit

    return register
