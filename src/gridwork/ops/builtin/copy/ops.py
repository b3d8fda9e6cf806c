"""`contiguous`."""

from __future__ import annotations

from typing import Any

from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin import operands, samples
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic as host_arithmetic
from gridwork.ops.dispatch.declaring import op


@op("gridwork.contiguous", samples=samples.matrices("f4"))
def contiguous(x: Any) -> Tensor:
    """The same elements in row-major order: the same memory if they already are, and otherwise a copy."""
    tensor = transfers.from_host_data(x)
    return tensor if transfers.is_dense(tensor) else operands.dense_copy(host_arithmetic.queue_for([tensor]), tensor)
