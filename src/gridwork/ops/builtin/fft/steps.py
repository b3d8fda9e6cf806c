"""Where a step's butterflies lie, in its tensors and in shared memory. See `mixed_radix.py`."""

from typing import Any, NamedTuple

from gridwork.core.dtypes import i32, u32
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.compile_time import target
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_dim, block_idx, thread_idx
from gridwork.ops.builtin.elementwise.kernels import coordinates
from gridwork.ops.builtin.rows.teams import read_vector, write_vector


class Step(NamedTuple):
    length: Any
    done: Any
    spread: Any
    radices: Any  # The factors of `length`, packed, with the first pass's in the lowest bits.
    width_bits: Any  # A block holds 2**width_bits butterflies.
    inner_axes: Any  # Butterflies are numbered by (outer, inner, spread), or for columns by (outer, spread, inner).
    by_done: Any
    is_columns: Any
    reads_across: Any  # Whether neighbours in memory are in neighbouring butterflies, and not within one.
    writes_across: Any


def _width_bits(step: Step) -> Any:
    return WARP_SIZE.bit_length() - 1 if target.kind == "cpu" else i32(step.width_bits) & 15


def share_across(step: Step) -> tuple[Any, Any, Any]:
    """With neighbouring threads on neighbouring butterflies: this one's, its first point, and the step to its next."""
    if target.kind == "cpu":
        return thread_idx.x, 0, 1
    me, bits = i32(thread_idx.x), _width_bits(step)
    return me & (i32(1) << bits) - 1, me >> bits, max(i32(block_dim.x) >> bits, 1)


def slot_of(step: Step, point: Any, lane: Any) -> Any:
    return (point << _width_bits(step)) + lane


def buffers(real: Any, slots: Any) -> Tensor:
    """Two of (slots, 2). A CPU wants the real parts together, and a GPU wants each point in one access."""
    if target.kind == "cpu":
        return shared(real, (2, 2, slots + WARP_SIZE)).permute(0, 2, 1)
    return shared(real, (2, slots + (slots >> 4), 2))


def get(parts: Tensor, slot: Any) -> Any:
    if target.kind == "cpu":
        return complex(parts[slot, 0], parts[slot, 1])
    return complex(*read_vector(parts, 2 * (slot + (slot >> 4)), 2))  # The padding is against bank conflicts.


def put(parts: Tensor, slot: Any, value: Any) -> None:
    if target.kind == "cpu":
        parts[slot, 0], parts[slot, 1] = value.real, value.imag
    else:
        write_vector(parts, 2 * (slot + (slot >> 4)), (value.real, value.imag))


def butterfly_of(step: Step, lane: Any) -> tuple[Any, Any, Any, Any]:
    """The `outer` and `inner` of its row, its number `j` in that row, and `j % done`."""
    outer, middle, last = coordinates((block_idx.x << _width_bits(step)) + lane, step.inner_axes)
    inner, j = select(step.is_columns, (last, middle), (middle, last))
    return outer, inner, j, coordinates(j, (step.by_done,))[1]


def reciprocal_of(divisor: Any) -> Any:
    return u32(2**31 - 1) // u32(max(divisor, 1)) + 1
