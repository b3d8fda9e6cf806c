"""Describes a function's result in terms of a plan's outputs and of what the call reached, so it can be made again."""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs import numbers, trees
from gridwork.graphs.reach.objects import is_atom, is_number
from gridwork.graphs.reach.walk import Reach
from gridwork.graphs.recorder import CannotRecord, Recorder
from gridwork.jit.specs import StaticSpec

OUTPUT, REACHED, ARRAY, VIEW, NUMBER = range(5)
Made = tuple[Any, Any, Layout]  # An output's memory, type and layout.


class Template(NamedTuple):
    tree: trees.Tree
    order: list[int]  # For each leaf, its part. One tensor may be returned twice.
    # Each has its source, its place there, and for a view its type, layout and offset.
    parts: list[tuple[int, int, Any]]

    def fill(self, outputs: Sequence[Tensor], values: Sequence[Any], given: Sequence[Any]) -> Any:
        """`values` are those of the guards' steps, and `given` has the result's own numbers."""
        made = []
        for source, place, view in self.parts:
            if source == OUTPUT:
                made.append(outputs[place] if view is None else _view_of(outputs[place], *view))
            elif source == NUMBER:
                made.append(given[place])
            elif source == REACHED or (source == ARRAY and type(values[place]) is Tensor):
                made.append(values[place])
            else:
                made.append(Tensor(values[place]) if source == ARRAY else _view_of(Tensor(values[place]), *view))
        return made[0] if self.tree is None else trees.rebuild(self.tree, map(made.__getitem__, self.order))


def _view_of(base: Tensor, dtype: DType, layout: Layout, offset: int) -> Tensor:
    return Tensor._make(base._storage, dtype, layout, base._offset * base.dtype.itemsize // dtype.itemsize + offset)


def template_of(
    result: Any, made: Sequence[Made], recorder: Recorder, reach: Reach, original: Callable[[Any], Any]
) -> tuple[Template, list[Any]] | None:
    """Also gives the numbers in it. None if it holds a new object that cannot be made again.

    `made` has the outputs, and `original` gives the container that a copy stands for.
    """
    outputs = {id(memory): place for place, (memory, _, _) in enumerate(made)}
    layouts = [(dtype, layout, 0) for _, dtype, layout in made]
    parts, given, tensors, containers = list[Any](), list[Any](), dict[int, int](), set[int]()

    def part(*described: Any) -> list[int]:
        parts.append(described)
        return [len(parts) - 1]

    def tensor(item: Tensor) -> list[int]:
        view = item.dtype, item.layout, item._offset
        if (place := outputs.get(id(item._storage))) is not None:
            return part(OUTPUT, place, None if view == layouts[place] and id(item._storage) not in containers else view)
        if (origin := recorder.origin_of(item)) is None:
            raise CannotRecord
        is_whole = item is reach.arrays[origin.place]
        return part(ARRAY, origin.place, None) if is_whole else part(VIEW, origin.place, (*view[:2], origin.offset))

    def as_leaf(item: Any) -> Any:
        if type(item) is Tensor:
            if id(item) not in tensors:
                tensors[id(item)] = tensor(item)[0]
                containers.add(id(item._storage))
            return [tensors[id(item)]]
        if type(item) is numbers.Number or is_number(item):
            given.append(item)
            return part(NUMBER, len(given) - 1, None)
        if is_atom(item) or isinstance(item, DType | Layout | enum.Enum):
            return StaticSpec(item)
        if (place := reach.places.get(id(original(item)))) is not None:
            return part(REACHED, place, None)
        is_plain = type(item) is Pointer or (trees.is_container(item) and type(item) is not collections.defaultdict)
        if not is_plain or id(item) in containers or not all(map(is_atom, trees.parts_of(item) or ())):
            raise CannotRecord
        containers.update([id(item)] * (not isinstance(item, tuple)))
        return None

    leaves: list[list[int]] = []
    try:
        tree = trees.flatten(result, as_leaf, leaves)
    except CannotRecord:
        return None
    return Template(tree, [leaf[0] for leaf in leaves], parts), given


def in_order(memories: list[Any], result: Any, reach: Reach) -> list[Any]:
    """Those that are returned come first, in the result's order."""
    if len(memories) < 2:
        return memories
    ranks: dict[int, int] = {}
    for tensor in tensors_in(result, set(reach.places)):
        ranks.setdefault(id(tensor._storage), len(ranks))
    return sorted(memories, key=lambda memory: ranks.get(id(memory), len(ranks)))


def tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if type(value) is Tensor:
        yield value
    elif id(value) not in seen and (parts := trees.parts_of(value)):
        seen.add(id(value))
        for part in parts.values():
            yield from tensors_in(part, seen)
