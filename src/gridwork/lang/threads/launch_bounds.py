"""What library code may ask of a launch, so that it can plan its registers and shared memory."""

from __future__ import annotations

import math

from gridwork.core.aliases import Bool
from gridwork.core.dtypes import u8
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.python.compile_time import static
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.budget import budget
from gridwork.lang.threads.indices import block_dim

REGISTER_FILE = 64 * 1024
_BANK_ROW, _MOST_REGISTERS = 128, 255
_QUARTERS = 4 * WARP_SIZE  # Threads. Each of four schedulers has its own registers, and its own warps.


@in_cpython
def fixed_block_size() -> int:
    """Compile for this launch's block, and for no more registers than that many threads can have."""
    function = active().function
    function.block = static((block_dim.x, block_dim.y, block_dim.z))
    return math.prod(function.block)


@in_cpython
def registers_for_a_thread() -> int:
    """The most that each can have, in this launch's block."""
    options, seats = (
        active().options,
        ceildiv(fixed_block_size(), WARP_SIZE) * WARP_SIZE * (active().options.min_blocks or 1),
    )
    return min(REGISTER_FILE // (ceildiv(seats, _QUARTERS) * _QUARTERS), options.max_registers or _MOST_REGISTERS)


@in_cpython
def assumed(condition: Bool) -> bool:
    """Whether `condition`, on the block's shape, holds. A package must serve any block, and so assumes nothing."""
    return not active().target.hides_source and bool(static(condition))


@in_cpython
def scratch_memory(size: int) -> Tensor:
    """Shared bytes, of which the caller could make do with fewer: it takes at most `Budget.shared_bytes`."""
    allowed, memory = budget.get(), shared(u8, size)
    allowed.largest_scratch = max(allowed.largest_scratch, size)
    memory._storage.address.value.op.attrs["align"] = _BANK_ROW
    return memory.unchecked()
