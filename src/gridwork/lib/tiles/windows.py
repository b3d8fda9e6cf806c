"""The memory that a tile is loaded from or stored to, as the operands of an operation."""

from __future__ import annotations

from typing import NamedTuple

from gridwork.ir.nodes import Op, TileType, Value


class Window(NamedTuple):
    """Element `i` of the tile is element `corner + i` of a strided view, if that is inside it."""

    pointer: Value
    valid: Value  # If false, all is outside.
    offset: Value
    extents: list[Value]
    strides: list[Value]
    corner: list[Value]
    mask: Value | None  # A tile of bools. Where it is false is outside.
    rows: Value | None  # A tile of i64, which takes the place of the first index. Both have the moved tile's shape.

    @property
    def operands(self) -> list[Value]:
        tiles = [tile for tile in (self.mask, self.rows) if tile]
        return [self.pointer, self.valid, self.offset, *self.extents, *self.strides, *self.corner, *tiles]

    @property
    def attrs(self) -> dict[str, bool]:
        return {"is_masked": self.mask is not None, "gathers": self.rows is not None}


def moved_type(op: Op) -> TileType:
    return op.attrs["ring"].type if "ring" in op.attrs else (op.results or op.operands)[0].type


def window_of(op: Op) -> Window:
    operands, rank = op.operands[op.name != "tile_load" :], len(moved_type(op).shape)
    extents, strides, corner = (operands[3 + part * rank :][:rank] for part in range(3))
    mask, rows = (
        operands[3 + 3 * rank] if op.attrs["is_masked"] else None,
        operands[-1] if op.attrs["gathers"] else None,
    )
    return Window(operands[0], operands[1], operands[2], extents, strides, corner, mask, rows)
