"""Products with quantised weights, which have a scale for each 128 inputs."""

import numpy as np
from linear import corner, launch

import gridwork as gw
from gridwork import block

GROUP = 128


def pack_int4(weights):
    """Pack integers from -8 to 7, eight to a word, in AWQ's order: neighbours are 16 bits apart."""
    nibbles = (np.asarray(weights) + 8).astype(np.uint32).reshape(len(weights), -1, 4, 2)
    shifts = np.array([[0, 16], [4, 20], [8, 24], [12, 28]], np.uint32)
    return (nibbles << shifts).sum((2, 3), dtype=np.uint32).view(np.int32)


@gw.kernel
def multiply_int4(x, w, scales, out, rows: gw.Static[int], columns: gw.Static[int], groups: gw.Static[int]):
    (top, left), total, step = corner(len(x), rows, columns), block.zeros((rows, columns)), groups * GROUP
    shifts = (4 * block.arange(4)[:, None] + 16 * block.arange(2)).astype(gw.i32)

    def fetch(k):
        words = block.load(w[left:, k // 8 :], (columns, step // 8))
        return block.load(x[top:, k:], (rows, step)), words, block.load(scales[left:, k // GROUP :], (columns, groups))

    for _, (inputs, words, scale) in block.pipeline(range(0, x.shape[1], step), fetch):
        for i in gw.unroll(range(groups)):
            nibbles = (words[:, 16 * i : 16 * i + 16, None, None] >> shifts & 15).reshape(columns, GROUP)
            own, weights = inputs[:, i * GROUP : i * GROUP + GROUP], (nibbles - 8).astype(x.dtype)
            # Scale whichever is smaller: the product, or the weights.
            total += (own @ weights.T) * scale[:, i] if rows < GROUP else own @ (weights * scale[:, i : i + 1]).T
    block.store(out[top:, left:], total)


@gw.autotune(
    configs=[
        {"rows": 256, "columns": 128, "groups": 1},
        {"rows": 128, "columns": 128, "groups": 1},
        {"rows": 16, "columns": 256, "groups": 2},
        {"rows": 16, "columns": 64, "groups": 4},
    ]
)
def linear_int4(x, w, scales, out, *, rows, columns, groups):
    """`out = x @ weights.T`, where `w` is from `pack_int4`, and `scales` is (outputs, inputs / 128)."""
    launch(multiply_int4, out.shape, rows, columns, 2 * columns)(x, w, scales, out, rows, columns, groups)


@gw.kernel
def multiply_f8(x, x_scales, w, w_scales, out, rows: gw.Static[int], columns: gw.Static[int]):
    top, left = corner(len(x), rows, columns)
    parts = gw.unroll(range(0, columns, GROUP))  # One at a time, so that a product and the totals fit in registers.
    totals = [block.zeros((rows, GROUP)) for _ in parts]

    def fetch(k):
        scales = (
            block.load(x_scales[top:, k // GROUP], rows),
            block.load(w_scales[left // GROUP :, k // GROUP], len(parts)),
        )
        return block.load(x[top:, k:], (rows, GROUP)), block.load(w[left:, k:], (columns, GROUP)), *scales

    for _, (inputs, weights, of_rows, of_parts) in block.pipeline(range(0, x.shape[1], GROUP), fetch):
        for i, first in enumerate(parts):
            totals[i] += inputs @ weights[first : first + GROUP].T * (of_rows * of_parts[i])[:, None]
    block.store(out[top:, left:], np.concatenate(totals, axis=1))


@gw.autotune(configs=[{"rows": 128, "columns": 256}, {"rows": 128, "columns": 128}, {"rows": 64, "columns": 128}])
def linear_f8(x, x_scales, w, w_scales, out, *, rows, columns):
    """`out = x @ w.T` in `f8`. `x` has a scale for each 1 x 128 of its elements, and `w` for each 128 x 128."""
    launch(multiply_f8, out.shape, rows, columns)(x, x_scales, w, w_scales, out, rows, columns)
