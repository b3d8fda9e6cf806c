"""The tensor cores' multiplication, and the instructions that move its matrices."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import DTypeLike, Int
from gridwork.core.dtypes import DType, bool_, f8e4m3, f8e5m2, f32, f64, i32, i64, u32
from gridwork.core.layout.layout import POINT
from gridwork.core.layout.symbolic import as_index, select
from gridwork.core.structs import as_dtype
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar, type_of
from gridwork.ir.nodes import GLOBAL, SHARED, Value
from gridwork.lang.numbers.conversion import expect_integer, value_of
from gridwork.lang.nvidia import instruction_operands
from gridwork.lang.nvidia.instruction_operands import (
    address_operands,
    checked_start,
    need,
    one_of,
    pointer_to,
    registers,
)
from gridwork.lang.tensors import freshness

_ROW_BYTES = 16
_MOST_PENDING = 63
# The first architecture for each type: with one register of `b`, and with two.
_FIRST_ARCHITECTURES = {
    "f16": (75, 80),
    "bf16": (80, 80),
    "tf32": (80, 80),
    "i8": (80, 80),
    "u8": (80, 80),
    "f8e4m3": (89, 89),
    "f8e5m2": (89, 89),
}
# The same for f64, by the lengths of `a`, `b` and `c`.
_F64_ARCHITECTURES: dict[tuple[int, ...], int] = {(1, 1, 2): 80, (2, 1, 4): 90, (4, 2, 4): 90, (8, 4, 4): 90}


def truncates_sums(dtype: DType, capability: int) -> bool:
    """Whether `mma` keeps only 14 bits of its sums, as Ada's is reported to for `f8`."""
    return capability == 89 and dtype in (f8e4m3, f8e5m2)


@in_cpython
def mma(a: Any, b: Any, c: Any, dtype: DTypeLike) -> tuple[Any, ...]:
    """This lane's part of `a @ b + c`, which the 32 lanes of a warp compute together.

    `a` and `b` are 4 and 2, or 2 and 1, `u32` registers of packed `dtype` elements, and `c` is 4 `f32`, or `i32` for
    integers. For `f64` they are all numbers: 1, 1 and 2, or from sm_90 2, 4 or 8 in `a`, half as many in `b`, and 4.
    """
    element = "tf32" if isinstance(dtype, str) and dtype == "tf32" else str(as_dtype(dtype))
    if element != "f64" and element not in _FIRST_ARCHITECTURES:
        raise TypeError(f'`gw.cuda.mma` multiplies f16, bf16, "tf32", f64, i8, u8, f8e4m3 or f8e5m2, not {element}.')
    packed, total = (f64, f64) if element == "f64" else (u32, i32 if element in ("i8", "u8") else f32)
    parts = registers("mma", "a", a, packed), registers("mma", "b", b, packed), registers("mma", "c", c, total)
    counts, allowed = tuple(map(len, parts)), list(_F64_ARCHITECTURES) if element == "f64" else [(4, 2, 4), (2, 1, 4)]
    if counts not in allowed:
        raise ValueError(
            f"For {element}, the lengths of `a`, `b` and `c` in `gw.cuda.mma` are {' or '.join(map(str, allowed))}, "
            f"not {counts}."
        )
    depth = counts[1]
    first = _F64_ARCHITECTURES[counts] if element == "f64" else _FIRST_ARCHITECTURES[element][depth - 1]
    need(f"`gw.cuda.mma` on {counts[:2]} registers of {element}", first)
    operands = [value for part in parts for value in part]
    op = active().emit("mma", operands, [total] * counts[2], element=element, depth=depth)
    if element != "tf32" and truncates_sums(as_dtype(dtype), active().target.capability):
        op.attrs["truncates"] = True
    return tuple(map(scalar, op.results))


@in_cpython
def ldmatrix(row: Tensor | Pointer, count: int = 4, transpose: bool = False) -> tuple[Any, ...]:
    """Load `count` 8x8 matrices of 16-bit elements from shared memory, as one `u32` of each in every lane.

    Lanes `8 * m` to `8 * m + 7` give the rows of matrix `m`. Lane `l` gets elements `2 * (l % 4)` and the next of row
    `l // 4`, or of that column with `transpose`.
    """
    need("`gw.cuda.ldmatrix`", 75)
    count = one_of("The count of `gw.cuda.ldmatrix`", count, (1, 2, 4), "1, 2 or 4")
    operands, attrs = _rows_of_matrices("ldmatrix", row, count, transpose)
    return tuple(map(scalar, active().emit("ldmatrix", operands, [u32] * count, **attrs).results))


