"""The gradients of the ops that are not made of others. Each takes its result's gradient, in at least 32 bits."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gridwork import ops
from gridwork.core.dtypes import DType, bf16, f16, f32
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import Scalar
from gridwork.lang.numbers.conversion import cast, select
from gridwork.lib.autodiff.functions import slope_times

# Elementwise.

_SIGNS = {"add": (1, 1), "sub": (1, -1), "subtract": (1, -1), "pos": (1,), "positive": (1,)}
_SIGNS |= {"neg": (-1,), "negative": (-1,)}


def signs_of(function: Any) -> tuple[int, ...] | None:
    """For a function that only adds, subtracts or converts, the slope along each operand."""
    name = getattr(function, "__name__", "")
    is_built_in = function in (getattr(operator, name, None), vars(np).get(name))
    return (1,) if isinstance(function, DType) else _SIGNS.get(name) if is_built_in else None


def times(gradient: Any, slope: Any) -> Any:
    """A zero gradient beats a slope that is not finite."""
    return select(gradient == 0, 0, gradient * slope.conjugate())


@functools.lru_cache(maxsize=1024)
def pullback(function: Any, place: int) -> Callable[..., Any]:
    """Kernel code that takes an element's gradient and its operands, and gives one operand's gradient."""

    def of_operand(gradient: Any, *numbers: Any) -> Any:
        return _no_wider(slope_times(gradient, function, place, numbers), numbers[place], gradient)

    return of_operand


@in_cpython
def _no_wider(found: Scalar, number: Scalar, gradient: Scalar) -> Any:
    """A Python number's needs no more bits than the tensors' have."""
    return cast(gradient.dtype if found.dtype.is_complex else gradient.dtype.real, found) if number.type.weak else found


def by_parts(gradient: Any, of_real: Any, of_imaginary: Any) -> Any:
    return select(gradient == 0, 0, gradient.real * of_real + gradient.imag * of_imaginary)


# Reductions. The gradient and the result keep their axes.


def _wins(x: Any, extreme: Any) -> Any:
    return (x == extreme) | (x != x)


def _share(gradient: Any, wins: Any, winners: Any) -> Any:
    return select(wins, gradient / gradient.dtype(winners), 0)


def _one_for_zero(x: Any, like: Any) -> Any:
    return like.dtype(select(x == 0, 1, x))


def _of_factor(gradient: Any, x: Any, rest: Any, zeros: Any) -> Any:
    return select(zeros == int(x == 0), times(gradient, rest / _one_for_zero(x, gradient)), 0)


def reduction(name: str, gradient: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if name == "prod":
        rest = ops.prod(ops.map(_one_for_zero, x, gradient), axes, keepdims=True)
        return ops.map(_of_factor, gradient, x, rest, ops.sum(x == 0, axes, keepdims=True))
    wins = ops.map(_wins, x, getattr(ops, name)(x, axes, keepdims=True))
    return ops.map(_share, gradient, wins, ops.sum(wins, axes, keepdims=True))


# Products.


def matmul(
    gradient: Tensor, other: Tensor, place: int, shapes: Sequence[Any], is_narrow: bool, precision: Any
) -> Tensor:
    """The gradient of the factor in that place. It may have more leading axes, along which it is to be summed."""
    if len(shapes[1]) == 1:
        gradient, other = gradient[..., None], other[:, None] if place == 0 else other
    if len(shapes[0]) == 1:
        gradient, other = gradient[..., None, :], other[None] if place == 1 else other
    dtype, other = gradient.dtype, ops.conj(other) if other.dtype.is_complex else other
    # It stays on tensor cores. An `f16` has too little range for a gradient, but `tf32` has its precision.
    working = bf16 if is_narrow and other.dtype is not f16 else dtype
    gradient, other = (x if x.dtype is working else x.astype(working) for x in (gradient, other))
    options = {"dtype": dtype, "precision": "tf32" if is_narrow and working is f32 else precision}
    if place == 0:
        found = ops.matmul(gradient, ops.matrix_transpose(other), **options)
        return found[..., 0, :] if len(shapes[0]) == 1 else found
    if len(shapes[1]) <= 2:  # The batch is then summed as part of the product.
        gradient, other = (ops.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in (gradient, other))
    found = ops.matmul(ops.matrix_transpose(other), gradient, **options)
    return found[..., 0] if len(shapes[1]) == 1 else found


# Ops of one array. Each also takes that array, as it was if `NEEDS_VALUES` has the op, and the op's options.


def _softmax(gradient: Tensor, x: Tensor, axis: int) -> Tensor:
    shares = ops.softmax(x if x.dtype is gradient.dtype else x.astype(gradient.dtype), axis)
    return shares * (gradient - ops.sum(ops.map(times, shares, gradient), axis, keepdims=True))


def _sums_from_the_end(x: Tensor, axis: int, exclusive: bool = False) -> Tensor:
    return ops.flip(ops.cumsum(ops.flip(x, axis), axis, exclusive=exclusive), axis)


def _cumsum(gradient: Tensor, x: Any, axis: Any, exclusive: bool, **_: Any) -> Tensor:
    return ops.reshape(_sums_from_the_end(gradient, axis or 0, exclusive), x.shape)


def _cumprod(gradient: Tensor, x: Tensor, axis: Any, **_: Any) -> Tensor:
    """Each product is divided by one of its factors; but the first zero is left out of the products instead."""
    factors, axis = ops.reshape(x, gradient.shape).astype(gradient.dtype), axis or 0
    factors = ops.conj(factors) if factors.dtype.is_complex else factors
    zeros = ops.cumsum(factors == 0, axis)
    without = ops.where((zeros == 1) & (factors == 0), 1, factors)
    plain, past = (_sums_from_the_end(gradient * ops.cumprod(row, axis), axis) for row in (factors, without))
    found = ops.where(zeros == 0, plain / without, ops.where((zeros == 1) & (factors == 0), past, 0))
    return ops.reshape(found, x.shape)


def _fourier(inverse: str, gradient: Tensor, x: Any, axis: int, norm: Any, **_: Any) -> Tensor:
    other = {"backward": "forward", "forward": "backward", "ortho": "ortho"}[norm or "backward"]
    whole, found = getattr(ops, inverse)(gradient, axis=axis, norm=other), gradient.ctx.zeros(x.shape, gradient.dtype)
    common = (*[slice(None)] * (axis % whole.ndim), slice(min(whole.shape[axis], x.shape[axis])))
    found[common] = whole[common]
    return found


OF_ONE_ARRAY: dict[str, Callable[..., Tensor]] = {
    "softmax": _softmax,
    "cumsum": _cumsum,
    "cumprod": _cumprod,
    "fft": functools.partial(_fourier, "ifft"),
    "ifft": functools.partial(_fourier, "fft"),
}
NEEDS_VALUES = ("softmax", "cumprod")
