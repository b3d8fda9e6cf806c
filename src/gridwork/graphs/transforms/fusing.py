"""Gathers elementwise steps, stores and reductions into kernels, from the last step backwards."""

from __future__ import annotations

import math

from gridwork.graphs import programs
from gridwork.graphs.nodes import Kind, Node, may_alias, must_stay_before, root_of, view_key
from gridwork.graphs.programs import Level, Space
from gridwork.graphs.structure import Graph

_MOST_STEPS, _MOST_ARRAYS = 100, 24  # More would take long to compile, or would not fit a launch's arguments.


def _is_fusible(node: Node) -> bool:
    arrays = [node, *node._arrays] if node.dtype else node._arrays
    if node._queue is None or any(item.dtype is None or item.dtype.kind == "V" or 0 in item.shape for item in arrays):
        return False
    if node._kind is Kind.STORE:  # The host converts by NumPy's rules, and a broadcast destination is a race.
        target = node.inputs[0]
        return all(step or extent == 1 for extent, step in zip(target.shape, target._layout.strides, strict=True))
    if node._kind is Kind.REDUCTION:
        return not node.op.startswith("arg") and bool(node.attrs["axes"])
    return node._kind is Kind.ELEMENTWISE or _only_adds_axes(node)


def _only_adds_axes(node: Node) -> bool:
    if node._kind is not Kind.VIEW or node.attrs["offset"] or node.dtype is not node.inputs[0].dtype:
        return False
    base = node.inputs[0]
    return node._layout._is_dense() and base._strides is None and math.prod(node.shape) == math.prod(base.shape)


def _shape_of(node: Node) -> tuple[int, ...]:
    return node.inputs[0].shape if node._kind is Kind.STORE else node.shape


def fuse(graph: Graph) -> Graph:
    place = len(graph.nodes)
    while (place := place - 1) >= 0:
        last = graph.nodes[place]
        if last._kind is Kind.VIEW or not _is_fusible(last):
            continue
        groups = (_Group(graph, space, place) for space in _spaces_for(last))
        group = next((group for group in groups if group.is_whole()), None)
        if group and len(group.levels) > 1:
            place = programs.install(graph, group.space, dict(reversed(group.levels.items())), place)
    return graph


def _spaces_for(last: Node) -> list[Space]:
    """Those of the nearest reductions that lead to this step; and then its own, with none."""
    spaces, pending, seen = [], [last], {last}
    for node in pending:
        if node._kind is Kind.REDUCTION:
            spaces.append(Space(node.inputs[0].shape, node.attrs["axes"]))
            continue
        pending += (fresh := [item for item in node._arrays if item not in seen and _is_fusible(item)])
        seen.update(fresh)
    return [*list(dict.fromkeys(spaces))[:3], Space(_shape_of(last), ())]


class _Group:
    """The steps that can be done where the one at `place` stands."""

    def __init__(self, graph: Graph, space: Space, place: int) -> None:
        self.graph, self.space, self.last = graph, space, graph.nodes[place]
        self.levels: dict[Node, Level] = {}
        self.needed: set[Node] = set()
        self.passed: list[Node] = []  # What stays between a member and the group.
        self.used_later = {item for node in graph.nodes[place + 1 :] for item in node._arrays}
        self.used_later.update(item for item in graph.outputs if type(item) is Node)
        for node in graph.nodes[place::-1]:
            if (
                (node is self.last or self._is_related(node))
                and (level := self._level_of(node))
                and self._can_move(node)
            ):
                self.levels[node] = level
                self.needed.update(node._arrays)
            elif node is self.last:
                break
            else:
                self.passed.append(node)

    def is_whole(self) -> bool:
        has_reduction = any(node._kind is Kind.REDUCTION for node in self.levels)
        views = [node for node in self.levels if node._kind is Kind.VIEW]
        return (
            bool(self.levels)
            and has_reduction == bool(self.space.axes)
            and all(x.inputs[0] in self.levels for x in views)
        )

    def _is_related(self, node: Node) -> bool:
        is_full = len(self.levels) >= _MOST_STEPS or len(self.needed - self.levels.keys()) >= _MOST_ARRAYS
        if is_full or not _is_fusible(node) or (node._kind is not Kind.VIEW and node._queue is not self.last._queue):
            return False
        return node in self.needed or (node._kind is not Kind.VIEW and not self.needed.isdisjoint(node._arrays))

    def _level_of(self, node: Node) -> Level | None:
        space, shape, kind = self.space, _shape_of(node), node._kind
        users = [(user, level) for user, level in self.levels.items() if node in user._arrays]
        if kind is Kind.REDUCTION:
            options = [Level.ROW] * (Space(node.inputs[0].shape, node.attrs["axes"]) == space)
        else:
            is_row = bool(space.axes) and shape in (space.with_ones, space.without_axes)
            options = [Level.ELEMENT] * (shape == space.shape and kind is not Kind.VIEW) + [Level.ROW] * is_row
            # One that is broadcast is worked out again for each element, which is no use if it must also be stored.
            options += [Level.ELEMENT] * (kind is Kind.ELEMENTWISE and bool(users) and node not in self.used_later)
        if kind is Kind.VIEW and (
            node in self.used_later or node.inputs[0]._kind not in (Kind.ELEMENTWISE, Kind.REDUCTION)
        ):
            return None
        for level in options:
            if all(self._suits(node, level, user, theirs) for user, theirs in users):
                return level
        return None

    def _suits(self, node: Node, level: Level, user: Node, theirs: Level) -> bool:
        if user._kind is Kind.REDUCTION:
            return level is Level.ELEMENT
        if theirs is Level.ROW:
            return level is Level.ROW and (user._kind is Kind.VIEW or node.shape == _shape_of(user))
        return level is Level.ELEMENT or node.shape == self.space.with_ones

    def _can_move(self, node: Node) -> bool:
        if any(node in other._arrays or must_stay_before(node, other) for other in self.passed):
            return False
        members = [*self.levels, node]
        for store in (member for member in members if member._kind is Kind.STORE):
            target = store.inputs[0]
            if root_of(target) is node or target is node:
                return False
            # Threads do not wait for each other, so memory that is written must be used element for element.
            for member in members:
                for used in member._arrays[member is store :]:
                    if used in members or not may_alias(target, used):
                        continue
                    if view_key(used) != view_key(target) or target.shape != self.space.shape:
                        return False
        return True
