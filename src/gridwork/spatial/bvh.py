"""A bounding volume hierarchy over the caller's boxes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import gridwork as gw
from gridwork.core.errors import also_builtin
from gridwork.spatial import inputs, ordering
from gridwork.spatial.points import as_points
from gridwork.spatial.rays import Ray
from gridwork.spatial.tree import Tree, fitted


class _Boxes(NamedTuple):
    lower: gw.Tensor
    upper: gw.Tensor
    dims: gw.Static[int]

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.lower)

    @property
    def real(self) -> Any:
        return self.lower.dtype

    def box(self, item: int) -> list[gw.Tensor]:
        return [gw.array([corners[item, k] for k in range(self.dims)]) for corners in (self.lower, self.upper)]


@inputs.kernel
def _validate(boxes: _Boxes, findings: gw.Tensor) -> None:
    for item in gw.grid.range(boxes.count):
        lower, upper = boxes.box(item)
        if not (lower <= upper).all():
            inputs.note(findings, 0, item)


def _validated(ctx: gw.DeviceContext, lower: gw.Tensor, upper: gw.Tensor) -> tuple[_Boxes, inputs.Findings]:
    if lower.shape != upper.shape:
        raise also_builtin(ValueError, f"`lower` and `upper` must have one shape, not {lower.shape} and {upper.shape}.")

    def not_a_box(row: int) -> Exception:
        corners = f"`lower[{row}]` is {inputs.listed(lower[row])} and `upper[{row}]` is {inputs.listed(upper[row])}"
        return also_builtin(ValueError, f"{corners}. A box has no NaN, and its `lower` is at most its `upper`.")

    real, findings = inputs.float_for(ctx, lower, upper), inputs.Findings(ctx, not_a_box)
    boxes = _Boxes(inputs.on_device(ctx, lower, real), inputs.on_device(ctx, upper, real), lower.shape[1])
    _validate[gw.AUTO, inputs.THREADS, ctx](boxes, findings.slots)
    return boxes, findings


@dataclasses.dataclass(init=False, repr=False, eq=False)
class Bvh:
    """A tree over a copy of boxes, whose corners are two `(n, 3)` or `(n, 2)` arrays. A box includes its faces."""

    _tree: Tree
    _count: int

    def __init__(self, lower: Any, upper: Any) -> None:
        lower, upper = inputs.rows_of("lower", lower, (2, 3)), inputs.rows_of("upper", upper, (2, 3))
        ctx = inputs.context_for(lower, upper)
        boxes, findings = _validated(ctx, lower, upper)
        self._ordering = ordering.order(ctx, boxes, findings)
        self._tree, self._count = fitted(ctx, boxes, self._ordering), len(lower)

    def refit(self, lower: Any, upper: Any) -> None:
        """Move the boxes, and keep the tree's shape. Queries stay right, but slow down if neighbours drift apart."""
        ctx, widths = self._tree.words.ctx, (self._tree.dims,)
        lower, upper = inputs.rows_of("lower", lower, widths), inputs.rows_of("upper", upper, widths)
        if len(lower) != len(self):
            raise also_builtin(ValueError, f"`refit` needs {len(self)} boxes, not {len(lower)}. Make a new `Bvh`.")
        boxes, findings = _validated(ctx, lower, upper)
        findings.check()
        self._tree = fitted(ctx, boxes, self._ordering)

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<Bvh of {len(self):,} boxes on {self._tree.words.ctx.device.id}>"

    def overlapping(self, lower: Any, upper: Any) -> Iterator[int]:
        """In a kernel, the index of each box that overlaps or touches this one."""
        return self._tree.overlapping(*as_points(self._tree.real, self._tree.dims, lower, upper))

    def along(self, origin: Any, direction: Any, far: float = math.inf) -> Iterator[int]:
        """In a kernel, the index of each box that `origin + t * direction` meets, for `t` from 0 to `far`.

        Nearer boxes tend to come first. One that the ray misses by no more than a rounding error may be included.
        """
        origin, direction = as_points(self._tree.real, self._tree.dims, origin, direction)
        return self._tree.search(Ray(origin, direction, 0, far).meets)
