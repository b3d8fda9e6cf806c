"""Decides where each tile lives: in registers and with what layout, in a buffer, or nowhere until it is read."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from gridwork.ir.nodes import Op, Region, TileType, Value
from gridwork.ir.ops import carried_values, passed_on
from gridwork.lib.tiles.atoms import MOST_IN_A_THREAD, is_worth_holding
from gridwork.lib.tiles.buffers import last_long_axis
from gridwork.lib.tiles.indices import Shape
from gridwork.lib.tiles.layouts import ThreadLayout, blocked
from gridwork.lib.tiles.plan.graph import VIEWS, Graph, definition, is_in_place, is_loaded, is_tile, matrix_of, tiles_in
from gridwork.lib.tiles.plan.lines import is_formula
from gridwork.lib.tiles.teams import Team
from gridwork.lib.tiles.views import Permute, parts_at
from gridwork.lib.tiles.windows import moved_type

Node = Any  # A tile; or an operation whose work has a layout that no tile of its own shows.
Rule = Callable[[ThreadLayout], ThreadLayout | None]
_SECTOR = 32  # Bytes. A warp that moves fewer at a time wastes bandwidth.
_SAME_SHAPE = ("tile_map", "tile_each", "tile_copy", "tile_scan", "tile_load")


def _same(layout: ThreadLayout) -> ThreadLayout:
    return layout


class Placement:
    def __init__(self, body: Region, team_of: Callable[[Any], Team]) -> None:
        self.graph, self.ops, self._team_of = Graph(body), list(body.walk()), team_of
        self.layouts: dict[Node, ThreadLayout] = {}
        self.in_memory: set[Value] = set()
        self._links: dict[Node, list[tuple[Node, Rule]]] = defaultdict(list)
        self._nodes: list[Node] = []
        self._ties: dict[Node, list[Node]] = defaultdict(list)
        self.tiles = [x for op in self.ops for x in tiles_in([*(p for r in op.regions for p in r.params), *op.results])]
        self._pin_to_memory()
        for op in self.ops:
            self._link(op)
        self._spread_from_products()
        self._spread_from_memory()
        self._mend_narrow_accesses()
        self.lazy = {tile for tile in self.tiles if definition(tile).name in VIEWS or is_formula(tile)}
        self.lazy |= set(filter(is_in_place, self.tiles))
        self.in_memory |= {tile for tile in self.tiles if tile not in self.lazy and tile not in self.layouts}
        self._fuse_maps()

    def _type(self, node: Node) -> TileType:
        return (
            node.type
            if isinstance(node, Value)
            else moved_type(node)
            if "access" in node.attrs
            else node.operands[0].type
        )

    def _pin_to_memory(self) -> None:
        for op in self.ops:
            # What `matmul` computes is only stored, so threads that hold copies can sit it out.
            runs_once = op.name == "tile_each" and op.attrs["body"].must_run_once and "is_ordered" not in op.attrs
            if op.name in ("ring_stage", "tile_sort") or runs_once:
                self.in_memory.update(op.results)
            elif op.name == "tile_dot":
                roots = (matrix_of(x).root for x in op.operands[:2])
                self.in_memory.update(root for root in roots if is_loaded(root) and not is_in_place(root))
                self.in_memory.update(op.results if op.attrs["atom"].kind == "loop" else ())

    # Links say which layout one node would like another to have.

    def _join(self, a: Node, b: Node, forward: Rule | None = _same, backward: Rule | None = _same) -> None:
        for source, target, rule in ((a, b, forward), (b, a, backward)):
            if rule:
                self._links[source].append((target, rule))

    def _tie(self, a: Node, b: Node) -> None:
        """These two cannot differ, since nothing runs between them that could move an element."""
        self._ties[a].append(b)
        self._ties[b].append(a)

    def _link(self, op: Op) -> None:
        inputs, outputs = tiles_in(op.operands), tiles_in(op.results)
        is_own_node = op.name in ("tile_store", "ring_copy", "tile_reduce")
        is_own_node = is_own_node or (op.name == "tile_load" and op.result in self.in_memory)
        self._nodes += [op] * is_own_node + [
            x for x in (*outputs, *(p for r in op.regions for p in r.params)) if is_tile(x)
        ]
        if is_own_node or op.name in _SAME_SHAPE:
            for other in (*inputs, *outputs[1:]) if op.name != "tile_reduce" else inputs:
                self._join(other, op if is_own_node else outputs[0])
        if op.name == "tile_reduce":
            for result in outputs:
                self._join(op, result, lambda layout: reduced(layout, op), None)
        elif op.name == "tile_view":
            view, source, shape = op.attrs["view"], inputs[0].type.shape, op.result.type.shape
            backward = lambda layout: ThreadLayout.at(source, layout.digits, view.source_of(layout.first))  # noqa: E731
            self._join(inputs[0], op.result, lambda layout: view.layout_from(layout, shape), backward)
        elif op.name == "tile_concatenate":
            for number, part in enumerate(inputs):
                forward = lambda layout: layout.changed(op.result.type.shape, lambda *step: step)  # noqa: E731
                self._join(part, op.result, forward, lambda layout, number=number: _of_part(layout, op, number))  # type: ignore[misc]
        elif op.name in ("tile_dot", "tile_wait"):
            for pair in zip(inputs[2:] if op.name == "tile_dot" else inputs, outputs, strict=False):
                self._join(*pair)
        for receiver, source in passed_on(op):
            if is_tile(source):
                self._join(source, receiver)
        tied = {"for": map(shares_buffer_with, outputs), "tile_wait": inputs, "tile_scan": outputs[1:]}
        for pair in zip(outputs, tied.get(op.name, ()), strict=False):
            self._tie(*pair)

    def _is_open(self, node: Node) -> bool:
        if not isinstance(node, Value):
            return node not in self.layouts
        return node not in self.layouts and node not in self.in_memory and not is_formula(node)

    def _spread(self, seeds: list[tuple[Node, ThreadLayout]]) -> None:
        pending: deque[tuple[Node, Any, Node]] = deque((node, layout, None) for node, layout in seeds)
        while pending:
            node, layout, source = pending.popleft()
            maker = definition(node) if isinstance(node, Value) else None
            is_decided_elsewhere = maker and maker.name == "tile_reduce" and source is not maker
            if self._is_open(node) and layout and layout.count <= MOST_IN_A_THREAD and not is_decided_elsewhere:
                self.layouts[node] = layout
                pending += ((other, rule(layout), node) for other, rule in self._links[node] if self._is_open(other))
                pending.extendleft((other, layout, node) for other in self._ties[node])

    def _spread_from_products(self) -> None:
        dots = [op for op in self.ops if op.name == "tile_dot" and op.attrs["atom"].layout]
        self._spread([(dot.result, dot.attrs["atom"].result_layout) for dot in dots])
        firsts = [(dot.operands[0], dot.attrs["atom"]) for dot in dots if dot.attrs["atom"].takes_registers]
        computed = [(tile, atom) for tile, atom in firsts if matrix_of(tile).root not in self.in_memory]
        self._spread([(tile, atom.layout_of_a(tile.type.shape[1])) for tile, atom in computed])

    def _spread_from_memory(self) -> None:
        def rank(node: Node) -> tuple[int, bool]:
            op = definition(node) if isinstance(node, Value) else node
            return -math.prod(self._type(node).shape), "access" not in op.attrs

        for node in sorted(self._nodes, key=rank):
            team, type = self._team_of(self._type(node).scope), self._type(node)
            is_derived = isinstance(node, Value) and definition(node).name in (*VIEWS, "tile_reduce")
            if self._is_open(node) and team.digits and not is_derived:
                layout = self._blocked(node, type, team)
                if is_worth_holding(layout) or (not isinstance(node, Value) and layout.count <= 16):
                    self._spread([(node, layout)])

    def _blocked(self, node: Node, type: TileType, team: Team) -> ThreadLayout:
        """The layout that suits the loads, stores, reductions and scans of tiles that will share it."""
        near = list(self._ops_near(node, type))
        alike = [op for op, shape in near if shape == type.shape]
        wishes = [_wish_of(op, type) for op, _ in near if "access" in op.attrs]
        axis = wishes[0][0] if wishes else last_long_axis(type.shape)
        run = max((width for along, width in wishes if along == axis), default=1)
        scanned = [op.attrs["axis"] for op in alike if op.name == "tile_scan"]
        busy = [*scanned, *(axis for op in alike if op.name == "tile_reduce" for axis in op.attrs["axes"])]
        if scanned and axis not in busy:  # A scan that stays in each thread is worth narrower accesses.
            free = math.prod(extent for at, extent in enumerate(type.shape) if at not in busy)
            run = math.gcd(run, max(free // team.size, 1))
        joined = [op.attrs["axis"] for op in alike if op.name == "tile_concatenate"]
        return blocked(type.shape, team.digits, axis, run, busy, joined)

    def _ops_near(self, start: Node, type: TileType) -> Iterator[tuple[Op, Shape]]:
        """The makers and the shapes of linked tiles whose lines are as long as this one's."""
        pending, seen = deque([start]), {start}
        while pending:
            node = pending.popleft()
            yield definition(node) if isinstance(node, Value) else node, self._type(node).shape
            is_end = isinstance(node, Value) and node is not start and (node in self.in_memory or is_formula(node))
            for other, _ in () if is_end else self._links[node]:
                view = definition(other).attrs.get("view") if isinstance(other, Value) else None
                is_turned = isinstance(view, Permute) or (isinstance(node, Value) and _is_turned(node, other))
                if other not in seen and not is_turned and _line(self._type(other).shape) == _line(type.shape):
                    seen.add(other)
                    pending.append(other)

    def _mend_narrow_accesses(self) -> None:
        """A tile whose layout does not suit its memory goes through shared memory."""
        for op in (op for op in self.ops if op.name in ("tile_load", "tile_store", "ring_copy")):
            is_own_node = op.name != "tile_load" or op.result in self.in_memory
            layout, (axis, width, *_), type = (
                self.layouts.get(op if is_own_node else op.result),
                op.attrs["access"],
                moved_type(op),
            )
            if layout is None or "is_in_place" in op.attrs:
                continue
            better, size = blocked(type.shape, layout.digits, axis, width), type.dtype.itemsize
            least = _SECTOR if op.name == "tile_store" else _SECTOR // 2
            is_narrow = layout.warp_run(axis) * size < min(least, better.warp_run(axis) * size) and better.count >= 8
            # Each atomic instruction would use only part of the sectors that it touches.
            is_narrow |= bool(op.attrs.get("adds")) and layout.run(axis) > width and better.count >= 8
            is_copy = is_own_node and op.name != "tile_store"
            if (is_narrow and is_worth_holding(better)) or (is_copy and (layout.copies or layout.run(axis) % width)):
                self.layouts[op] = better
                if not is_own_node:
                    del self.layouts[op.result]
                    self.in_memory.add(op.result)
                elif op.name == "ring_copy" and better.run(axis) * size < 4:  # Too few bytes for `cp.async`.
                    del self.layouts[op]

    def _fuse_maps(self) -> None:
        """A map in memory that is read once, element by element, is worked out where it is read."""
        for op in (op for op in self.ops if op.name == "tile_map" and op.result in self.in_memory):
            users = self.graph.users[op.result]
            if len(users) != 1 or self.graph.region[user := users[0]] is not self.graph.region[op]:
                continue
            is_added = user.name == "tile_dot" and user.operands[2:] == op.results
            is_read_once = is_added or user.name in ("tile_map", "tile_each", "tile_copy", "tile_store", "tile_reduce")
            is_looped = not any(node in self.layouts for node in (user, *user.results[: user.name != "tile_reduce"]))
            between = self.ops[
                self.ops.index(op) : self.ops.index(user)
            ]  # A stage that it reads may be released there.
            if is_read_once and is_looped and not any(other.name.startswith("ring_") for other in between):
                self.in_memory.remove(op.result)
                self.lazy.add(op.result)


