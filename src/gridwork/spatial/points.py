"""Points in kernels, and the records in which they are stored beside integers."""

from __future__ import annotations

from typing import Any

import numpy as np

import gridwork as gw
from gridwork.core.dtypes import DType
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active


@in_cpython
def _expect_kernel() -> None:
    """Tell whoever makes a query on the host where it belongs."""
    active()


def as_points(real: DType, dims: int, *given: Any) -> list[gw.Tensor]:
    """Rows, tuples or small tensors, each read now. They get one type: `real`, or `f64` if any of them has that."""
    _expect_kernel()
    for point in given:
        assert len(point) == dims, f"This query takes {dims} coordinates, but was given {len(point)}"
    rows = [[point[axis] for axis in range(dims)] for point in given]
    widest = sum([x for row in rows for x in row], real(0)).dtype
    return [gw.array([widest(x) for x in row]) for row in rows]


def is_finite(point: Any) -> Any:
    return np.isfinite(gw.array(point)).all()


def epsilon(real: DType) -> Any:
    """The step from 1 to the next float."""
    return real(2.0**-23 if real is gw.f32 else 2.0**-52)


# A record is a row of integers as wide as its floats, so that it is moved whole, 16 bytes at a time.


def word_for(real: DType) -> DType:
    return gw.i32 if real is gw.f32 else gw.i64


def real_for(word: DType) -> DType:
    return gw.f32 if word is gw.i32 else gw.f64


def packed(floats: Any, integer: Any, width: int) -> gw.Tensor:
    word = word_for(floats[0].dtype)
    return gw.array([*[gw.bitcast(x, word) for x in floats], *[word(integer)] * (width - len(floats))])


def floats_in(words: gw.Tensor) -> gw.Tensor:
    return gw.array([gw.bitcast(word, real_for(words.dtype)) for word in words])
