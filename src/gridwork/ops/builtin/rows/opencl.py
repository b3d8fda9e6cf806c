"""`softmax` of long rows in pieces, however few their elements."""

from typing import Any

from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin import OPENCL
from gridwork.ops.builtin.rows import softmax as normalising
from gridwork.ops.dispatch.declaring import implement


@implement(normalising.softmax, name=OPENCL, target="opencl")
def softmax(x: Any, axis: int = -1) -> Tensor:
    return normalising.softmax_by(normalising.in_pieces, x, axis)
