import math

import numpy as np
from numba import float32 as f32
from numba import prange

from .common import from_bf16, parallel, to_bf16


@parallel
def normalise(x, weight, epsilon, out):
    width = x.shape[1]
    for row in prange(len(x)):
        total = f32(0)
        for i in range(width):
            total += from_bf16(x[row, i]) * from_bf16(x[row, i])
        scale = f32(1) / math.sqrt(total / f32(width) + epsilon)
        for i in range(width):
            out[row, i] = to_bf16(from_bf16(x[row, i]) * scale * from_bf16(weight[i]))


@parallel
def loss_and_gradient(logits, labels, losses, gradient):
    for row in prange(len(logits)):
        peak, total, width = f32(-3e38), f32(0), logits.shape[1]
        for i in range(width):
            peak = max(peak, from_bf16(logits[row, i]))
        for i in range(width):
            total += math.exp(from_bf16(logits[row, i]) - peak)
        normaliser, label = peak + math.log(total), labels[row]
        for i in range(width):
            gradient[row, i] = to_bf16(math.exp(from_bf16(logits[row, i]) - normaliser) - f32(i == label))
        losses[row] = normaliser - from_bf16(logits[row, label])


@parallel
def quantise(x, scales, codes):
    for row in prange(len(x)):
        peak = f32(0)
        for i in range(x.shape[1]):
            peak = max(peak, abs(from_bf16(x[row, i])))
        scales[row] = scale = f32(127) / peak
        for i in range(x.shape[1]):
            codes[row, i] = np.int32(np.rint(from_bf16(x[row, i]) * scale))
