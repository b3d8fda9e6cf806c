"""A mesh of triangles. Each query searches for a triangle, and then works out its floats from that triangle alone."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import gridwork as gw
from gridwork.core.errors import also_builtin
from gridwork.spatial import inputs, ordering
from gridwork.spatial import triangles as geometry
from gridwork.spatial.points import as_points, epsilon, is_finite
from gridwork.spatial.rays import Ray
from gridwork.spatial.tree import Tree, fitted


class Hit(NamedTuple):
    """A place on a mesh: `(1 - u - v) * a + u * b + v * c`, for the corners of `triangle` in their given order.

    `normal` is that triangle's, of length 1, on the side from which they go anticlockwise; or zeros if it has no area.
    If nothing was found, `triangle` is -1, `distance` is infinite, and the rest are zeros.
    """

    distance: Any
    triangle: Any
    u: Any
    v: Any
    normal: Any


class _Triangles(NamedTuple):
    """Each triangle's corners, as a padded row for each axis, so that a ray picks its axes by address."""

    numbers: gw.Tensor
    dims: gw.Static[int] = 3

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.numbers) // 12

    @property
    def real(self) -> Any:
        return self.numbers.dtype

    def rows(self) -> gw.Tensor:
        return self.numbers.reshape(-1, 3, 4).unchecked()

    def corners(self, triangle: int) -> gw.Tensor:
        return self.rows()[triangle].copy()[:, :3]

    def box(self, triangle: int) -> tuple[gw.Tensor, gw.Tensor]:
        """It is a little wide, since a ray may hit a triangle as it is rounded in the ray's frame."""
        corners = self.corners(triangle)
        lower, upper = [gw.array([extreme(*row) for row in corners]) for extreme in (min, max)]
        margin = epsilon(self.real) * (4 * max(*(upper - lower)) + abs(lower) + abs(upper))
        return lower - margin, upper + margin


@inputs.kernel
def _gather(vertices: gw.Tensor, indices: gw.Tensor, out: _Triangles, findings: gw.Tensor) -> None:
    for i in gw.grid.range(len(vertices)):
        if not is_finite([vertices[i, k] for k in range(3)]):
            inputs.note(findings, 0, i)
    for i in gw.grid.range(len(indices)):
        corners = [indices[i, k] for k in range(3)]
        if all(0 <= corner < len(vertices) for corner in corners):
            out.rows()[i] = gw.array([[*[vertices[corner, k] for corner in corners], out.real(0)] for k in range(3)])
        else:
            inputs.note(findings, 1, i)
            out.rows()[i] = 0


def _gathered(ctx: gw.DeviceContext, vertices: gw.Tensor, indices: gw.Tensor) -> tuple[_Triangles, inputs.Findings]:
    def bad_index(row: int) -> Exception:
        found = f"`triangles[{row}]` is {inputs.listed(indices[row])}"
        return also_builtin(IndexError, f"{found}, but there are {len(vertices)} vertices, whose indices start at 0.")

    vertices = inputs.on_device(ctx, vertices, inputs.float_for(ctx, vertices))
    findings = inputs.Findings(ctx, inputs.not_finite("vertices", vertices), bad_index)
    triangles = _Triangles(ctx.empty(12 * len(indices), vertices.dtype))
    _gather[gw.AUTO, inputs.THREADS, ctx](vertices, indices, triangles, findings.slots)
    return triangles, findings


