"""`fft` and `ifft`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gridwork.core.dtypes import c64, c128, f64
from gridwork.core.errors import also_builtin
from gridwork.ops.builtin import operands, samples
from gridwork.ops.builtin.fft import planner
from gridwork.ops.dispatch.declaring import op

_LONGEST = 1 << 30


@op("gridwork.fft", samples=samples.matrices(np.complex64))
def fft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Any:
    """The discrete Fourier transform along an axis, which is first cut or padded to `n`."""
    return transform("fft", a, n, axis, norm, out)


@op("gridwork.ifft", samples=samples.matrices(np.complex64))
def ifft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Any:
    """The inverse of `fft`."""
    return transform("ifft", a, n, axis, norm, out)


def transform(name: str, a: Any, n: Any, axis: Any, norm: Any, out: Any, is_half: bool = False) -> Any:
    """With `is_half`, only the first `n // 2 + 1` terms are written."""
    x, sign = operands.numbers(name, a), -1 if name.startswith("i") else 1
    axis = operands.one_axis(name, axis, x.ndim)
    n = x.shape[axis] if n is None else operands.integer(f"The `n` of `{name}`", n)
    if not 1 <= n <= _LONGEST:
        raise also_builtin(ValueError, f"`{name}` needs from 1 to 2**30 points, not {n}.")
    powers = {"backward": (1 - sign) / 2, "ortho": 0.5, "forward": (1 + sign) / 2}
    if not (norm is None or (isinstance(norm, str) and norm in powers)):
        raise also_builtin(ValueError, f'`norm` must be "backward", "ortho" or "forward", not {norm!r}.')
    dtype = c128 if x.dtype.real is f64 or x.dtype.kind in "biu" else c64
    destination = operands.Destination(
        name, out, operands.replaced(x.shape, axis, n // 2 + 1 if is_half else n), dtype, x
    )
    if destination.tensor.size:
        queue, scale = destination.queue, n ** -powers[norm or "backward"]
        source, target = (operands.as_rows(queue, item, axis) for item in (x, destination.tensor))
        planner.transform(queue, source[..., :n], target, n, sign, scale)
    return destination.result()
