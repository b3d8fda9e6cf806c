"""The instructions that multiply tiles, and how each spreads a product over the threads."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from gridwork.core.dtypes import DType, f32, f64
from gridwork.core.target import WARP_SIZE
from gridwork.lib.tiles.indices import Digit, Index, Shape, total
from gridwork.lib.tiles.layouts import Step, ThreadLayout
from gridwork.lib.tiles.teams import LANES

MOST_IN_A_THREAD = 256
_WARPS_IN_GROUP = 4


@dataclass(frozen=True)
class Atom:
    """If `is_swapped`, the operation holds `b.T` and `a.T`, and so `layout` is that of its result's transpose."""

    kind: str  # "wgmma", "mma", "fma", or "loop" for a product in memory.
    dtype: DType  # Of the operands. On tensor cores, `f32` stands for tf32.
    is_swapped: bool = False
    layout: Any = None
    # Whether `a`, and `b`, is bytes that lie across K. `ldmatrix` then parts its even rows from its odd ones.
    interleaves: tuple[bool, bool] = (False, False)

    def interleaving(self, sides: tuple[bool, bool]) -> Atom:
        lanes = [(axis, stride * (1 + sides[axis])) for axis, stride in self.layout.steps[: len(LANES)]]
        layout = dataclasses.replace(self.layout, steps=(*lanes, *self.layout.steps[len(LANES) :]))
        return dataclasses.replace(self, layout=layout, interleaves=sides)

    @property
    def element(self) -> Any:
        return "tf32" if self.dtype is f32 else self.dtype

    @property
    def takes_registers(self) -> bool:
        """Whether the first operand may be in registers, in `layout_of_a`."""
        return self.kind in ("wgmma", "mma") and not self.interleaves[0]

    @property
    def per_register(self) -> int:
        return max(4 // self.dtype.itemsize, 1)

    @property
    def depth(self) -> int:
        """Of one instruction, along K."""
        return 32 // self.dtype.itemsize

    @property
    def result_layout(self) -> ThreadLayout:
        if not self.is_swapped:
            return self.layout
        return self.layout.changed(self.layout.shape[::-1], lambda axis, stride: (1 - axis, stride))

    def warp_start(self, axis: int) -> Index:
        """The first row, or column, of a warp's share."""
        return total(Index.of(digit) * stride for stride, digit in self.layout.along(axis) if digit not in LANES)

    def group_start(self) -> Index:
        """The first row of a warpgroup's share."""
        steps = self.layout.along(0)
        return total(Index.of(digit) * stride for stride, digit in steps if digit.unit >= WARP_SIZE * _WARPS_IN_GROUP)

    def layout_of_a(self, depth: int) -> ThreadLayout:
        """How the first operand lies in registers."""
        lanes = (1, self.per_register), (1, 2 * self.per_register), (0, 1), (0, 2), (0, 4)
        warps = (step if step and step[0] == 0 else None for step in self.layout.steps[len(LANES) :])
        return ThreadLayout((self.layout.shape[0], depth), self.layout.digits, (*lanes, *warps))


def tensor_core_layout(
    kind: str, dtype: DType, shape: Shape, digits: tuple[Digit, ...], least_width: int, keeps_rows: bool
) -> ThreadLayout | None:
    """Warps go down the rows, and across where those run out. Unless `keeps_rows`, `mma`'s shares are kept square."""
    height, warps = 8 if dtype is f64 else 16, digits[len(LANES) :]
    down: list[Digit] = []
    across: list[Digit] = []
    rows, columns = shape
    if rows % (height * (_WARPS_IN_GROUP if kind == "wgmma" else 1)) or columns % least_width:
        return None
    for digit in warps:
        fits_down, fits_across = rows % (height * digit.extent) == 0, columns % (least_width * digit.extent) == 0
        if fits_down and (kind == "wgmma" or keeps_rows or rows >= columns or not fits_across):
            down.append(digit)
            rows //= digit.extent
        elif fits_across:
            across.append(digit)
            columns //= digit.extent
    steps: dict[Digit, Step] = {}
    for axis, group, first in ((0, down, height), (1, across, columns)):
        for position, digit in enumerate(group):
            steps[digit] = axis, first * math.prod(earlier.extent for earlier in group[:position])
    layout = ThreadLayout(shape, digits, ((1, 2), (1, 4), (0, 1), (0, 2), (0, 4), *map(steps.get, warps)))
    return layout if layout.count <= MOST_IN_A_THREAD else None


def fma_layout(shape: Shape, digits: tuple[Digit, ...]) -> ThreadLayout | None:
    """Each thread has a nearly square share, so that it reads few operands for its multiplications."""
    spans, left = [1, 1], list(shape)
    axes: list[int | None] = []
    for digit in digits:
        fitting = [axis for axis in (1, 0) if left[axis] % digit.extent == 0]
        axes.append(axis := max(fitting, key=left.__getitem__, default=None))
        if axis is not None:
            left[axis] //= digit.extent
    spans[1] = math.gcd(left[1], 4)
    steps: list[Step] = []
    for digit, axis in zip(digits, axes, strict=True):
        steps.append(None if axis is None else (axis, spans[axis]))
        if axis is not None:
            spans[axis] *= digit.extent
    layout = ThreadLayout(shape, digits, tuple(steps))
    return layout if is_worth_holding(layout) else None


def is_worth_holding(layout: ThreadLayout) -> bool:
    """Whether registers suit it. An odd shape would leave a few threads with all of the work."""
    return layout.count <= (8 if layout.copies else MOST_IN_A_THREAD)
