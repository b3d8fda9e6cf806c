"""`math.fsum`: each float is added to one long fixed-point number, which is rounded once at the end."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from gridwork.core.dtypes import f32, i32, i64, u32, u64
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import builtin, in_cpython
from gridwork.frontend.values import type_of
from gridwork.lang.differentiable import with_gradient_of, without_gradient
from gridwork.lang.math.basic import choose, isfinite
from gridwork.lang.math.dispatch import float_type
from gridwork.lang.math.floats import format_of
from gridwork.lang.math.integers import clz
from gridwork.lang.math.representation import times_power_of_two
from gridwork.lang.numbers.conversion import as_type, bitcast, cast, is_narrow_float
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import local

# A limb stands for 32 bits. The upper half of its `i64` holds the carries of many additions.
_LIMBS, _MASK, _CARRY_EVERY = 70, 2**32 - 1, 2**30
_LOWEST = -1074 - 64  # The exponent of the first bit. Two limbs below the least `f64` let any three be read together.


@builtin(math.fsum)
def fsum(items: Any, /) -> Any:
    if isinstance(items, tuple | list) and all(isinstance(item, int | float) for item in items):
        with contextlib.suppress(ValueError, OverflowError):  # A kernel's floats never raise.
            return math.fsum(items)
    return call(_exact_sum, items)


def _exact_sum(items: Any) -> Any:
    limbs, count = local(i64, _LIMBS).unchecked(), i64(0)
    for index in unroll(range(_LIMBS), by=1):
        limbs[index] = 0
    not_finite = plain = 0.0  # They also take the result's type. The plain sum is only for the gradient.
    for item in items:
        x = _as_float(item)
        not_finite += choose(isfinite(x), 0, x)
        plain += x
        _add(limbs, without_gradient(_typed(x)))
        count += 1
        if count % _CARRY_EVERY == 0:
            _carry(limbs, 1)
    total = choose(not_finite == 0, _like(not_finite, _rounded(limbs, _typed(not_finite))), not_finite)
    return with_gradient_of(plain, total)


@in_cpython
def _as_float(item: Any) -> Any:
    result = float_type("fsum", item)
    return cast(f32, item) if is_narrow_float(result.dtype) else as_type(item, result)


@in_cpython
def _typed(x: Any) -> Any:
    return cast(type_of(x).dtype, x)


@in_cpython
def _like(model: Any, x: Any) -> Any:
    return as_type(x, type_of(model)._replace(span=None))


def _add(limbs: Any, x: Any) -> None:
    form, bits = format_of(x), u64(bitcast(x, x.dtype.unsigned))
    exponent = i64(bits >> form.fraction_bits) & (2 * form.bias + 1)
    significand = bits & ((1 << form.fraction_bits) - 1) | u64(exponent != 0) << form.fraction_bits
    limb, shift = divmod(max(exponent, 1) - form.bias - form.fraction_bits - _LOWEST, 32)
    sign = 1 - 2 * i64(bits >> (x.dtype.bits - 1))
    for index, part in enumerate((significand << shift, significand >> (32 - shift), significand >> (64 - shift))):
        limbs[limb + index] += sign * i64(part & _MASK)


def _carry(limbs: Any, sign: Any) -> None:
    """Multiply by `sign`, and leave each limb but the last with 32 bits."""
    carry = i64(0)
    for index in unroll(range(_LIMBS - 1), by=1):
        carry += sign * limbs[index]
        limbs[index] = carry & _MASK
        carry >>= 32
    limbs[_LIMBS - 1] = sign * limbs[_LIMBS - 1] + carry


def _rounded(limbs: Any, model: Any) -> Any:
    _carry(limbs, 1)
    sign = limbs[_LIMBS - 1] >> 63 | 1
    _carry(limbs, sign)
    top, bottom = i64(2), i64(_LIMBS)
    for index in unroll(range(2, _LIMBS), by=1):
        if limbs[index]:
            top, bottom = index, min(bottom, index)
    shift = clz(u32(limbs[top]))
    third = u64(limbs[top - 2]) << shift
    leading = u64(limbs[top] << 32 | limbs[top - 1]) << shift | third >> 32
    is_inexact = (bottom < top - 2) | (third & _MASK != 0)  # As the last bit, this settles what would look like a tie.
    size = model.dtype(leading | u64(is_inexact))
    return times_power_of_two(size * sign, i32(32 * (top - 1) - shift + _LOWEST))
