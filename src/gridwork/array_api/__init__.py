"""The Python array API standard, 2024.12, with its `fft` extension. Nearly every function is one of `gw.ops`."""

from __future__ import annotations

import math
import operator
from typing import Any

from gridwork import ops
from gridwork.array_api import fft
from gridwork.array_api.inspection import STANDARD_TYPES, Info
from gridwork.core.dtypes import bf16, f16
from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin.sort.searching import falling_order

__array_api_version__ = "2024.12"
__array_namespace_info__ = Info
e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None

_TYPES = STANDARD_TYPES | {"float16": f16, "bfloat16": bf16}
_OPS = """abs acos acosh add all any arange argmax argmin asarray asin asinh astype atan atan2 atanh bitwise_and
    bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor broadcast_arrays broadcast_shapes
    broadcast_to can_cast ceil concat conj copysign cos cosh count_nonzero cumulative_prod cumulative_sum diff divide
    empty empty_like equal exp expand_dims expm1 eye finfo flip floor floor_divide from_dlpack full full_like greater
    greater_equal hypot iinfo imag isdtype isfinite isin isinf isnan less less_equal linspace log log10 log1p log2
    logaddexp logical_and logical_not logical_or logical_xor matmul matrix_transpose max maximum mean meshgrid min
    minimum moveaxis multiply negative nextafter nonzero not_equal ones ones_like permute_dims positive pow prod real
    reciprocal remainder repeat reshape result_type roll round searchsorted sign signbit sin sinh sqrt square squeeze
    stack std subtract sum take take_along_axis tan tanh tensordot tile tril triu trunc unique_all unique_counts
    unique_inverse unique_values unstack var vecdot where zeros zeros_like""".split()
__all__ = ["__array_api_version__", "__array_namespace_info__", "argsort", "clip", "e", "fft", "inf", "nan"]
__all__ += ["newaxis", "pi", "sort", *_TYPES, *_OPS]


def __getattr__(name: str) -> Any:
    """An op is made when it is first wanted."""
    if name not in _TYPES and name not in _OPS:
        raise AttributeError(f"module 'gridwork.array_api' has no attribute {name!r}")
    return _TYPES.get(name) or globals().setdefault(name, getattr(ops, name))


def __dir__() -> list[str]:
    return __all__


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """`x` kept within the bounds that are given, in its own type."""
    x = ops.asarray(x)
    return x.copy() if min is None and max is None else ops.clip(x, min, max).astype(x.dtype, copy=False)


def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """A sorted copy. It is always stable, and NaN is the greatest."""
    axis = operator.index(axis)
    return ops.flip(ops.sort(ops.flip(x, axis), axis), axis).copy() if descending else ops.sort(x, axis)


def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that would sort along an axis. It is always stable, and NaN is the greatest."""
    return falling_order(ops.asarray(x), axis) if descending else ops.argsort(x, axis)
