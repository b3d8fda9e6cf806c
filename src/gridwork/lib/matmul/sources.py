"""Where a tensor lies, and how, as far as is known while compiling."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Int
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import surely
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import Address
from gridwork.ir.nodes import GLOBAL, SHARED


@in_cpython
def vector_at(tensor: Tensor, offset: Int, length: int) -> Tensor:
    """`length` neighbours in memory, from `offset` elements past the tensor's first."""
    return tensor._view(Layout._trusted((length,), (1,)), offset=offset)


@in_cpython
def is_k_major(operand: Tensor) -> bool:
    """Whether neighbours in memory are along K, for an operand that is (rows, K)."""
    return bool(operand._parts) or surely(operand.strides[1] == 1) or not surely(operand.strides[0] == 1)


@in_cpython
def is_column_major(tensor: Tensor) -> bool:
    return not tensor._parts and surely(tensor.strides[0] == 1) and not surely(tensor.strides[-1] == 1)


def _is_in(operand: Tensor, space: Any) -> bool:
    address = operand._storage.address
    return not operand._parts and isinstance(address, Address) and address.value.type is space


@in_cpython
def is_shared(operand: Tensor) -> bool:
    return _is_in(operand, SHARED)


@in_cpython
def is_global(operand: Tensor) -> bool:
    return _is_in(operand, GLOBAL)
