"""The reverse of a call that has its own backward function."""

from __future__ import annotations

from typing import Any

from gridwork.core.errors import CompileError
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.session import active
from gridwork.frontend.values import NUMBERS, Scalar, describe, scalar, type_of
from gridwork.ir.nodes import Op, Region, Value, walk
from gridwork.lang.custom_gradients import map_small, small_numbers, writes_outside
from gridwork.lang.differentiable import values_in, with_values
from gridwork.lang.numbers.conversion import cast
from gridwork.lib.autodiff.emitting import gradient_type, zero
from gridwork.lib.autodiff.rules import linalg


def is_float(number: Any) -> bool:
    return type_of(number).dtype.kind in "fc"


def as_number(like: Any, parts: Any) -> Any:
    """The gradient of a number like that, from those of its parts, which are taken from an iterator and may be None."""
    found = [next(parts) for _ in values_in(like)]
    if not (isinstance(like, Scalar) and is_float(like)):
        return cast(type_of(like).dtype, 0)
    dtype = gradient_type(like.dtype)
    values = [value or zero(dtype.real) for value in found]
    return Scalar(values[0], type_of(scalar(values[0]))._replace(dtype=dtype), *values[1:])


def as_parts(like: Any, gradient: Any, what: str) -> list[Value | None]:
    """The gradient of each IR value in `like`. One number, or None, stands for all."""
    numbers = small_numbers(like)
    given = [gradient] * len(numbers) if gradient is None or isinstance(gradient, NUMBERS) else small_numbers(gradient)
    if len(given) != len(numbers):
        raise TypeError(f"{what} must hold {len(numbers)} numbers, but this is {describe(gradient)} of {len(given)}.")
    parts: list[Value | None] = []
    for number, own in zip(numbers, given, strict=True):
        has_one = own is not None and isinstance(number, Scalar) and is_float(number)
        parts += cast(gradient_type(number.dtype), own).parts if has_one else [None] * len(values_in(number))
    return parts


def reverse(op: Op, seeds: list[Any]) -> list[Value | None]:
    callee, builder, region = op.attrs["callee"], active().builder, Region()
    backward, args, out = callee.rule
    operands, results, given = iter(op.operands), iter(op.results), iter(seeds)
    with builder.inside(region):
        gradient = map_small(lambda number: as_number(number, given), out)
        args = map_small(lambda number: with_values(number, operands), args)
        out = map_small(lambda number: with_values(number, results), out)
        found = call(getattr(linalg, backward) if isinstance(backward, str) else backward, gradient, out, *args)
        if not isinstance(found, tuple | list) or len(found) != len(args):
            problem = (
                f"The backward function of `{callee.name}` must give a tuple of {len(args)}, one for each argument"
            )
            raise CompileError(f"{problem}, but it gives {describe(found)}.", op.location)
        try:
            parts = [
                x for pair in zip(args, found, strict=True) for x in as_parts(*pair, "The gradient of an argument")
            ]
        except TypeError as error:
            raise CompileError(str(error), op.location) from None
    if writes_outside(region.ops):
        raise CompileError(f"The backward function of `{callee.name}` cannot write to memory.", op.location)
    # Large tensors were passed as they were when the call was made.
    renamed = dict(zip(callee.parameters[callee.inputs :], op.operands[callee.inputs :], strict=True))
    for inner in walk(region.ops):
        inner.operands = [renamed.get(value, value) for value in inner.operands]
    builder.region.ops += region.ops
    return [part and renamed.get(part, part) for part in parts]
