"""A 64-128-128-16 `f16` network in a persistent kernel, beside PyTorch under a CUDA graph. Needs a GPU.

Each evaluation reads its batch from global memory, writes its outputs there, and ends at a grid barrier.
"""

import itertools

import numpy as np
import torch
from timing import cuda_graph, milliseconds

import gridwork as gw
from gridwork import block

WIDTHS, REPEATS = (64, 128, 128, 16), 50
Inputs, Outputs = (gw.Tensor[gw.f16, gw.Dim("batch"), width] for width in (WIDTHS[0], WIDTHS[-1]))


@gw.kernel
def in_each_block(x: Inputs, weights, biases, y: Outputs, repeats, rows: gw.Static[int]):
    """Each block keeps the whole network, and takes `rows` of the batch at a time. Activations stay in registers."""
    w1, w2, w3 = map(block.load, weights, itertools.pairwise(WIDTHS))
    b1, b2, b3 = map(block.load, biases, WIDTHS[1:])
    tops = range(gw.block_idx.x * rows, len(x), gw.grid_dim.x * rows)
    for _ in range(repeats):
        for top, inputs in block.pipeline(tops, lambda top: block.load(x[top:], (rows, WIDTHS[0])), stages=2):
            first = np.maximum((inputs @ w1).astype(gw.f16) + b1, 0)
            second = np.maximum((first @ w2).astype(gw.f16) + b2, 0)
            block.store(y[top:], second @ w3 + b3)
        gw.grid.sync()


def layer(x, weight, bias, out, is_last=False):
    gw.grid.matmul(
        x, weight, out, epilogue=lambda value, row, col: value + bias[col] if is_last else max(value + bias[col], 0)
    )


@gw.kernel
def across_the_grid(x: Inputs, weights, biases, y: Outputs, repeats):
    first, second = (gw.workspace(gw.f16, (len(x), 128), zeroed=False) for _ in range(2))
    for _ in range(repeats):
        layer(x, weights[0], biases[0], first)
        layer(first, weights[1], biases[1], second)
        layer(second, weights[2], biases[2], y, is_last=True)


def compare(batch, blocks):
    random = {"device": "cuda", "dtype": torch.float16}
    weights = tuple(torch.randn(shape, **random) / shape[0] ** 0.5 for shape in itertools.pairwise(WIDTHS))
    biases = tuple(torch.randn(width, **random) for width in WIDTHS[1:])
    x, y = torch.randn(batch, WIDTHS[0], **random), torch.zeros(batch, WIDTHS[-1], **random)

    def plain():
        first = torch.addmm(biases[0], x, weights[0]).relu_()
        return torch.addmm(biases[2], torch.addmm(biases[1], first, weights[1]).relu_(), weights[2])

    def fused():
        first = torch._addmm_activation(biases[0], x, weights[0])
        return torch.addmm(biases[2], torch._addmm_activation(biases[1], first, weights[1]), weights[2])

    def in_blocks(rows, threads):
        return lambda: in_each_block[gw.AUTO, threads](x, weights, biases, y, REPEATS, rows)

    ours = {f"{rows} rows, {threads} threads": in_blocks(rows, threads) for rows, threads in blocks}
    ours["grid"] = lambda: across_the_grid[gw.AUTO, 256](x, weights, biases, y, REPEATS)
    for work in ours.values():
        y.zero_()
        work()
        torch.testing.assert_close(y, plain(), atol=0.02, rtol=0.01)
    peers = {"PyTorch": cuda_graph(plain, REPEATS), "PyTorch, ReLU fused": cuda_graph(fused, REPEATS)}
    times = milliseconds(peers | ours)
    print(f"A batch of {batch:,}")
    for name, time in times.items():
        print(f"  {name:22} {time * 1000 / REPEATS:8.2f} µs  {times['PyTorch'] / time:.2f}x")


if __name__ == "__main__":
    print(gw.DeviceContext().device.name)
    compare(1 << 10, [(16, 128), (16, 256), (64, 256)])
    compare(1 << 14, [(64, 128), (128, 256)])
    compare(1 << 18, [(64, 128), (128, 128), (192, 384), (256, 256)])
    print("Registers and bytes of stack:", [(x.registers, x.local_bytes) for x in in_each_block.specializations])
