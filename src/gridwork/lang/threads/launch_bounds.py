"""What library code may ask of a launch, so that it can plan its registers and shared memory."""

from __future__ import annotations

import math

from gridwork.core.aliases import Bool
from gridwork.core.dtypes import u8
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.python.compile_time import static
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.budget import budget
from gridwork.lang.threads.indices import block_dim

_BANK_ROW = 128


@in_cpython
def fixed_block_size() -> int:
    """Compile for this launch's block, and for no more registers than that many threads can have."""
    function = active().function
    function.block = static((block_dim.x, block_dim.y, block_dim.z))
    return math.prod(function.block)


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
