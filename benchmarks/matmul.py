"""`gw.ops.matmul` on random shapes, types and layouts, and on real networks' layers. See `sweep.py`."""

import math

import numpy as np
import sweep
import torch
from sweep import Case

from gridwork import ops

# The inputs and outputs of layers of GPT-2, ViT-L, SmolLM2-135M and Llama 3 8B.
LAYERS = [(768, 2304), (3072, 768), (1024, 4096), (576, 1536), (1536, 576), (4096, 6144), (4096, 14336), (14336, 4096)]


def product(draw, m, n, k, batch=(), is_narrow=False):
    narrow = [torch.bfloat16, torch.bfloat16, torch.float16] if draw.device == "cuda" else [torch.float32] * 2
    dtype = narrow[0] if is_narrow else draw.choice([*narrow, torch.float32, torch.float64])

    def matrix(rows, columns):
        is_transposed = draw.random() < 0.3
        whole = draw.array((*batch, *((columns, rows) if is_transposed else (rows, columns))), dtype, False)
        return whole.mT if is_transposed else whole

    return Case("matmul", (matrix(m, k), matrix(k, n)), ops.matmul, torch.matmul, np.matmul)


def general(draw):
    """The largest of its three matrices has the drawn size."""
    size, logs = draw.log_uniform(*draw.sizes), [draw.random() + 0.2 for _ in range(3)]
    return product(draw, *(round(size ** (item / (sum(logs) - min(logs)))) for item in logs))


def skinny(draw):
    few, (long, k) = draw.log_uniform(1, 32), draw.shape(2, 2)
    few = min(few, max(int(draw.sizes[1] // max(long, k)), 1))
    return product(draw, *draw.choice([(long, few), (few, long)]), k)


def batched(draw):
    size = draw.log_uniform(*draw.sizes)
    m, n, k = (draw.log_uniform(4, min(math.isqrt(size // 2), 1024)) for _ in range(3))
    return product(draw, m, n, k, (max(size // max(m * n, m * k, n * k), 2),))


def network(draw):
    k, n = draw.choice([layer for layer in LAYERS if math.prod(layer) <= draw.sizes[1]] or LAYERS[3:5])
    return product(draw, draw.log_uniform(1, min(8192, draw.sizes[1] // max(n, k))), n, k)


def large(draw):
    """Each side is a multiple of 256, from a fifth of the most that a square may have."""
    most = math.isqrt(int(draw.sizes[1])) // 256
    return product(draw, *(256 * draw.log_uniform(max(most // 5, 1), most) for _ in range(3)), is_narrow=True)


FAMILIES = {item.__name__: item for item in (general, skinny, batched, network, large)}

if __name__ == "__main__":
    sweep.main("matmul", "`gw.ops.matmul`, on a random sweep", FAMILIES, __doc__)
