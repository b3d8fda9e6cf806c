"""A transform that swaps a pattern for a vendor's op, while the rest of the graph is fused as usual."""

import math
from typing import Any

import numpy as np

import gridwork as gw


@gw.kernel
def scale_rows(x, out):
    row, total = gw.block_idx.x, 0.0
    for i in gw.block.range(x.shape[1]):
        total += x[row, i] * x[row, i]
    factor = 1 / math.sqrt(gw.block.sum(total) / x.shape[1] + 1e-6)
    for i in gw.block.range(x.shape[1]):
        out[row, i] = x[row, i] * factor


@gw.op("vendor.rms_norm")
def rms_norm(x: gw.Tensor) -> gw.Tensor:
    out = x.ctx.empty(x.shape, x.dtype)
    scale_rows[len(x), 128](x, out)
    return out


def from_parts(x: Any) -> Any:
    return x / np.sqrt(gw.ops.mean(x * x, -1, keepdims=True) + 1e-6)


def use_the_vendors_norm(graph: Any) -> Any:
    for node, (x,) in graph.match(from_parts):
        if len(x.shape) == 2:
            graph.replace(node, rms_norm, x)
    return graph


def layer(x: Any, weights: Any, bias: Any) -> Any:
    return np.maximum(from_parts(x) @ weights + bias, 0)


if __name__ == "__main__":
    random, ctx = np.random.default_rng(0), gw.DeviceContext()
    arguments = [ctx.tensor(random.standard_normal(shape, np.float32)) for shape in ((8, 32), (32, 16), (16,))]
    fast = gw.graph(layer, transforms=[use_the_vendors_norm])
    print(graph := fast.trace(*arguments))
    assert [node.op for node in graph.nodes] == ["vendor.rms_norm", "matmul"]
    np.testing.assert_allclose(fast(*arguments).numpy(), layer(*arguments).numpy(), atol=1e-4)
