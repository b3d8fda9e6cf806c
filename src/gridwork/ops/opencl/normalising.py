"""`softmax` of long rows in pieces, however few their elements."""

from typing import Any

from gridwork.core.tensor import Tensor
from gridwork.ops.builtin import normalising
from gridwork.ops.dispatch.declaring import implement
from gridwork.ops.opencl import NAME


@implement(normalising.softmax, name=NAME, target="opencl")
def softmax(x: Any, axis: int = -1) -> Tensor:
    return normalising.softmax_by(normalising.in_pieces, x, axis)
