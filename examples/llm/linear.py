"""Products with a layer's weights, which are (outputs, inputs): plain, gated, and by experts."""

import gridwork as gw
from gridwork import block

SHAPES = [{"rows": 128, "columns": 256}, {"rows": 128, "columns": 128}, {"rows": 16, "columns": 64}]
BAND = 8  # Blocks go down this many tiles before they go across, so that their operands stay in the cache.


def corner(height, rows, columns):
    """This block's first row and first column, in an output of that height."""
    down, number = gw.ceildiv(height, rows), gw.block_idx.x
    top = number // (BAND * (gw.grid_dim.x // down)) * BAND
    column, row = divmod(number - top * (gw.grid_dim.x // down), min(BAND, down - top))
    return (top + row) * rows, column * columns


def launch(kernel, shape, rows, columns, threads=None):
    blocks = gw.ceildiv(shape[0], rows) * gw.ceildiv(shape[1], columns)
    return kernel[blocks, threads or (256 if rows * columns >= 128**2 else 128)]


def products(x, weights, shape, rows=None):
    """A tile of `x @ w.T` for each `w` in `weights`."""
    step, totals = 128 // x.dtype.itemsize, [block.zeros(shape) for _ in weights]

    def fetch(k):
        inputs = block.load(x[:, k:], (shape[0], step), rows=rows)
        return inputs, [block.load(w[:, k:], (shape[1], step)) for w in weights]

    for _, (inputs, tiles) in block.pipeline(range(0, x.shape[1], step), fetch):
        totals = [total + inputs @ tile.T for total, tile in zip(totals, tiles, strict=True)]
    return totals


@gw.kernel
def multiply(x, w, out, rows: gw.Static[int], columns: gw.Static[int]):
    top, left = corner(len(x), rows, columns)
    block.store(out[top:, left:], *products(x[top:], [w[left:]], (rows, columns)))


@gw.autotune(configs=SHAPES)
def linear(x, w, out, *, rows, columns):
    """`out = x @ w.T`."""
    launch(multiply, out.shape, rows, columns)(x, w, out, rows, columns)


@gw.kernel
def multiply_and_gate(x, w_gate, w_up, out, rows: gw.Static[int], columns: gw.Static[int]):
    top, left = corner(len(x), rows, columns)
    gate, up = products(x[top:], [w_gate[left:], w_up[left:]], (rows, columns))
    block.store(out[top:, left:], gw.fast.divide(gate, 1 + gw.fast.exp(-gate)) * up)


@gw.autotune(configs=SHAPES[1:])
def swiglu(x, w_gate, w_up, out, *, rows, columns):
    """`out = silu(x @ w_gate.T) * (x @ w_up.T)`."""
    launch(multiply_and_gate, out.shape, rows, columns)(x, w_gate, w_up, out, rows, columns)


@gw.kernel
def multiply_by_experts(x, tokens, starts, w, out, rows: gw.Static[int], columns: gw.Static[int]):
    skipped, left = corner(len(out) + len(w) * rows, rows, columns)
    for expert in range(len(w)):
        top, stop = starts[expert] + skipped, starts[expert + 1]
        if top < stop:
            chosen = block.load(tokens[top:stop], rows)
            block.store(out[top:stop, left:], *products(x, [w[expert, left:]], (rows, columns), chosen))
            return
        skipped -= gw.ceildiv(stop - starts[expert], rows) * rows


@gw.autotune(configs=SHAPES)
def grouped_linear(x, tokens, starts, w, out, *, rows, columns):
    """`out[i] = x[tokens[i]] @ w[e].T`, for each `i` from `starts[e]` up to `starts[e + 1]`."""
    padded = len(out) + len(w) * rows, out.shape[1]
    launch(multiply_by_experts, padded, rows, columns)(x, tokens, starts, w, out, rows, columns)
