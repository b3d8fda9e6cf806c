"""How a GPU's warp multiplies: on tensor cores, or with a lane's own fused multiply-adds.

An engine works in units: `unit[0]` rows of `a` and `unit[1]` of `b.T`, `depth` along K at a time. `side` is 0 for `a`
and 1 for `b`. A unit's sums are one tuple in each lane, and `runs` says where in the unit they belong.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Int
from gridwork.core.dtypes import DType, bf16, f8e4m3, f8e5m2, f16, f32, f64, i8, u8, u32
from gridwork.core.target import WARP_SIZE
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.math.basic import fma
from gridwork.lang.numbers.conversion import bitcast
from gridwork.lang.nvidia.tensor_cores import ldmatrix, mma, truncates_sums
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.access import WIDEST, read_all
from gridwork.lang.threads.indices import thread_rank
from gridwork.lib.matmul.problem import Problem, sum_type

_EVEN_BYTES, _ODD_BYTES = 0x00FF00FF, 0xFF00FF00
_SIGN_AND_EXPONENT = 0xFF800000
_QUICK_AT_F64 = (80, 90, 100)  # Elsewhere, tensor cores multiply f64 no sooner than FMAs do.


class TensorCores(NamedTuple):
    """Multiplies with `mma`. A unit is 16 rows by 32 bytes of an operand: four registers of 8 rows by 16 bytes."""

    dtype: DType  # Of the operands, as they are read.
    total: DType
    has_deep_mma: bool
    adds_apart: bool = False  # Whether each product starts from zero, and is then added in `f32`.
    unit: tuple[int, int] = (16, 16)
    prefetches: bool = True  # Whether there are registers to hold the next step's operands.
    read_cost: float = 0.5  # Of one operand's unit, where multiplying a pair costs 1.

    @property
    def depth(self) -> int:
        return 32 // self.dtype.itemsize

    def swizzle(self, k_major: bool) -> tuple[int, int]:
        """The last two arguments of `staged`."""
        return (1, 1) if k_major else {1: (2, 1), 2: (1, 1), 4: (1, 2)}[self.dtype.itemsize]

    def zeros(self) -> Any:
        return (self.total(0),) * 8

    def read(self, source: Any, side: int, warp_row: Int, row: int, k: Int) -> Any:
        """The unit whose first row is `warp_row + row`."""
        lane, size = thread_rank() % WARP_SIZE, self.dtype.itemsize
        half_depth, quarter, line = self.depth // 2, lane >> 3, lane & 7
        # The instruction wants a's quarters down first, and b's along K first.
        lower, deeper = (quarter >> 1, quarter & 1) if side else (quarter & 1, quarter >> 1)
        if source.has_chunks and (source.k_major or size == 2):
            down, along = (line, 0) if source.k_major else (0, line)
            position = warp_row + lower * 8 + down, deeper * half_depth + along
            registers = ldmatrix(source.chunk(position, (row, k)), 4, not source.k_major)
        elif self._interleaves(source):
            position = warp_row, (quarter >> 1) * half_depth + line * 2 + (quarter & 1)
            pairs = ldmatrix(source.chunk(position, (row, k)), 4, True)
            evens = [pairs[i] & _EVEN_BYTES | pairs[i + 1] << 8 & _ODD_BYTES for i in (0, 2)]
            odds = [pairs[i] >> 8 & _EVEN_BYTES | pairs[i + 1] & _ODD_BYTES for i in (0, 2)]
            registers = (*evens, *odds) if side else (evens[0], odds[0], evens[1], odds[1])
        else:
            position = warp_row + (lane >> 2), (lane & 3) * (4 // size)
            quarters = [(i >> 1, i & 1) if side else (i & 1, i >> 1) for i in (0, 1, 2, 3)]
            registers = tuple([_packed(source, position, row + i * 8, k + j * half_depth) for i, j in quarters])
        return tuple([to_nearest_tf32(bits) for bits in registers]) if self.dtype is f32 else registers

    def _interleaves(self, source: Any) -> bool:
        """Whether even rows are in one half and odd rows in the other, as `ldmatrix` leaves transposed bytes."""
        return source.has_chunks and not source.k_major and self.dtype.itemsize == 1

    def multiply(self, a: Any, b: Any, acc: Any) -> Any:
        return self._half(a, b[:2], acc[:4]) + self._half(a, b[2:], acc[4:])

    def _half(self, a: Any, b: Any, acc: Any) -> Any:
        element = "tf32" if self.dtype is f32 else self.dtype
        if self.adds_apart:
            return tuple([x + y for x, y in zip(acc, mma(a, b, self.zeros()[:4], element), strict=True)])
        if self.has_deep_mma:
            return mma(a, b, acc, element)
        return mma(a[2:], b[1:], mma(a[:2], b[:1], acc, element), element)

    def runs(self, a: Any, b: Any, acc: Any) -> Any:
        """(row, column, neighbours along that row), given the operands' sources."""
        lane = thread_rank() % WARP_SIZE
        group, col = lane >> 2, (lane & 3) * 2
        rows = [group * 2 + i if self._interleaves(a) else group + i * 8 for i in (0, 1)]
        if self._interleaves(b):
            return [(row, col * 2, [acc[i * 2 + j] for j in (0, 4, 1, 5)]) for i, row in enumerate(rows)]
        return [(row, col + j * 8, acc[j * 4 + i * 2 :][:2]) for i, row in enumerate(rows) for j in (0, 1)]


