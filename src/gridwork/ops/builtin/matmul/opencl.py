"""`matmul` with too few tiles to fill a device: K is shared out as a batch, and the shares are then added up."""

import math
from typing import Any

from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.tensor import Tensor
from gridwork.lib.tiles.precisions import sum_type
from gridwork.ops.builtin import OPENCL
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.matmul import ops as products
from gridwork.ops.builtin.rows import reductions
from gridwork.ops.dispatch.declaring import implement
from gridwork.runtime.device import Queue

_TILE, _MOST_TILES = 128, 32
_LEAST_DEPTH, _LEAST_SHARE = 2048, 256
_MOST_FOR_THREADS = 16  # Elements of output. With so few, one thread takes each share of each.


def _is_deep(a: Any, b: Any) -> bool:
    left, right = (list(getattr(operand, "shape", ())) for operand in (a, b))
    if not (0 < len(left) <= 2 and 0 < len(right) <= 2):
        return False
    m, n = math.prod(left[:-1]), math.prod(right[1:])
    return bool(left[-1] >= _LEAST_DEPTH and ceildiv(m, _TILE) * ceildiv(n, _TILE) <= _MOST_TILES)


def _in_shares(queue: Queue, out: Tensor, a: Tensor, b: Tensor, precision: Any) -> None:
    (_, m, n), k = out.shape, a.shape[2]
    wanted = ceildiv(4 * queue.device.compute_units, ceildiv(m, _TILE) * ceildiv(n, _TILE))
    wanted = 1 << wanted.bit_length() - 1  # It often divides K, which spares a launch.
    is_tiny = m * n <= _MOST_FOR_THREADS
    depth = _LEAST_SHARE if is_tiny else max(ceildiv(k, wanted), _LEAST_SHARE)
    count, rest = divmod(k, depth)
    between, within = (1, count) if is_tiny else (depth, 1)  # Neighbouring threads read neighbours.

    def shares(x: Tensor) -> Tensor:
        (_, rows, _), (_, down, along) = x.shape, x.strides
        return x._view(Layout._trusted((count, rows, depth), (between * along, down, within * along)))

    sums = transfers.allocate(queue, sum_type(a.dtype, b.dtype), (count + bool(rest), m, n))
    products.launch(queue, sums[:count], shares(a), shares(b.permute(0, 2, 1)).permute(0, 2, 1), precision)
    if rest:
        products.launch(queue, sums[count:], a[:, :, k - rest :], b[:, k - rest :], precision)
    total = transfers.allocate(queue, sums.dtype, (1, m, n))
    reductions.reduce_into("sum", sums, [0], total, *reductions.adding(sums.dtype), None)
    transfers.copy(out, total)


@implement(products.matmul, name=OPENCL, target="opencl", when=_is_deep)
def matmul(a: Any, b: Any, /, out: Any = None, *, dtype: Any = None, precision: str | None = None) -> Any:
    return products.matmul_by(_in_shares, a, b, out, dtype, precision)
