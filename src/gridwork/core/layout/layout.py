"""A map from coordinates to offsets."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gridwork.core.aliases import Int
from gridwork.core.layout import algebra, drawing
from gridwork.core.layout.algebra import Mode, Swizzle
from gridwork.core.layout.symbolic import (
    DYNAMIC,
    as_index,
    ceildiv,
    equal,
    is_static,
    known,
    maximum,
    product,
    select,
    surely,
)

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.

_MOST_OFFSETS_LISTED = 1 << 22


def as_shape(shape: Any) -> tuple[Any, ...]:
    """An int or a sequence of ints, as a tuple of extents."""
    extents = shape if isinstance(shape, tuple | list) else (shape,)
    checked = tuple(as_index(extent, "An extent") for extent in extents)
    if any(extent is DYNAMIC for extent in checked):
        raise ValueError(f"This needs every extent, but the shape is {checked}.")
    _refuse_negative(checked)
    return checked


def _refuse_negative(shape: tuple[Any, ...]) -> None:
    if any(surely(extent < 0) for extent in leaves(shape)):
        raise ValueError(f"An extent cannot be negative, but the shape is {shape}.")


def spread(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    return tuple(values[0]) if len(values) == 1 and isinstance(values[0], tuple | list) else values


def leaves(tree: Any) -> list[Any]:
    """The numbers in nested tuples."""
    return [leaf for branch in tree for leaf in leaves(branch)] if type(tree) is tuple else [tree]


def as_tree(tree: Any, what: str) -> Any:
    return tuple(as_tree(branch, what) for branch in tree) if isinstance(tree, tuple | list) else as_index(tree, what)


def _shaped_like(tree: Any, items: Iterator[Any]) -> Any:
    return tuple(_shaped_like(branch, items) for branch in tree) if type(tree) is tuple else next(items)


def _nesting(tree: Any) -> Any:
    return tuple(map(_nesting, tree)) if type(tree) is tuple else None


class Layout:
    """A shape, and the step in elements along each of its modes. Modes may nest, and any number may be dynamic."""

    __slots__ = ("_swizzles", "shape", "strides")

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    _swizzles: tuple[Swizzle, ...]

    def __init__(self, shape: Any, strides: Any) -> None:
        self.shape = as_tree(shape if isinstance(shape, tuple | list) else (shape,), "An extent")
        self.strides = as_tree(strides if isinstance(strides, tuple | list) else (strides,), "A stride")
        self._swizzles = ()
        _refuse_negative(self.shape)
        if _nesting(self.shape) != _nesting(self.strides):
            raise ValueError(f"The shape {self.shape} and the strides {self.strides} differ in length or in nesting.")

    @classmethod
    def _trusted(cls, shape: tuple[Any, ...], strides: tuple[Any, ...], swizzles: tuple[Swizzle, ...] = ()) -> Layout:
        layout = object.__new__(cls)
        layout.shape, layout.strides, layout._swizzles = shape, strides, swizzles
        return layout

    @classmethod
    def row_major(cls, *shape: Any) -> Layout:
        """The dense layout whose last mode has stride 1."""
        return cls._dense(shape, -1)

    @classmethod
    def col_major(cls, *shape: Any) -> Layout:
        """The dense layout whose first mode has stride 1."""
        return cls._dense(shape, 1)

    @classmethod
    def _dense(cls, shape: tuple[Any, ...], direction: int) -> Layout:
        shape = as_tree(spread(shape), "An extent")
        _refuse_negative(shape)
        strides, step = [], 1
        for extent in leaves(shape)[::direction]:
            strides.append(step)
            step = known(step * extent)
        return cls._trusted(shape, _shaped_like(shape, iter(strides[::direction])))

    @property
    def size(self) -> Any:
        """How many coordinates there are."""
        return product(self.shape)

    @property
    def cosize(self) -> Any:
        """One more than the greatest offset. With a swizzle and dynamic extents, it is an upper bound."""
        modes, size = self._modes(), self.size
        if self._swizzles and is_static(*leaves((self.shape, self.strides))) and 0 < size <= _MOST_OFFSETS_LISTED:
            return int(np.max(self._swizzled(_offset(np.arange(size), self.shape, self.strides)))) + 1
        end = sum(maximum((extent - 1) * stride, 0) for extent, stride in modes) + 1
        for swizzle in self._swizzles:
            end = ceildiv(end, swizzle.period) * swizzle.period
        return select(size == 0, 0, known(end))

    def __call__(self, *coordinates: Any) -> Any:
        """The offset of one coordinate for each mode, or of a single index that runs over the first mode fastest."""
        tree = as_tree(coordinates, "A coordinate")
        is_whole = len(tree) == 1 and (len(self.shape) != 1 or type(self.shape[0]) is not tuple)
        try:
            return known(self._swizzled(_offset(tree[0] if is_whole else tree, self.shape, self.strides)))
        except LookupError:
            raise ValueError(f"The coordinates {tree} do not match the modes of the layout {self}.") from None

    # The algebra.

    def coalesce(self) -> Layout:
        """The same function of a single index, with the fewest modes."""
        return _from_modes(algebra.coalesce(self._modes()), self._swizzles)

    def compose(self, other: Any) -> Layout:
        """The layout that gives `self(other(c))`. A tuple of layouts or ints is composed mode by mode."""
        if isinstance(other, tuple | list):
            return self._by_mode(Layout.compose, other)
        inner = _as_layout(other, "The layout on the right of a composition")
        explain = f"The layout {self} cannot be composed with {inner}: {{}}.".format
        pieces = [_from_modes(modes) for modes in algebra.compose(self._modes(), inner._modes(), explain)]
        shape = _shaped_like(inner.shape, (_unwrapped(piece.shape) for piece in pieces))
        strides = _shaped_like(inner.shape, (_unwrapped(piece.strides) for piece in pieces))
        return _wrapped(_unwrapped(shape), _unwrapped(strides), self._swizzles)

    def complement(self, size: Int | None = None) -> Layout:
        """The rising layout of the offsets at which copies of this one fill `range(size)` with no overlap."""
        modes = _as_layout(self, "A layout with a complement")._modes()
        size = self.cosize if size is None else as_index(size, "The size of a complement")
        if surely(size < 0):
            raise ValueError(f"The size of a complement cannot be negative, but it is {size}.")
        return _from_modes(algebra.complement(modes, size, f"The layout {self} has no complement: {{}}.".format))

    def divide(self, tiler: Any) -> Layout:
        """Two modes: the place in a tile that `tiler` picks, and which tile. A tuple divides mode by mode."""
        if isinstance(tiler, tuple | list):
            return self._by_mode(Layout.divide, tiler)
        tile = _as_layout(tiler, "A tiler")
        return self.compose(_side_by_side([tile, tile.complement(self.size)]))

    def product(self, other: Any) -> Layout:
        """Two modes: this layout, and its copies as `other` arranges them. A tuple multiplies mode by mode."""
        block = _as_layout(self, "A factor of a product")
        if isinstance(other, tuple | list):
            return self._by_mode(Layout.product, other)
        copies = _as_layout(other, "A factor of a product")
        return _side_by_side([block, block.complement(block.size * copies.cosize).compose(copies)])

    def inverse(self) -> Layout:
        """The right inverse: `self(inverse(i)) == i` for each `i` below the inverse's size."""
        return _from_modes(algebra.right_inverse(_as_layout(self, "A layout with an inverse")._modes()))

    def swizzle(self, bits: int, base: int, shift: int) -> Layout:
        """This layout with `bits` bits of each offset, from bit `base` up, XORed with those `shift` places higher."""
        numbers = [as_index(number, "A swizzle's parameter") for number in (bits, base, shift)]
        if not is_static(*numbers):
            raise ValueError("A swizzle's bits, base and shift must be known while compiling.")
        bits, base, shift = numbers
        if min(bits, base) < 0 or abs(shift) < bits or bits + base + abs(shift) > 62:
            raise ValueError(
                f"swizzle({bits}, {base}, {shift}) is not defined: `bits` and `base` cannot be negative, and the two "
                "groups of bits must lie below bit 62 and not overlap, so `abs(shift) >= bits`."
            )
        added = (Swizzle(bits, base, shift),) if bits else ()
        return Layout._trusted(self.shape, self.strides, self._swizzles + added)

    def _by_mode(self, operation: Any, tilers: Any) -> Layout:
        if len(tilers) > len(self.shape):
            raise ValueError(f"The layout {self} has {len(self.shape)} modes, but {len(tilers)} tilers were given.")
        modes = [_wrapped(*mode) for mode in zip(self.shape, self.strides, strict=True)]
        done = [operation(mode, tiler) for mode, tiler in zip(modes, tilers, strict=False)]
        return _side_by_side(done + modes[len(done) :], self._swizzles)

    # For tensors.

    def _modes(self) -> list[Mode]:
        return list(map(Mode, leaves(self.shape), leaves(self.strides)))

    def _swizzled(self, offset: Int) -> Any:
        for swizzle in self._swizzles:
            offset = swizzle(offset)
        return offset

    def _is_strided(self) -> bool:
        """Whether one stride for each axis says everything."""
        return not self._swizzles and tuple not in map(type, self.shape)

    def _axes(self) -> tuple[Any, ...]:
        """The size of each outermost mode."""
        return tuple(product((mode,)) for mode in self.shape)

    def _lowest_offset(self) -> Any:
        lowest = sum(-maximum((1 - extent) * stride, 0) for extent, stride in self._modes())
        return select(self.size == 0, 0, known(lowest))

    def _is_dense(self) -> Any:
        """Whether the offsets of a strided layout are 0, 1, 2, … in row-major order."""
        dense: Any = True
        expected = 1
        for extent, step in zip(self.shape[::-1], self.strides[::-1], strict=True):
            dense = dense & ((extent == 1) | equal(step, expected))
            expected = expected * extent
        return known(dense | (expected == 0))

    def _fitted(self, size: Int) -> Layout:
        """This layout with its one `DYNAMIC` extent, if it has one, as large as `size` elements allow."""
        modes = self._modes()
        if not any(number is DYNAMIC for mode in modes for number in mode):
            return self
        if sum(extent is DYNAMIC for extent, _ in modes) == 1:
            others = product(extent for extent, _ in modes if extent is not DYNAMIC)
            extents = (size // maximum(others, 1) if extent is DYNAMIC else extent for extent, _ in modes)
            shape = _shaped_like(self.shape, extents)
            for direction in (-1, 1):
                pairs = zip(leaves(Layout._dense((self.shape,), direction).strides), modes, strict=True)
                if all(stride is mode.stride or surely(equal(stride, mode.stride)) for stride, mode in pairs):
                    dense = Layout._dense((shape,), direction)
                    return Layout._trusted(dense.shape, dense.strides, self._swizzles)
        raise ValueError(
            f"The memory's size settles one DYNAMIC extent of a row-major or column-major layout, but not {self}. "
            "Give the extents as numbers: in a kernel, they may be run-time ones."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        return self.shape, self.strides, self._swizzles

    def __repr__(self) -> str:
        swizzles = "".join(f" swizzle{tuple(swizzle)}" for swizzle in self._swizzles)
        return f"{self.shape}:{self.strides}{swizzles}"

    def table(self) -> str:
        """The offsets as a table for a terminal: the first mode runs down, and the others across."""
        return drawing.as_text(repr(self), self._offset_table())

    def _repr_html_(self) -> str | None:
        return (
            drawing.as_html(repr(self), self._offset_table())
            if is_static(*leaves((self.shape, self.strides)))
            else None
        )

    def _offset_table(self) -> drawing.Table:
        if not is_static(*leaves((self.shape, self.strides))):
            raise ValueError(f"The layout {self} cannot be drawn, since not all of its numbers are known.")
        rows, columns = (1, self.size) if len(self.shape) < 2 else (self._axes()[0], product(self.shape[1:]))
        return drawing.Table(rows, columns, lambda row, column: self(row + rows * column))


def _offset(coordinate: Any, shape: Any, strides: Any) -> Any:
    if type(coordinate) is tuple:
        shape, strides = (shape, strides) if type(shape) is tuple else ((shape,), (strides,))
        if len(coordinate) != len(shape):
            raise LookupError
        return sum(map(_offset, coordinate, shape, strides))
    offset, steps = 0, leaves(strides)
    for extent, stride in zip(leaves(shape)[:-1], steps, strict=False):
        divisor = maximum(extent, 1)
        offset, coordinate = offset + coordinate % divisor * stride, coordinate // divisor
    return offset + coordinate * steps[-1] if steps else 0


def _as_layout(value: Any, what: str) -> Layout:
    """An unswizzled layout. An int `n` stands for `n:1`."""
    if not isinstance(value, Layout):
        return Layout(as_index(value, f"{what}, unless it is a gw.Layout,"), 1)
    if value._swizzles:
        raise ValueError(f"{what} cannot be swizzled, as {value} is: the result would have no strides. Swizzle last.")
    return value


def _from_modes(modes: list[Mode], swizzles: tuple[Swizzle, ...] = ()) -> Layout:
    return Layout._trusted(tuple(mode.extent for mode in modes), tuple(mode.stride for mode in modes), swizzles)


def _unwrapped(tree: tuple[Any, ...]) -> Any:
    return tree[0] if len(tree) == 1 else tree


def _wrapped(shape: Any, strides: Any, swizzles: tuple[Swizzle, ...] = ()) -> Layout:
    shape, strides = (shape, strides) if type(shape) is tuple else ((shape,), (strides,))
    return Layout._trusted(shape, strides, swizzles)


def _side_by_side(layouts: list[Layout], swizzles: tuple[Swizzle, ...] = ()) -> Layout:
    shape = tuple(_unwrapped(layout.shape) for layout in layouts)
    return Layout._trusted(shape, tuple(_unwrapped(layout.strides) for layout in layouts), swizzles)


POINT = Layout((), ())  # Of rank 0.