def reduced(layout: ThreadLayout, op: Op) -> ThreadLayout | None:
    return layout.changed(
        op.result.type.shape, lambda axis, stride: None if axis in op.attrs["axes"] else (axis, stride)
    )


def _line(shape: Shape) -> int:
    return shape[last_long_axis(shape)]


def _is_turned(tile: Value, source: Node) -> bool:
    return isinstance(definition(tile).attrs.get("view"), Permute) and source is definition(tile).operands[0]


def _wish_of(op: Op, type: TileType) -> tuple[int, int]:
    """The axis of a tile of this type that a load or a store would like runs along, and their length."""
    (axis, width, *_), shape = op.attrs["access"], moved_type(op).shape
    if shape == type.shape:
        return axis, width
    return last_long_axis(type.shape), width if axis == last_long_axis(shape) else 1


def _of_part(layout: ThreadLayout, op: Op, number: int) -> ThreadLayout | None:
    axis, shape = op.attrs["axis"], op.operands[number].type.shape
    extents = [part.type.shape[axis] for part in op.operands]
    found = (at for place in layout.places.values() for part, _, at in parts_at(place, axis, extents) if part == number)
    return next((ThreadLayout.at(shape, layout.digits, at) for at in found), None)


def shares_buffer_with(tile: Value) -> Value:
    """A loop's result is its variable."""
    op = definition(tile)
    return carried_values(op)[op.results.index(tile)] if op.name == "for" and tile in op.results else tile
