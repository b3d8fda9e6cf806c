"""One triangle against a ray or a point. These are plain functions of floats, with no search in them.

A triangle is a matrix with a row for each axis, and a column for each corner. Its point `(u, v)` is
`(1 - u - v) * a + u * b + v * c`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import gridwork as gw
from gridwork.spatial.points import epsilon


def _determinant(a: Any, b: Any, c: Any, d: Any) -> Any:
    """`a * d - b * c`, by Kahan's method, which gets its sign exactly."""
    rounded = b * c
    return gw.fma(a, d, -rounded) + gw.fma(-b, c, rounded)


def _weights(x: Any, y: Any) -> gw.Tensor:
    """In the plane, twice the signed area between the origin and the edge that faces each corner."""
    return gw.array([_determinant(x[i], y[i], x[j], y[j]) for i, j in ((1, 2), (2, 0), (0, 1))])


class RayFrame:
    """Coordinates in which a ray is the z axis, as in Woop, Benthin and Wald's watertight test.

    A vertex is rounded alike for each triangle that has it, and the signs are then exact, so no ray slips through.
    """

    def __init__(self, origin: gw.Tensor, direction: gw.Tensor) -> None:
        z = abs(direction).argmax()
        self.axes = (0 if z == 2 else z + 1, 2 if z == 0 else z - 1, z)
        self.origin = [origin[k] for k in self.axes]
        self.direction = gw.array([direction[k] for k in self.axes])
        self.shear = -self.direction[:2] / self.direction[2]

    def crossing(self, triangle: gw.Tensor) -> tuple[Any, Any, Any, Any]:
        """Whether the ray's line goes through a triangle, and if so its `t`, `u` and `v` there."""
        moved = np.stack([triangle[k].copy()[:3] - start for k, start in zip(self.axes, self.origin, strict=True)])
        z = moved[2]
        weights = _weights(*[[gw.fma(self.shear[k], z[i], moved[k, i]) for i in range(3)] for k in range(2)])
        total, zero = weights.sum(), z.dtype(0)
        if not (((weights >= 0).all() | (weights <= 0).all()) & (total != 0)):
            return False, zero, zero, zero
        u, v = weights[1] / total, weights[2] / total
        depth = weights[0] / total * z[0] + u * z[1] + v * z[2]
        # That is only as precise as the farthest corner. The plane gives more for a vast floor, but less for a sliver.
        across = np.cross(moved[:, 1] - moved[:, 0], moved[:, 2] - moved[:, 0])
        if (facing := across @ self.direction) != 0:
            t = across @ moved[:, 0] / facing
            if abs(t * self.direction[2] - depth) <= 16 * epsilon(z.dtype) * max(*abs(z)):
                return True, t, u, v
        return True, depth / self.direction[2], u, v


def is_above(triangle: gw.Tensor, p: gw.Tensor) -> Any:
    """Whether a ray up the z axis from `p` crosses a triangle. At an edge or a corner, it crosses just the triangles
    that it would if it were moved a hair along x, and far less along y."""
    x, y, z = [triangle[k] - p[k] for k in range(3)]
    weights = _weights(x, y)
    edges = enumerate(((1, 2), (2, 0), (0, 1)))
    signs = gw.array([weights[k] or (y[i] - y[j]) or (x[j] - x[i]) for k, (i, j) in edges])
    return ((signs > 0).all() or (signs < 0).all()) and (weights / weights.sum()) @ z > 0


def _across(triangle: gw.Tensor) -> tuple[Any, Any]:
    """The cross product of its sides; and that, scaled to about 1 so that its square stays in range."""
    across = np.cross(triangle[:, 1] - triangle[:, 0], triangle[:, 2] - triangle[:, 0])
    size = abs(across).max()
    return across, across / (size if size > 0 else 1)


def normal(triangle: gw.Tensor) -> gw.Tensor:
    """The unit normal on the side from which its corners go anticlockwise. With no area, it has zeros."""
    _, scaled = _across(triangle)
    square = scaled @ scaled
    return scaled / math.sqrt(square if square > 0 else 1)


def _nearest_on_edge(start: gw.Tensor, side: gw.Tensor) -> tuple[Any, Any]:
    """The squared distance from the origin to a segment, and how far along that is."""
    towards, whole = -(start @ side), side @ side
    share = 0 if towards <= 0 else 1 if towards >= whole else towards / whole
    gap = start + share * side
    return gap @ gap, share


def nearest(triangle: gw.Tensor, p: gw.Tensor) -> tuple[Any, Any, Any]:
    """The squared distance from `p` to a triangle, which may be a segment or a point, and the `u` and `v` there."""
    a, b, c = [triangle[:, k].copy() for k in range(3)]
    ab, ac, from_p = b - a, c - a, a - p
    square, u = _nearest_on_edge(from_p, ab)
    v = p.dtype(0)
    other, share = _nearest_on_edge(from_p, ac)
    if other < square:
        square, u, v = other, 0, share
    other, share = _nearest_on_edge(b - p, c - b)
    if other < square:
        square, u, v = other, 1 - share, share

    across, scaled = _across(triangle)
    if (area := across @ scaled) > 0:
        s, t = np.cross(ac, from_p) @ scaled / area, np.cross(from_p, ab) @ scaled / area
        gap = from_p + s * ab + t * ac
        # In a sliver, `s` and `t` may be mostly rounding, and then an edge is nearer.
        if (s >= 0) & (t >= 0) & (s + t <= 1) & (gap @ gap <= square * (1 + 8 * epsilon(p.dtype))):
            square, u, v = gap @ gap, s, t
    return square, u, v
