"""Rays against boxes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import gridwork as gw
from gridwork.spatial.points import epsilon, is_finite


class Ray:
    """The points `origin + t * direction`, for `t` from `near` to `far`. With a NaN in it, it meets nothing."""

    def __init__(self, origin: gw.Tensor, direction: gw.Tensor, near: Any, far: Any) -> None:
        real = origin.dtype
        self.origin, self.inverse, self.far = origin, 1 / direction, real(far)
        is_valid = is_finite(origin) and is_finite(direction) and real(near) <= self.far
        self.near = real(near) if is_valid else real(math.inf)

    def meets(self, lower: gw.Tensor, upper: gw.Tensor) -> tuple[Any, Any]:
        """Whether it meets a box, and where. Rounding never makes it miss."""
        # A ray that runs in a face's plane gives a NaN there, which both of these pass over, in one instruction.
        later, sooner = (max, min) if gw.target.kind == "cpu" else (np.fmax, np.fmin)
        enters, leaves = self.near, self.far
        for k in gw.unroll(range(len(lower))):
            front, back = (upper[k], lower[k]) if self.inverse[k] < 0 else (lower[k], upper[k])
            enters = later(enters, (front - self.origin[k]) * self.inverse[k])
            leaves = sooner(leaves, (back - self.origin[k]) * self.inverse[k])
        return gw.fma(abs(enters), -8 * epsilon(enters.dtype), enters) <= leaves, enters
