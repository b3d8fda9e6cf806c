"""A binary tree of boxes, which `Bvh` and `Mesh` share: its nodes, their fitting, and the search through them.

A node is two records, one for each child: its box, and its number. So one aligned read of 64 bytes (in `f32`) decides
about both. Node `k` is the split before position `k` of the ordering, and node 0 has the root as its only child.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import gridwork as gw
from gridwork.spatial import inputs
from gridwork.spatial.ordering import Ordering
from gridwork.spatial.points import floats_in, packed, real_for, word_for

_NOTHING = -(2**31)  # A child is a node, or `~item` for a leaf, or this.

# Whether a search goes into a box, given its corners; and a number, which is least for the one to go into first.
BoxTest = Callable[[gw.Tensor, gw.Tensor], tuple[Any, Any]]


class Tree(NamedTuple):
    words: gw.Tensor
    dims: gw.Static[int]
    height: gw.Static[int]

    @property
    def real(self) -> Any:
        return real_for(self.words.dtype)

    def nodes(self) -> gw.Tensor:
        return self.words.reshape(-1, 2, 2 * self.dims + 2).unchecked()

    def pack(self, lower: Any, upper: Any, child: Any) -> gw.Tensor:
        return packed([*lower, *upper], child, 2 * self.dims + 2)

    def unpack(self, record: gw.Tensor) -> tuple[gw.Tensor, gw.Tensor, Any]:
        dims = self.dims
        return floats_in(record[:dims]), floats_in(record[dims : 2 * dims]), gw.i32(record[2 * dims])

    def search(self, test: BoxTest) -> Iterator[int]:
        """Each item whose box passes `test`, as do all the boxes above it. The test may grow stricter as it goes."""
        nodes, stack = self.nodes(), gw.local(gw.i32, self.height + 1).unchecked()
        stack[0], top, node = _NOTHING, gw.i32(1), gw.i32(0)
        while True:
            # A warp's threads all get to a leaf before any yields, so that they run the caller's code together.
            while node >= 0:
                both = nodes[node].copy()
                (*box, first), (*other_box, second) = self.unpack(both[0]), self.unpack(both[1])
                (takes_first, cost), (takes_second, other_cost) = test(*box), test(*other_box)
                starts_second = ~takes_first | (takes_second & (other_cost < cost))
                node = second if starts_second else first
                if takes_first & takes_second:
                    stack[top] = first if starts_second else second
                    top += 1
                elif ~(takes_first | takes_second):
                    top -= 1
                    node = stack[top]
            if node == _NOTHING:
                return
            yield gw.i64(~node)
            top -= 1
            node = stack[top]

    def overlapping(self, lower: gw.Tensor, upper: gw.Tensor) -> Iterator[int]:
        return self.search(lambda low, high: (((low <= upper) & (lower <= high)).all(), 0))


@inputs.kernel
def _fit(boxes: Any, items: gw.Tensor, depths: gw.Tensor, tree: Tree) -> None:
    """Climb from each leaf. A run of leaves joins the neighbour that it parts from deeper (Apetrei's method), and of
    the two threads that come to a node, the later goes on."""
    nodes, n = tree.nodes(), len(items)
    far_ends = gw.workspace(gw.i32, n + 1)  # One more than where the first run to come to each node ends.
    for side in gw.grid.range(min(n, 1), 2):
        # A ray misses a box that is inside out, and even an infinite box does not overlap a NaN.
        nowhere = gw.array([math.nan, *[math.inf] * (tree.dims - 1)], tree.real)
        nodes[0, side] = tree.pack(nowhere, -nowhere, _NOTHING)
    for leaf in gw.grid.range(n):
        (lower, upper), child, start, stop = boxes.box(items[leaf]), gw.i64(~items[leaf]), leaf, leaf + 1
        while True:
            goes_right = depths[stop] > depths[start]
            node, side = (stop, 1) if goes_right else (start, 0)
            nodes[node, side] = tree.pack(lower, upper, child)
            far_end = gw.atomic.exchange(far_ends, node, (start if goes_right else stop) + 1, order="acq_rel") - 1
            if far_end < 0:
                break
            low, high, _ = tree.unpack(nodes[node, 1 - side].copy())
            lower, upper, child = np.minimum(lower, low), np.maximum(upper, high), node
            start, stop = (start, far_end) if goes_right else (far_end, stop)


def fitted(ctx: gw.DeviceContext, boxes: Any, ordering: Ordering) -> Tree:
    """A new tree of this shape, round these boxes."""
    words = ctx.empty(max(boxes.count, 1) * 2 * (2 * boxes.dims + 2), word_for(boxes.real))
    tree = Tree(words, boxes.dims, ordering.height)
    _fit[gw.AUTO, inputs.THREADS, ctx](boxes, ordering.items, ordering.depths, tree)
    return tree
