"""Plain loops over rows of `bf16`, a block to each row."""

import math

import numpy as np
from ml_dtypes import bfloat16

import gridwork as gw

from ..case import Case, Launch, poisoned
from .common import program, untuned


@gw.kernel
def normalise(x, weight, epsilon: gw.f32, out):
    row, width = gw.block_idx.x, x.shape[1]
    total = 0.0
    for i in gw.block.range(width):
        total += gw.f32(x[row, i]) ** 2
    scale = gw.rsqrt(gw.block.sum(total) / width + epsilon)
    for i in gw.block.range(width):
        out[row, i] = gw.f32(x[row, i]) * scale * gw.f32(weight[i])


@program((3, 1000), (1024, 4096), (16384, 4096))
def rms_norm(shape, random):
    x, weight = (random.standard_normal(size, np.float32).astype(bfloat16) for size in (shape, shape[1]))
    out = poisoned(shape, bfloat16)
    launch = Launch(normalise, (shape[0], 1), (256, 1), (x, weight, 1e-5, out), shape[1:], True)
    return Case(f"{shape[0]} x {shape[1]}", [launch], (out,), tolerance=1e-2)


@gw.kernel
def loss_and_gradient(logits, labels, losses, gradient):
    row, width = gw.block_idx.x, logits.shape[1]
    peak = -math.inf
    for i in gw.block.range(width):
        peak = max(peak, gw.f32(logits[row, i]))
    peak, total = gw.block.max(peak), 0.0
    for i in gw.block.range(width):
        total += math.exp(gw.f32(logits[row, i]) - peak)
    normaliser, label = peak + math.log(gw.block.sum(total)), labels[row]
    for i in gw.block.range(width):
        gradient[row, i] = math.exp(gw.f32(logits[row, i]) - normaliser) - (i == label)
    if gw.block.rank == 0:
        losses[row] = normaliser - gw.f32(logits[row, label])


@program((3, 1000), (64, 32000), (4096, 32000))
def cross_entropy(shape, random):
    logits, labels = (
        random.standard_normal(shape, np.float32).astype(bfloat16),
        random.integers(0, shape[1], shape[0], np.int32),
    )
    outputs = poisoned(shape[0]), poisoned(shape, bfloat16)
    launch = Launch(loss_and_gradient, (shape[0], 1), (256, 1), (logits, labels, *outputs), shape[1:], True)
    return Case(f"{shape[0]} x {shape[1]}", [launch], outputs)


@gw.kernel
def quantise(x, scales, codes):
    row, peak = gw.block_idx.x, 0.0
    for i in gw.block.range(x.shape[1]):
        peak = max(peak, abs(gw.f32(x[row, i])))
    scale = 127 / gw.block.max(peak)
    for i in gw.block.range(x.shape[1]):
        codes[row, i] = round(gw.f32(x[row, i]) * scale)
    if gw.block.rank == 0:
        scales[row] = scale


@untuned((3, 1000), (512, 6144), (16384, 6144))
def int8_rows(shape, random):
    x, outputs = random.standard_normal(shape, np.float32).astype(bfloat16), (poisoned(shape[0]), np.zeros(shape, "i1"))
    launch = Launch(quantise, (shape[0], 1), (256, 1), (x, *outputs), shape[1:], True)
    return Case(f"{shape[0]} x {shape[1]}", [launch], outputs, tolerance=1e-2)