@dataclasses.dataclass(init=False, repr=False, eq=False)
class Mesh:
    """A copy of triangles, in a tree. `vertices` is `(n, 3)`, and `triangles` is `(m, 3)` indices into it."""

    _tree: Tree
    _triangles: _Triangles

    def __init__(self, vertices: Any, triangles: Any) -> None:
        vertices, indices = inputs.rows_of("vertices", vertices, (3,)), inputs.rows_of("triangles", triangles, (3,))
        if len(indices) and not indices.dtype.is_integer:
            raise also_builtin(TypeError, f"`triangles` must hold integer indices, not {indices.dtype}.")
        ctx = inputs.context_for(vertices, indices)
        self._indices, self._vertex_count = ctx.tensor(indices, None if len(indices) else gw.i32), len(vertices)
        self._triangles, findings = _gathered(ctx, vertices, self._indices)
        self._ordering = ordering.order(ctx, self._triangles, findings)
        self._tree = fitted(ctx, self._triangles, self._ordering)

    def refit(self, vertices: Any) -> None:
        """Move the vertices, and keep the tree's shape. Queries stay right, but slow down if neighbours drift apart."""
        ctx, vertices = self._indices.ctx, inputs.rows_of("vertices", vertices, (3,))
        if len(vertices) != self._vertex_count:
            counts = f"{self._vertex_count} vertices, not {len(vertices)}"
            raise also_builtin(ValueError, f"`refit` needs {counts}. Make a new `Mesh`.")
        triangles, findings = _gathered(ctx, vertices, self._indices)
        findings.check()
        self._triangles, self._tree = triangles, fitted(ctx, triangles, self._ordering)

    def __len__(self) -> int:
        return self._triangles.count

    def __repr__(self) -> str:
        return f"<Mesh of {len(self):,} triangles on {self._indices.ctx.device.id}>"

    def cast(self, origin: Any, direction: Any, far: float = math.inf, near: float = 0) -> Hit:
        """In a kernel, the first triangle that `origin + distance * direction` meets, from either side.

        `distance` is from `near` to `far`. No ray slips between triangles that share an edge or a vertex.
        """
        origin, direction = as_points(self._tree.real, 3, origin, direction)
        triangle = self._first_along(origin, direction, near, far)
        return _nothing(origin.dtype) if triangle < 0 else _hit_by_ray(self._triangles, triangle, origin, direction)

    def _first_along(self, origin: gw.Tensor, direction: gw.Tensor, near: Any, far: Any) -> Any:
        ray, frame, found = Ray(origin, direction, near, far), geometry.RayFrame(origin, direction), gw.i64(-1)
        for triangle in self._tree.search(ray.meets):
            crosses, distance, _, _ = frame.crossing(self._triangles.rows()[triangle])
            if crosses & (ray.near <= distance) & (distance <= ray.far):
                ray.far, found = distance, triangle
        return found

    def closest(self, p: Any, far: float = math.inf) -> Hit:
        """In a kernel, the place on the mesh that is nearest to `p`, if one is at most `far` away."""
        (p,) = as_points(self._tree.real, 3, p)
        triangle = self._nearest_to(p, p.dtype(far))
        return _nothing(p.dtype) if triangle < 0 else _hit_by_point(self._triangles, triangle, p)

    def _nearest_to(self, p: gw.Tensor, far: Any) -> Any:
        least, found = far * far if is_finite(p) and far >= 0 else p.dtype(math.nan), gw.i64(-1)

        def is_within_reach(lower: gw.Tensor, upper: gw.Tensor) -> tuple[Any, Any]:
            gap = gw.array([max(lower[k] - p[k], p[k] - upper[k], 0) for k in range(3)])
            return gap @ gap <= least, gap @ gap

        for triangle in self._tree.search(is_within_reach):
            square, _, _ = geometry.nearest(self._triangles.corners(triangle), p)
            if square <= least:
                least, found = square, triangle
        return found

    def contains(self, p: Any) -> bool:
        """In a kernel, whether `p` is inside a closed mesh: whether a ray from it crosses an odd number of triangles.

        They may face either way. A point on the surface may count as either.
        """
        (p,) = as_points(self._tree.real, 3, p)
        is_inside = False
        for triangle in self._tree.overlapping(p, gw.array([p[0], p[1], p.dtype(math.inf)])):
            is_inside ^= geometry.is_above(self._triangles.corners(triangle), p)
        return is_inside


def _hit_by_ray(triangles: _Triangles, triangle: int, origin: gw.Tensor, direction: gw.Tensor) -> Hit:
    _, distance, u, v = geometry.RayFrame(origin, direction).crossing(triangles.rows()[triangle])
    return Hit(distance, triangle, u, v, geometry.normal(triangles.corners(triangle)).astype(origin.dtype))


def _hit_by_point(triangles: _Triangles, triangle: int, p: gw.Tensor) -> Hit:
    corners = triangles.corners(triangle)
    square, u, v = geometry.nearest(corners, p)
    return Hit(math.sqrt(square) if square > 0 else square, triangle, u, v, geometry.normal(corners).astype(p.dtype))


def _nothing(real: Any) -> Hit:
    return Hit(real(math.inf), gw.i64(-1), real(0), real(0), gw.array([real(0)] * 3))