@in_cpython
def stmatrix(row: Tensor | Pointer, registers: Any, transpose: bool = False) -> None:
    """Store 1, 2 or 4 8x8 matrices of 16-bit elements to shared memory, from a `u32` of each. It mirrors `ldmatrix`."""
    need("`gw.cuda.stmatrix`", 90)
    words = instruction_operands.registers("stmatrix", "registers", registers, u32)
    one_of("The number of registers in `gw.cuda.stmatrix`", len(words), (1, 2, 4), "1, 2 or 4")
    operands, attrs = _rows_of_matrices("stmatrix", row, len(words), transpose)
    freshness.note_store()
    active().emit("stmatrix", [*operands, *words], **attrs)


def _rows_of_matrices(call: str, row: Any, count: int, transpose: bool) -> tuple[list[Value], dict[str, Any]]:
    """The predicate, pointer and index of `ldmatrix` or `stmatrix`, and its attributes."""
    transpose = bool(one_of("`transpose`", transpose, (False, True), "True or False"))
    session, what = active(), f"The row of `gw.cuda.{call}`"
    is_used = 8 * count == WARP_SIZE or scalar(session.builder.pure("thread_rank", type=i64)) % WARP_SIZE < 8 * count
    first = checked_start(what, pointer_to(what, row, SHARED), _ROW_BYTES, select(is_used, _ROW_BYTES, 0))
    if session.target.capability < 80 or first._storage.checked is not False:
        # Turing wants a valid address even from the lanes that it ignores.
        first = Tensor._make(first._storage, first.dtype, POINT, select(is_used, first._offset, 0))
    pointer, index, unit = address_operands(first)
    return [value_of(first._storage.valid, bool_), pointer, index], {"site": 0, "unit": unit, "transpose": transpose}


@in_cpython
def cp_async(dst: Tensor | Pointer, src: Tensor | Pointer, size: int = 16, valid: Int | None = None) -> None:
    """Start copying `size` bytes (4, 8 or 16) from global to shared memory.

    With `valid`, only that many bytes are read, and the rest are zeros. A bool stands for all of them or none.
    """
    need("`gw.cuda.cp_async`", 80)
    size = one_of("The size of `gw.cuda.cp_async`", size, (4, 8, 16), "4, 8 or 16 bytes")
    names = "The destination of `gw.cuda.cp_async`", "The source of `gw.cuda.cp_async`"
    dst, src = pointer_to(names[0], dst, SHARED), pointer_to(names[1], src, GLOBAL)
    count, is_right = size, True
    if valid is not None and type_of(expect_integer(valid, "`valid`")).dtype is bool_:
        count = select(valid, size, 0)
    elif valid is not None:
        count, message = as_index(valid), f"`valid` in `gw.cuda.cp_async` must be from 0 to the size, {size}."
        is_right = src._window._storage.require((count >= 0) & (count <= size), message).valid
    first, source = checked_start(names[0], dst, size, size), checked_start(names[1], src, size, count)
    *target, unit = address_operands(first)
    *origin, source_unit = address_operands(source)
    # A bad read gives zeros, as a load's does.
    count = select(source._storage.valid & is_right, count, 0)
    freshness.note_store()
    operands = [value_of(first._storage.valid, bool_), *target, *origin, value_of(count, i64)]
    active().emit("cp_async", operands, site=0, size=size, unit=unit, source_unit=source_unit)


@in_cpython
def cp_async_commit() -> None:
    """Make one group of the copies that this thread has started since its last commit. It may be empty."""
    need("`gw.cuda.cp_async_commit`", 80)
    active().emit("cp_async_commit")


@in_cpython
def cp_async_wait(pending: int = 0) -> None:
    """Wait for all but this thread's last `pending` groups. Other threads see the data after a barrier."""
    need("`gw.cuda.cp_async_wait`", 80)
    what = "The count of `gw.cuda.cp_async_wait`"
    freshness.note_store()
    active().emit("cp_async_wait", pending=one_of(what, pending, range(_MOST_PENDING + 1), f"0 to {_MOST_PENDING}"))
