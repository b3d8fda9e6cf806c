"""The array API standard's forms of `cumsum` and `cumprod`."""

from __future__ import annotations

from typing import Any

import gridwork.ops as ops
from gridwork.core.errors import also_builtin
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.samples import sampled_op


def _running(name: str, scan: Any, initial: int, a: Any, axis: Any, dtype: Any, out: Any, has_initial: bool) -> Any:
    x = operands.numbers(name, a)
    if axis is None and x.ndim > 1:
        raise also_builtin(ValueError, f"`{name}` needs an `axis`, since the shape is {x.shape}.")
    if not has_initial:
        return scan(x, axis, dtype, out)
    result, axis = scan(x, axis, dtype), operands.one_axis(name, axis or 0, max(x.ndim, 1))
    first = ops.full(operands.replaced(result.shape, axis, 1), initial, result.dtype, device=result.ctx)
    return ops.concat((first, result), axis, out)


@sampled_op(lambda x: (x[0],), rtol=1e-4)
def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Any:
    """The running sum along an axis. With `include_initial`, a zero comes first."""
    return _running("cumulative_sum", ops.cumsum, 0, x, axis, dtype, out, include_initial)


@sampled_op(lambda x: (x[0],), rtol=1e-4)
def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Any:
    """The running product along an axis. With `include_initial`, a one comes first."""
    return _running("cumulative_prod", ops.cumprod, 1, x, axis, dtype, out, include_initial)