def _packed(source: Any, position: Any, row: Int, k: Int) -> Any:
    bits, size = u32(0), source.dtype.itemsize
    for i in unroll(range(4 // size)):
        bits |= u32(bitcast(source.element(position, (row, k + i)), source.dtype.unsigned)) << i * size * 8
    return bits


def to_nearest_tf32(bits: Any) -> Any:
    """The tensor cores drop the low bits, so add half of the last place that they keep."""
    return bitcast(fma(bitcast(bits & _SIGN_AND_EXPONENT, f32), 2.0**-11, bitcast(bits, f32)), u32)


class F64TensorCores(NamedTuple):
    """Multiplies f64 with `mma`. A lane holds one number of each 8 rows by 4 along K."""

    has_tall_mma: bool  # Whether an instruction takes 16 rows, and so any depth up to 16. Otherwise it takes 8 by 4.
    depth: int = 4
    dtype: DType = f64
    total: DType = f64
    unit: tuple[int, int] = (16, 16)
    prefetches: bool = True
    read_cost: float = 0.5

    def swizzle(self, k_major: bool) -> tuple[int, int]:
        """In either order, half a warp reads 32 bytes from each of four lines."""
        return 1, 2

    def zeros(self) -> Any:
        return (self.total(0),) * 8

    def read(self, source: Any, side: int, warp_row: Int, row: int, k: Int) -> Any:
        """The upper and the lower half of a unit, by turns."""
        lane, steps = thread_rank() % WARP_SIZE, unroll(range(0, self.depth, 4))
        position = warp_row + (lane >> 2), lane & 3
        return tuple([source.element(position, (row + i, k + j)) for j in steps for i in (0, 8)])

    def multiply(self, a: Any, b: Any, acc: Any) -> Any:
        return self._half(a, b[::2], acc[:4]) + self._half(a, b[1::2], acc[4:])

    def _half(self, a: Any, b: Any, acc: Any) -> Any:
        if self.has_tall_mma:
            return mma(a, b, acc, f64)
        return mma(a[:1], b, acc[:2], f64) + mma(a[1:], b, acc[2:], f64)

    def runs(self, a: Any, b: Any, acc: Any) -> Any:
        lane = thread_rank() % WARP_SIZE
        row, col = lane >> 2, (lane & 3) * 2
        return [(row + i * 8, col + j * 8, acc[j * 4 + i * 2 :][:2]) for i in (0, 1) for j in (0, 1)]


class FmaUnits(NamedTuple):
    """Multiplies with each lane's own FMAs. The lanes stand in 8 rows of 4, and each has 4 by 4 sums of a unit."""

    dtype: DType
    total: DType
    unit: tuple[int, int] = (32, 16)
    prefetches: bool = False
    read_cost: float = 0.15

    @property
    def depth(self) -> int:
        return WIDEST // self.dtype.itemsize

    def swizzle(self, k_major: bool) -> tuple[int, int]:
        return int(k_major), 1

    def zeros(self) -> Any:
        return (self.total(0),) * 16

    def _rows(self, source: Any, side: int) -> tuple[Any, Any]:
        """A lane's first row, and how far from it its four are."""
        # A GPU serves a wide read in half the time if close lanes share an address.
        lane = thread_rank() % WARP_SIZE
        position, lanes = (lane >> 1 & 3, 4) if side else (lane & 1 | lane >> 2 & 6, 8)
        width = self.depth if source.has_chunks and not source.k_major else 1
        return position * width, [i // width * width * lanes + i % width for i in (0, 1, 2, 3)]

    def read(self, source: Any, side: int, warp_row: Int, row: int, k: Int) -> Any:
        """A lane's four rows, each `depth` long."""
        first, rows = self._rows(source, side)
        position, steps = (warp_row + first, 0), unroll(range(self.depth))
        if not source.has_chunks:
            return [[source.element(position, (row + i, k + step)) for step in steps] for i in rows]
        if source.k_major:
            return [read_all(source.chunk(position, (row + i, k)), True) for i in rows]
        starts = rows[:: self.depth]
        lines = [[x for i in starts for x in read_all(source.chunk(position, (row + i, k + j)), True)] for j in steps]
        return [[line[i] for line in lines] for i in (0, 1, 2, 3)]

    def multiply(self, a: Any, b: Any, acc: Any) -> Any:
        for step in unroll(range(self.depth)):
            acc = _outer_product([row[step] for row in a], [row[step] for row in b], acc)
        return acc

    def runs(self, a: Any, b: Any, acc: Any) -> Any:
        (first_row, rows), (first_col, cols) = self._rows(a, 0), self._rows(b, 1)
        width = self.depth if b.has_chunks and not b.k_major else 1
        starts = unroll(range(0, 4, width))
        return [
            (first_row + row, first_col + cols[j], acc[i * 4 + j :][:width])
            for i, row in enumerate(rows)
            for j in starts
        ]


Engine = TensorCores | F64TensorCores | FmaUnits


@in_cpython
def _outer_product(a: Any, b: Any, acc: Any) -> Any:
    """`acc` plus the outer product of `a` and `b`. CPython runs it only to compile sooner."""
    return tuple(acc[i * 4 + j] + x * y for i, x in enumerate(a) for j, y in enumerate(b))


def tensor_core_type(a: DType, b: DType, precision: str | None, capability: int) -> DType | None:
    """The type in which tensor cores would multiply these, if any. `f32` stands for tf32."""
    kinds, total = {a, b}, sum_type(a, b)
    # For each type that tensor cores multiply: the first architecture, and the types that it holds exactly.
    choices = [(dtype, 89, {dtype}) for dtype in (f8e4m3, f8e5m2)] + [(dtype, 80, {dtype}) for dtype in (i8, u8)]
    choices += [(f16, 75, {f16, f8e4m3, f8e5m2, i8, u8}), (bf16, 80, {bf16, f8e4m3, f8e5m2, i8, u8})]
    choices += [(f32, 80, kinds)] if precision == "tf32" and total is f32 else []
    usable = (dtype for dtype, first, holds in choices if capability >= first and kinds <= holds)
    return next((dtype for dtype in usable if dtype.is_float == total.is_float), None)


@in_cpython
def engine_for(problem: Problem) -> Engine:
    capability = active().target.capability
    if problem.total is f64 and capability in _QUICK_AT_F64:
        return F64TensorCores(capability >= 90)
    dtype = tensor_core_type(problem.a.dtype, problem.b.dtype, problem.precision, capability)
    if dtype is None:
        return FmaUnits(problem.total, problem.total)
    return TensorCores(dtype, problem.total, capability >= 80, adds_apart=truncates_sums(dtype, capability))
