"""Tile kernels as a user writes them from the guide, with no tuning, beside PyTorch. Needs a GPU.

python benchmarks/new_tiles.py [--save]
"""

import math
import statistics
import sys

import numpy as np
import stored
import torch
from timing import milliseconds

import gridwork as gw
from gridwork import block


@gw.kernel
def linear_with_residual(x, w, bias, residual, out):
    top, left = gw.block_idx.y * 128, gw.block_idx.x * 128
    total = block.zeros((128, 128))
    for k in range(0, x.shape[1], 64):
        total += block.load(x[top:, k:], (128, 64)) @ block.load(w[left:, k:], (128, 64)).T
    active = np.maximum(total + block.load(bias[left:], 128), 0)
    block.store(out[top:, left:], active + block.load(residual[top:, left:], (128, 128)))


def residual_block(random):
    x, w, bias, residual, out = map(random, ((6000, 2560), (3200, 2560), (3200,), (6000, 3200), (6000, 3200)))

    def ours():
        return linear_with_residual[(25, 47), 256](x, w, bias, residual, out)

    return ours, out, lambda: torch._addmm_activation(bias, x, w.T).add_(residual)


@gw.kernel
def best_match(queries, keys, out):
    top = gw.block_idx.x * 128
    rows, best = block.load(queries[top:], (128, 96)), block.full(128, -math.inf, gw.f32)
    for first in range(0, len(keys), 128):
        scores = rows @ block.load(keys[first:], (128, 96)).T
        best = np.maximum(best, np.where(first + block.arange(128) < len(keys), scores, -math.inf).max(axis=1))
    block.store(out[top:], best)


def best_matches(random):
    queries, keys, out = map(random, ((50_000, 96), (9000, 96), (50_000,)))
    return lambda: best_match[gw.ceildiv(50_000, 128), 256](queries, keys, out), out, lambda: (queries @ keys.T).amax(1)


@gw.kernel
def attend_nearby(q, k, v, out, window):
    head, top = gw.block_idx.y, gw.block_idx.x * 64
    rows, peak = block.load(q[head, top:], (64, 64)), block.full((64, 1), -1e30, gw.f32)
    total, weight = block.zeros((64, 64)), block.zeros((64, 1))
    for first in range(max(top - window, 0), top + 64, 64):
        scores = rows @ block.load(k[head, first:], (64, 64)).T * (0.125 / math.log(2))
        gap = top + block.arange(64)[:, None] - (first + block.arange(64))
        scores = np.where((gap >= 0) & (gap <= window), scores, -math.inf)
        higher = np.maximum(peak, scores.max(axis=1, keepdims=True))
        odds, fade = gw.fast.exp2(scores - higher), gw.fast.exp2(peak - higher)
        total = total * fade + odds.astype(q.dtype) @ block.load(v[head, first:], (64, 64))
        peak, weight = higher, weight * fade + odds.sum(axis=1, keepdims=True)
    block.store(out[head, top:], total / weight)


def sliding_window(random):
    """The peer is FlashAttention-2, with its own window."""
    q, k, v, out = (random((48, 8192, 64)) for _ in range(4))
    inputs, attend = [x[:, :, None] for x in (q, k, v)], torch.ops.aten._flash_attention_forward

    def theirs():
        return attend(*inputs, None, None, 8192, 8192, 0.0, True, False, window_size_left=512, window_size_right=0)

    return lambda: attend_nearby[(128, 48), 128](q, k, v, out, 512), out, lambda: theirs()[0][:, :, 0]


@gw.kernel
def normalise(x, scale, shift, out):
    row = block.load(x[gw.block_idx.x], 3072).astype(gw.f32)
    centred = np.where(block.arange(3072) < x.shape[1], row - row.sum() / x.shape[1], 0)
    standard = centred * gw.rsqrt((centred * centred).sum() / x.shape[1] + 1e-5)
    block.store(out[gw.block_idx.x], standard * block.load(scale, 3072) + block.load(shift, 3072))


def layer_norm(random):
    x, scale, shift, out = map(random, ((30_000, 2880), (2880,), (2880,), (30_000, 2880)))

    def theirs():
        return torch.nn.functional.layer_norm(x, (2880,), scale, shift)

    return lambda: normalise[len(x), 128](x, scale, shift, out), out, theirs


if __name__ == "__main__":
    table = [["Kernel", "ms", "Speed against PyTorch"]]
    for case in (residual_block, best_matches, sliding_window, layer_norm):
        ours, out, theirs = case(lambda shape: torch.randn(shape, device="cuda", dtype=torch.bfloat16))
        ours()
        assert (out - theirs()).float().norm() < 0.01 * out.float().norm(), case.__name__
        times = milliseconds({"ours": ours, "theirs": theirs})
        table.append(
            [case.__name__.replace("_", " "), f"{times['ours']:.3f}", f"{times['theirs'] / times['ours']:.2f}"]
        )
        print(*table[-1], sep="\t")
    table.append(["geometric mean", "", f"{statistics.geometric_mean(float(row[2]) for row in table[1:]):.2f}"])
    if "--save" in sys.argv:
        method, command = (
            "In `bf16`, with the first shapes that were tried. Medians of 9.",
            "python benchmarks/new_tiles.py",
        )
        machine = torch.cuda.get_device_name()
        stored.save("untuned_tiles", stored.Result("Tile kernels", machine, method, table, command, chart=table[0][2:]))
