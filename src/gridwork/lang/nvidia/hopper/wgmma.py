"""Multiplication by a warpgroup: four warps, whose tensor cores read the operands from shared memory by themselves."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Bool, DTypeLike
from gridwork.core.dtypes import bool_, f32, i32, i64, u32
from gridwork.core.layout.symbolic import select
from gridwork.core.structs import as_dtype
from gridwork.core.target import SwizzledTile
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, describe, scalar
from gridwork.ir.nodes import SHARED, Value
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.nvidia.hopper.groups import WARPGROUP_SIZE, emulate_warpgroup_barrier
from gridwork.lang.nvidia.hopper.tma import GRAIN, SWIZZLES, alignment_for
from gridwork.lang.nvidia.instruction_operands import checked_start, need_hopper, one_of, pointer_to, registers
from gridwork.lang.python.operators import truth
from gridwork.lang.tensors import freshness
from gridwork.lang.threads.launch_bounds import fixed_block_size

ROWS, DEPTH_BYTES = 64, 32  # Of one multiplication.
_ELEMENT_BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "f8e4m3": 1, "f8e5m2": 1, "i8": 1, "u8": 1}
_TRANSPOSED_LINES = 16


class MatrixDescriptor(NamedTuple):
    start: Any
    swizzle: int
    transposed: bool
    panel_bytes: int


@in_cpython
def wgmma_operand(
    start: Tensor | Pointer, swizzle: int = 128, transposed: bool = False, panel_bytes: int = 0
) -> MatrixDescriptor:
    """A matrix in shared memory from the first element of `start`, in lines of `swizzle` bytes as TMA leaves them.

    A line runs along K. If `transposed`, it runs across, and the next panel of lines is `panel_bytes` further on.
    """
    swizzle = one_of("`swizzle`", swizzle, SWIZZLES, "32, 64 or 128")
    steps = range(0, 1 << 18, alignment_for(swizzle))
    panel_bytes = one_of("`panel_bytes`", panel_bytes, steps, f"a multiple of {steps.step}, under 2**18")
    transposed = bool(one_of("`transposed`", transposed, (False, True), "True or False"))
    return MatrixDescriptor(
        pointer_to("The start of `gw.cuda.wgmma_operand`", start, SHARED), swizzle, transposed, panel_bytes
    )


def _tile(name: str, operand: Any, rows: int, size: int) -> tuple[list[Value], SwizzledTile]:
    if not isinstance(operand, MatrixDescriptor):
        raise TypeError(f"`{name}` in `gw.cuda.wgmma` comes from `gw.cuda.wgmma_operand`, not {describe(operand)}.")
    start, line, transposed, panel_bytes = operand
    span = (rows - 1) * line + DEPTH_BYTES
    if transposed:
        panels = -(-rows * size // line)
        if size != 2 or (panels > 1 and not panel_bytes):
            raise ValueError(f"A transposed `{name}` must be f16 or bf16, and have `panel_bytes` if wider than a line.")
        span = (panels - 1) * panel_bytes + (_TRANSPOSED_LINES - 1) * line + min(rows * size, line)
    first = checked_start(f"`{name}` in `gw.cuda.wgmma`", start, GRAIN, span)
    byte = first._offset * first.dtype.itemsize
    in_first_line = byte % alignment_for(line) <= (0 if transposed else line - DEPTH_BYTES)
    memory = first._storage.require(in_first_line, f"`{name}` must start in the first line of a group of eight.")
    return [memory.address.value, value_of(select(memory.valid, byte, 0), i64)], SwizzledTile(*operand[1:])


@in_cpython
def wgmma(a: Any, b: MatrixDescriptor, c: Any, dtype: DTypeLike, accumulate: Bool = True) -> tuple[Any, ...]:
    """Start `a @ b + c` for 64 rows, `2 * len(c)` columns and 32 bytes along K. All of a warpgroup makes the call.

    The result may only be passed to another `wgmma`, or to `wgmma_wait`. `a` may be four registers, as for `mma`.
    """
    need_hopper("`gw.cuda.wgmma`")
    if fixed_block_size() < WARPGROUP_SIZE:
        raise ValueError(f"`gw.cuda.wgmma` needs 128 threads, but the block has {fixed_block_size()}.")
    element = "tf32" if isinstance(dtype, str) and dtype == "tf32" else str(as_dtype(dtype))
    if element not in _ELEMENT_BYTES:
        raise TypeError(f'`gw.cuda.wgmma` multiplies f16, bf16, "tf32", i8, u8, f8e4m3 or f8e5m2, not {element}.')
    size, total = _ELEMENT_BYTES[element], i32 if element in ("i8", "u8") else f32
    sums = registers("wgmma", "c", c, total)
    step = 8 if total is i32 and len(sums) > 16 else 4
    if len(sums) % step or not 0 < len(sums) <= 128:
        raise ValueError(f"The length of `c` in `gw.cuda.wgmma` is a multiple of {step} up to 128, not {len(sums)}.")
    right, form_of_b = _tile("b", b, 2 * len(sums), size)
    if isinstance(a, tuple | list) and not isinstance(a, MatrixDescriptor) and len(a) == 4:
        left, form_of_a = registers("wgmma", "a", a, u32), None
    else:
        left, form_of_a = _tile("a", a, ROWS, size)
    line = max(form.swizzle for form in (form_of_a, form_of_b) if form)
    attrs = {"element": element, "a": form_of_a, "b": form_of_b, "needs_alignment": alignment_for(line)}
    operands = [value_of(truth(accumulate), bool_), *right, *left, *sums]
    op = active().emit("wgmma", operands, [total] * len(sums), tiles=(1, 3) if form_of_a else (1,), **attrs)
    return tuple(map(scalar, op.results))


def _through(name: str, numbers: Any, **attrs: Any) -> tuple[Any, ...]:
    need_hopper(f"`gw.cuda.{name}`")
    if not isinstance(numbers, tuple | list):
        raise TypeError(f"`gw.cuda.{name}` takes a tuple of registers, not {describe(numbers)}.")
    if not all(isinstance(number, Scalar) and number.dtype in (f32, i32, u32) for number in numbers):
        raise TypeError(f"`gw.cuda.{name}` takes f32, i32 and u32 registers. Start sums as `(gw.f32(0),) * n`.")
    values = [value_of(number, number.dtype) for number in numbers]
    return tuple(map(scalar, active().emit(name, values, [value.type for value in values], **attrs).results))


@in_cpython
def wgmma_fence(sums: Any = ()) -> tuple[Any, ...]:
    """Call this before a run of `wgmma`s. Pass through it any registers that other code has just written."""
    return _through("wgmma_fence", sums)


@in_cpython
def wgmma_commit() -> None:
    """Make one group of the multiplications that the warpgroup has started since its last commit."""
    _through("wgmma_commit", ())


@in_cpython
def wgmma_wait(sums: Any = (), pending: int = 0) -> tuple[Any, ...]:
    """Wait for all but the last `pending` groups. Gives `sums` back, now fit to be read if they came from those."""
    freshness.note_store()
    finished = _through("wgmma_wait", sums, pending=one_of("`pending`", pending, range(8), "0 to 7"))
    if active().target.interpreted:
        call(emulate_warpgroup_barrier)
    return finished
