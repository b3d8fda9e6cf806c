"""The rest of NumPy's `fft` module, from `fft` and `ifft`."""

from __future__ import annotations

from typing import Any

import gridwork.ops as ops
from gridwork.core.errors import also_builtin
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.creation.datatypes import default_float
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.ops.builtin.elementwise.indexed import for_each_index
from gridwork.ops.builtin.fft import ops as transforms
from gridwork.ops.builtin.operands import cut
from gridwork.ops.builtin.samples import sampled_op
from gridwork.ops.dispatch.choice import Operand
from gridwork.runtime import recording

_of_reals, _of_complex = sampled_op(lambda x: (x,), rtol=1e-4), sampled_op(lambda x: (x * (1 + 2j),), rtol=1e-4)


def _first_half(name: str, transform: Any, a: Any, n: Any, axis: int, norm: Any) -> Tensor:
    x = operands.numbers(name, a)
    if x.dtype.is_complex:
        raise also_builtin(TypeError, f"`{name}` takes real numbers, not {x.dtype}.")
    if not recording.recorder():  # Graphs and gradients know only `fft` and `ifft`.
        return transforms.transform(name, x, n, axis, norm, None, is_half=True)
    whole, axis = transform(x, n, axis, norm), operands.one_axis(name, axis, x.ndim)
    return ops.contiguous(cut(whole, axis, 0, whole.shape[axis] // 2 + 1))


def _from_half(name: str, transform: Any, a: Any, n: Any, axis: int, norm: Any) -> Tensor:
    """The terms that are left out are the conjugates of others, so the real part needs those others twice."""
    x = operands.numbers(name, a)
    axis = operands.one_axis(name, axis, x.ndim)
    n = 2 * (x.shape[axis] - 1) if n is None else operands.integer(f"The `n` of `{name}`", n)
    x = cut(x, axis, 0, max(n, 0) // 2 + 1)
    dtype = x.dtype if x.dtype.kind in "fc" else default_float(x.device)
    terms = arithmetic.apply(operands.working_type(dtype), (x,))
    cut(terms, axis, 1, (n + 1) // 2).__imul__(2)
    return transform(terms, n, axis, norm).real.copy()


@_of_reals
def rfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The first `n // 2 + 1` terms of the transform of real numbers. The others are their conjugates."""
    return _first_half("rfft", ops.fft, a, n, axis, norm)


@_of_complex
def irfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `rfft`: `n` real numbers, by default an even count."""
    return _from_half("irfft", ops.ifft, a, n, axis, norm)


@_of_complex
def hfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The transform, which is real, of the Hermitian signal of `n` points that starts with `a`."""
    return _from_half("hfft", ops.fft, a, n, axis, norm)


@_of_reals
def ihfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `hfft`."""
    return _first_half("ihfft", ops.ifft, a, n, axis, norm)


def _steps(name: str, a: Any, s: Any, axes: Any) -> list[tuple[int | None, int]]:
    """The length and the axis of each transform."""
    x = operands.numbers(name, a)
    axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
    axes = [operands.one_axis(name, axis, x.ndim) for axis in axes]
    lengths = [None] * len(axes) if s is None else list(s)
    if len(lengths) != len(axes) or not axes:
        raise also_builtin(ValueError, f"`{name}` needs one axis or more, and a length for each, not {s} for {axes}.")
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in zip(lengths, axes, strict=True)]


def _along_each(transform: Any, x: Any, steps: list[tuple[int | None, int]], norm: Any) -> Any:
    for n, axis in reversed(steps):
        x = transform(x, n, axis, norm)
    return x


@_of_complex
def fftn(a: Any, s: Any = None, axes: Any = None, norm: str | None = None) -> Tensor:
    """The transform along several axes, or all, which are first cut or padded to the lengths `s`."""
    return _along_each(ops.fft, a, _steps("fftn", a, s, axes), norm)


@_of_complex
def ifftn(a: Any, s: Any = None, axes: Any = None, norm: str | None = None) -> Tensor:
    """The inverse of `fftn`."""
    return _along_each(ops.ifft, a, _steps("ifftn", a, s, axes), norm)


@_of_reals
def rfftn(a: Any, s: Any = None, axes: Any = None, norm: str | None = None) -> Tensor:
    """`fftn` of real numbers, with half of the last axis as in `rfft`."""
    *others, last = _steps("rfftn", a, s, axes)
    return _along_each(ops.fft, rfft(a, *last, norm), others, norm)


@_of_complex
def irfftn(a: Any, s: Any = None, axes: Any = None, norm: str | None = None) -> Tensor:
    """The inverse of `rfftn`."""
    *others, last = _steps("irfftn", a, s, axes)
    return irfft(_along_each(ops.ifft, a, others, norm), *last, norm)


@for_each_index
def _frequency(index: int, out: Tensor, n: int, first_negative: int, spacing: Any) -> None:
    out[index] = type(spacing)(select(index < first_negative, index, index - n)) * spacing


def _frequencies(n: Any, d: Any, dtype: Any, device: Any, has_negatives: bool) -> Tensor:
    n, d, queue = operands.integer("`n`", n), float(operands.as_given(d)), operands.queue_on(device)
    if n < 1 or not d:
        raise also_builtin(ValueError, f"Frequencies need at least one point and a spacing, not {n} and {d}.")
    working, count = default_float(queue.device), n if has_negatives else n // 2 + 1
    out = transfers.allocate(queue, operands.number_type(dtype) if dtype else working, (count,))
    _frequency(queue, count, out, n, (n + 1) // 2 if has_negatives else count, working(1 / (n * d)))
    return out


@sampled_op(lambda x: (x.size,))
def fftfreq(n: int, d: Operand = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The frequency of each term of `fft`, for `n` points that are `d` apart."""
    return _frequencies(n, d, dtype, device, has_negatives=True)


@sampled_op(lambda x: (x.size,))
def rfftfreq(n: int, d: Operand = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The frequency of each term of `rfft`, for `n` points that are `d` apart."""
    return _frequencies(n, d, dtype, device, has_negatives=False)


def _shifted(name: str, a: Any, axes: Any, sign: int) -> Tensor:
    x = transfers.from_host_data(a)
    axes = operands.some_axes(name, axes, x.ndim)
    return ops.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


@_of_reals
def fftshift(x: Any, axes: Any = None) -> Tensor:
    """A copy with the zero frequency in the middle of these axes, or of all."""
    return _shifted("fftshift", x, axes, 1)


@_of_reals
def ifftshift(x: Any, axes: Any = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)
