"""A step joins `length` transforms of `done` points into one, for each of a row's `spread` butterflies.

So a short row takes one step, and a long one takes two or three. The functions say where a CPU's block keeps them.
"""

from typing import Any, NamedTuple

from gridwork.core.dtypes import u32
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.numbers.conversion import select
from gridwork.lang.threads.indices import block_idx
from gridwork.ops.builtin.elementwise.kernels import coordinates


class Step(NamedTuple):
    length: Any
    done: Any
    spread: Any
    radices: Any  # For a CPU, the factors of `length`, packed, with the first pass's in the lowest bits.
    inner_axes: Any  # Butterflies are numbered by (outer, inner, spread), or for columns by (outer, spread, inner).
    by_done: Any
    is_columns: Any
    writes_across: Any  # Whether neighbours in memory are in neighbouring butterflies, and not within one.


def slot_of(point: Any, lane: Any) -> Any:
    return point * WARP_SIZE + lane


def get(parts: Tensor, slot: Any) -> Any:
    return complex(parts[slot, 0], parts[slot, 1])


def put(parts: Tensor, slot: Any, value: Any) -> None:
    parts[slot, 0], parts[slot, 1] = value.real, value.imag


def butterfly_of(step: Step, lane: Any) -> tuple[Any, Any, Any, Any]:
    """The `outer` and `inner` of its row, its number `j` in that row, and `j % done`."""
    outer, middle, last = coordinates(block_idx.x * WARP_SIZE + lane, step.inner_axes)
    inner, j = select(step.is_columns, (last, middle), (middle, last))
    return outer, inner, j, coordinates(j, (step.by_done,))[1]


def reciprocal_of(divisor: Any) -> Any:
    return u32(2**31 - 1) // u32(max(divisor, 1)) + 1
