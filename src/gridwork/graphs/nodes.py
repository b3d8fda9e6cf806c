"""One step of a graph, and what memory it may touch."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any

from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.runtime.device import Queue
from gridwork.runtime.storage import address_of


class Kind(enum.Enum):
    INPUT = "an array argument"
    CONSTANT = "an array that the function found elsewhere"
    EMPTY = "new memory"
    VIEW = "(base)"
    ELEMENTWISE = "(*operands)"
    REDUCTION = "(operand)"
    MATMUL = "(a, b), and what its epilogue reads"
    CALL = "an op, which the registry carries out"
    FUSED = "one kernel for several steps"
    ITEM = "(a step with several results)"
    STORE = "(destination, source)"
    LAUNCH = "a kernel"


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One step of a graph: an `op`, with its `inputs` and `attrs`.

    `inputs` holds nodes and numbers. A step with no result, or with several, has no `shape` or `dtype`.
    """

    __module__ = "gridwork"

    op: str
    inputs: tuple[Any, ...]
    shape: Any
    dtype: DType | None
    attrs: dict[str, Any]  # What else decides the result, such as `axes`.
    _kind: Kind
    _queue: Queue | None = None
    _details: Any = None  # What it takes to carry the step out.
    _strides: tuple[int, ...] | None = None  # If it is not row-major.
    _region: Any = None  # Arrays from outside that overlap have the same one.
    _traced_as: Any = None  # Its op, shapes and types, by which a transform's mistakes are found.

    @property
    def _layout(self) -> Layout:
        return _layout_of(self.shape, self._strides)

    @property
    def _arrays(self) -> list[Node]:
        return [item for item in self.inputs if type(item) is Node]

    def __repr__(self) -> str:
        return f"<node {self.op}{'' if self.dtype is None else f': {self.dtype}{list(self.shape)}'}>"


@functools.lru_cache(maxsize=1024)
def _layout_of(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Layout:
    return Layout.row_major(*shape) if strides is None else Layout._trusted(shape, strides)


def span_of(tensor: Tensor) -> tuple[int, int]:
    """The first byte that a strided tensor's elements take, and the one after the last."""
    start, size, layout = address_of(tensor), tensor.dtype.itemsize, tensor.layout
    lowest, end = _reach_of(layout.shape, layout.strides)
    return start + lowest * size, start + end * size


@functools.lru_cache(maxsize=1024)
def _reach_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    layout = Layout._trusted(shape, strides)
    return layout._lowest_offset(), layout.cosize


def regions_of(tensors: Sequence[Tensor]) -> list[int]:
    """For each, the place of the first that it may overlap, directly or through others."""
    regions, spans = [0] * len(tensors), list(map(span_of, tensors))
    first = reach = -1
    for place in sorted(range(len(tensors)), key=spans.__getitem__):
        first = place if spans[place][0] >= reach else first
        regions[place], reach = first, max(reach, spans[place][1])
    firsts: dict[int, int] = {}
    return [firsts.setdefault(region, place) for place, region in enumerate(regions)]


ANYWHERE = "anywhere"  # The region of a result that another package's op gave, which may be a view of anything.


def root_of(node: Node) -> Node:
    while node._kind is Kind.VIEW:
        node = node.inputs[0]
    return node


def may_alias(a: Node, b: Node) -> bool:
    a, b = root_of(a), root_of(b)
    return a is b or ANYWHERE in (a._region, b._region) or (a._region is not None and a._region == b._region)


def view_key(node: Node) -> Any:
    """Equal for two nodes only if they are the same elements, in the same places."""
    offset = node.attrs["offset"] if node._kind is Kind.VIEW else 0
    base = node.inputs[0] if node._kind is Kind.VIEW else node
    return base, node.dtype, node.shape, node._layout.strides, offset


def written_by(node: Node) -> list[Node]:
    if node._kind in (Kind.FUSED, Kind.LAUNCH):
        return [node.inputs[place] for place in node._details.stores]
    if node._kind is Kind.STORE:
        return [node.inputs[0]]
    return node._arrays if has_unknown_effects(node) else []


def has_unknown_effects(node: Node) -> bool:
    """A kernel may print or fail, and only gridwork's own ops are known to leave their arguments alone."""
    return node._kind is Kind.LAUNCH or (node._kind is Kind.CALL and node.attrs["_is_foreign"])


def is_opaque(node: Node) -> bool:
    """Whether it is a user's op that has yet to run, so that nothing is known of its result."""
    return node._kind is Kind.CALL and node.attrs["_results"] is None


def must_stay_before(first: Node, second: Node) -> bool:
    """Whether one writes to memory that the other uses. A view touches none."""
    if Kind.VIEW in (first._kind, second._kind):
        return False
    if has_unknown_effects(first) and has_unknown_effects(second):
        return True
    for a, b in ((first, second), (second, first)):
        if has_unknown_effects(a) and a._kind is Kind.CALL and b._arrays:  # It may have kept an array from before.
            return True
        if any(may_alias(written, used) for written in written_by(a) for used in b._arrays):
            return True
    return False
