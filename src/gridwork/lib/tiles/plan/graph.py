"""Questions about a kernel's tile operations, and small edits to them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gridwork.ir.nodes import Op, Region, TileType, Value, walk
from gridwork.lib.tiles.views import Permute, Slice

VIEWS = ("tile_view", "tile_concatenate")
LOOPS = ("for", "loop")
JUMPS = ("leave", "repeat")


def is_tile(value: Value) -> bool:
    return isinstance(value.type, TileType)


def tiles_in(values: Sequence[Value]) -> list[Value]:
    return list(filter(is_tile, values))


def is_tile_op(op: Op) -> bool:
    return op.name.startswith(("tile_", "ring_"))


def has_tiles(op: Op) -> bool:
    """Whether it, or anything in it, works on tiles."""
    return any(is_tile_op(inner) or any(map(is_tile, inner.operands)) for inner in walk([op]))


def jumps_out_of(op: Op) -> list[Op]:
    inside = list(walk([op]))
    members = set(inside)
    return [jump for jump in inside if jump.name == "exit" or (jump.name in JUMPS and jump.target not in members)]


def definition(value: Value) -> Op:
    assert value.op is not None
    return value.op


def regions_in(body: Region) -> list[Region]:
    return [body, *(region for op in body.walk() for region in op.regions)]


class Graph:
    """Who uses each value, and where each operation is. It stays right for the edits that are made through it."""

    def __init__(self, body: Region) -> None:
        self.users: dict[Value, list[Op]] = defaultdict(list)
        self.region: dict[Op, Region] = {}
        self.owner: dict[Region, Op] = {region: op for op in body.walk() for region in op.regions}
        for region in regions_in(body):
            for op in region.ops:
                self._note(op, region)

    def _note(self, op: Op, region: Region) -> None:
        self.region[op] = region
        for value in op.operands:
            self.users[value].append(op)

    def loops_around(self, op: Op) -> tuple[Op, ...]:
        owner = self.owner.get(self.region[op])
        return () if owner is None else (*self.loops_around(owner), *[owner] * (owner.name in LOOPS))

    def loops_around_value(self, value: Value) -> tuple[Op, ...]:
        op = definition(value)
        return (*self.loops_around(op), *[op] * (value not in op.results))

    def insert(self, ops: Sequence[Op], *, before: Op | None = None, after: Op | None = None) -> None:
        region = self.region[anchor := before or after]  # type: ignore[index]
        position = region.ops.index(anchor) + (before is None)  # type: ignore[arg-type]
        region.ops[position:position] = ops
        for op in ops:
            self._note(op, region)

    def define_early(self, op: Op) -> Value:
        """Insert `op` as soon as its one operand has been made."""
        maker = definition(op.operands[0])
        if op.operands[0] in maker.results:
            self.insert([op], after=maker)
        else:
            self.insert([op], before=maker.body.ops[0])
        return op.result

    def remove(self, op: Op) -> None:
        self.region[op].ops.remove(op)
        for value in op.operands:
            self.users[value].remove(op)

    def set_operand(self, op: Op, position: int, value: Value) -> None:
        self.users[op.operands[position]].remove(op)
        self.users[value].append(op)
        op.operands[position] = value

    def readers(self, value: Value) -> Iterator[Op]:
        """The operations that use a tile's elements, as they are or through views."""
        for user in self.users[value]:
            yield from self.readers(user.result) if user.name in VIEWS else [user]


def new_op(name: str, like: Op, operands: Sequence[Value] = (), types: Sequence[Any] = (), **attrs: Any) -> Op:
    """An operation that has the same place in the user's code as `like`."""
    op = Op(name, operands, types, cursor=like.attrs.get("cursor"), **attrs)
    op.location = like.location
    return op


def take_over(op: Op, results: Sequence[Value]) -> Op:
    """Make `op` the operation that defines these values."""
    op.results = list(results)
    for value in results:
        value.op = op
    return op


def copy_op(tile: Value, like: Op, dtype: Any = None, **attrs: Any) -> Op:
    return new_op("tile_copy", like, [tile], [dataclasses.replace(tile.type, dtype=dtype or tile.type.dtype)], **attrs)


def transpose_op(tile: Value, like: Op) -> Op:
    type = dataclasses.replace(tile.type, shape=tile.type.shape[::-1])
    return new_op("tile_view", like, [tile], [type], view=Permute((1, 0)))


def under_views(value: Value) -> Value:
    while definition(value).name == "tile_view":
        value = definition(value).operands[0]
    return value


class Matrix(NamedTuple):
    """A rectangle of another tile of rank 2, which may be transposed."""

    root: Value
    is_transposed: bool
    corner: tuple[int, int]  # In the root.


def matrix_of(value: Value) -> Matrix:
    op = definition(value)
    view = op.attrs["view"] if op.name == "tile_view" else None
    if isinstance(view, Permute):
        inner = matrix_of(op.operands[0])
        return inner._replace(is_transposed=not inner.is_transposed)
    if isinstance(view, Slice) and all(taken.step == 1 for taken in view.ranges):
        inner = matrix_of(op.operands[0])
        down, across = (taken.start for taken in view.ranges[:: -1 if inner.is_transposed else 1])
        return inner._replace(corner=(inner.corner[0] + down, inner.corner[1] + across))
    return Matrix(value, False, (0, 0))


def is_in_place(value: Value) -> bool:
    """Whether it is a load that makes no copy."""
    return definition(value).name == "tile_load" and "is_in_place" in definition(value).attrs


def is_loaded(value: Value) -> bool:
    return definition(value).name in ("tile_load", "ring_stage")
