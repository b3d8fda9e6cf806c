"""Where an inner loop reads an operand from. Both `a` and `b.T` are seen as (rows, K).

A place is given as two pairs that add up: one that a lane works out once, and one that is usually constant. That
lets the second become an instruction's offset.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gridwork.core.aliases import Int
from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import surely
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import Address
from gridwork.ir.nodes import GLOBAL, SHARED
from gridwork.lang.numbers.conversion import select
from gridwork.lang.numbers.integer_facts import known_factor
from gridwork.lang.tensors.access import WIDEST

BANK_ROW = 128  # Bytes of shared memory that can be read at once with no conflict.


@in_cpython
def vector_at(tensor: Tensor, offset: Int, length: int) -> Tensor:
    """`length` neighbours in memory, from `offset` elements past the tensor's first."""
    return tensor._view(Layout._trusted((length,), (1,)), offset=offset)


@in_cpython
def is_k_major(operand: Tensor) -> bool:
    """Whether neighbours in memory are along K, as far as is known while compiling."""
    return bool(operand._parts) or surely(operand.strides[1] == 1) or not surely(operand.strides[0] == 1)


def _is_in(operand: Tensor, space: Any) -> bool:
    address = operand._storage.address
    return not operand._parts and isinstance(address, Address) and address.value.type is space


@in_cpython
def is_shared(operand: Tensor) -> bool:
    return _is_in(operand, SHARED)


@in_cpython
def is_global(operand: Tensor) -> bool:
    return _is_in(operand, GLOBAL)


@in_cpython
def has_aligned_rows(matrix: Tensor, width: int) -> bool:
    """Whether this is shared memory in which each row surely starts at a multiple of `width` neighbours."""
    if not is_shared(matrix) or not surely(matrix.strides[1] == 1):
        return False
    return known_factor(matrix._offset) % width == known_factor(matrix.strides[0]) % width == 0


def has_chunks(operand: Tensor, dtype: DType) -> bool:
    """Whether it is made of whole, aligned, 16-byte chunks of `dtype` in shared memory."""
    matrix, width = operand if is_k_major(operand) else operand.T, WIDEST // dtype.itemsize
    return operand.dtype is dtype and has_aligned_rows(matrix, width) and known_factor(matrix.shape[1]) % width == 0


def bank_conflicts(operand: Tensor) -> int:
    """How many times as long it takes to read a chunk from each of eight rows as it might."""
    pitch = known_factor(operand.strides[0 if is_k_major(operand) else 1]) * operand.dtype.itemsize
    return math.gcd(pitch, BANK_ROW) // WIDEST


class InPlace(NamedTuple):
    """An operand where the caller has it. Rows past its last repeat an earlier one, and K goes on as zeros."""

    matrix: Any
    dtype: DType
    first_row: Any
    first_k: Any
    k_major: bool
    has_chunks: bool
    has_whole_rows: bool
    has_whole_steps: bool

    def moved(self, first_row: Int, first_k: Int) -> InPlace:
        return InPlace(self.matrix, self.dtype, first_row, first_k, *self[4:])

    def _position(self, lane: Any, rest: Any, height: int) -> tuple[Any, Any]:
        row = self.first_row + lane[0] + rest[0]
        return row if self.has_whole_rows else min(row, len(self.matrix) - height), self.first_k + lane[1] + rest[1]

    def chunk(self, lane: Any, rest: Any) -> Any:
        width = WIDEST // self.dtype.itemsize
        row, k = self._position(lane, rest, 1 if self.k_major else width)
        return vector_at(self.matrix, row * self.matrix.strides[0] + k * self.matrix.strides[1], width)

    def element(self, lane: Any, rest: Any) -> Any:
        (row, k), depth = self._position(lane, rest, 1), self.matrix.shape[1]
        if self.has_whole_steps:
            return self.dtype(self.matrix[row, k])
        return select(k < depth, self.dtype(self.matrix[row, min(k, depth - 1)]), self.dtype(0))


@in_cpython
def in_place(operand: Tensor, dtype: DType, rows: int, depth: int) -> InPlace:
    """An operand that is read where it lies, in tiles of (rows, depth)."""
    whole_rows, whole_steps = known_factor(operand.shape[0]) % rows == 0, known_factor(operand.shape[1]) % depth == 0
    chunks = whole_steps and has_chunks(operand, dtype)
    return InPlace(operand, dtype, 0, 0, is_k_major(operand), chunks, whole_rows, whole_steps)


class Staged(NamedTuple):
    """A tile in the library's own shared memory, laid out as its operand is, but swizzled against bank conflicts."""

    memory: Any
    start: Any
    pitch: int
    k_major: bool
    mask: int  # The bits of an offset that are flipped, by those `shift` above them.
    shift: int
    has_chunks: bool = True
    panel: int = 0  # If lines are cut into panels of `pitch` rows, how far apart those are.

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    def moved(self, start: Int) -> Staged:
        return Staged(self.memory, start, *self[2:])

    def _swizzled(self, position: Any) -> Any:
        line, along = position if self.k_major else position[::-1]
        offset = line * self.pitch + (along // self.pitch * self.panel + along % self.pitch if self.panel else along)
        return offset ^ (offset >> self.shift & self.mask) if self.mask else offset

    def _offset(self, lane: Any, rest: Any) -> Any:
        # The two places have no bits in common, so each can be swizzled alone.
        more = self._swizzled(rest)
        return self.start + (self._swizzled(lane) ^ more & self.mask) + (more & ~self.mask)

    def chunk(self, lane: Any, rest: Any) -> Any:
        return vector_at(self.memory, self._offset(lane, rest), WIDEST // self.dtype.itemsize)

    def element(self, lane: Any, rest: Any) -> Any:
        return self.memory[self._offset(lane, rest)]


@in_cpython
def staged(memory: Tensor, rows: int, depth: int, k_major: bool, row_step: int, grain: int) -> Staged:
    """A tile of which a warp can read `grain` chunks each from 8 // `grain` lines, `row_step` apart, at once."""
    pitch, width = depth if k_major else rows, WIDEST // memory.dtype.itemsize
    spread = min(pitch * memory.dtype.itemsize, BANK_ROW) // (WIDEST * grain)
    if not row_step or spread <= 1:
        return Staged(memory, 0, pitch, k_major, 0, 0)
    lowest, line = width * grain, max(pitch * row_step, BANK_ROW // memory.dtype.itemsize)
    return Staged(memory, 0, pitch, k_major, (spread - 1) * lowest, (line // lowest).bit_length() - 1)


@in_cpython
def is_column_major(tensor: Tensor) -> bool:
    return not tensor._parts and surely(tensor.strides[0] == 1) and not surely(tensor.strides[-1] == 1)
