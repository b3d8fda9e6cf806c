"""A network with two hidden layers, and its optimiser. The methods of both classes run inside kernels."""

import math
from typing import NamedTuple

import numpy as np
from leduc import OBSERVATION_BITS

import gridwork as gw
from gridwork import block

OUTPUTS = 16  # Three logits and a value, padded to the size of a tensor core's tile.
MOMENTUM, SQUARE_MOMENTUM, EPSILON = 0.5, 0.999, 1e-3  # More momentum makes the two players chase each other.

Vector = gw.Tensor[gw.f32, gw.DYNAMIC]


def weight_count(width):
    return (OBSERVATION_BITS + width + OUTPUTS) * width


def layers(vector, width):
    """The three matrices in a vector of weights or gradients, in a kernel or on the host."""
    first, second = OBSERVATION_BITS * width, (OBSERVATION_BITS + width) * width
    return (
        vector[:first].reshape(OBSERVATION_BITS, width),
        vector[first:second].reshape(width, width),
        vector[second : weight_count(width)].reshape(width, OUTPUTS),
    )


def initial_weights(width, seed):
    """The last layer is nearly zero, so play starts out uniform."""
    weights = np.random.default_rng(seed).standard_normal(weight_count(width), np.float32)
    for layer, scale in zip(layers(weights, width), (0.3, math.sqrt(2 / width), 0.001), strict=True):
        layer *= scale
    return weights


def policy_in_numpy(weights, width, observations, legal):
    w1, w2, w3 = layers(weights, width)
    inputs = (observations[:, None] >> np.arange(OBSERVATION_BITS) & 1).astype(weights.dtype)
    logits = np.where(legal, np.maximum(np.maximum(inputs @ w1, 0) @ w2, 0) @ w3[:, :3], -np.inf)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    return odds / odds.sum(axis=1, keepdims=True)


def relu(tile):
    return np.maximum(tile.astype(gw.f16), 0)


def through_relu(slopes, activations):
    return np.where(activations > 0, slopes.astype(gw.f16), 0)


def add_to(matrix, tile):
    block.store(matrix, block.load(matrix, tile.shape) + tile)


class Network:
    """Works on a batch of `rows`. All the threads of `scope` call each method together.

    Each block holds the weights as tiles, and takes a slab of the batch through all the layers in its registers.
    """

    def __init__(self, scope, rows, width):
        memory = gw.shared if scope is block else gw.workspace
        self.scope, self.width = scope, width
        # Tensor cores give a warp 16 rows. A grid takes fewer at a time, so that more blocks have a share.
        self.slab = gw.static(min(rows, gw.ceildiv(block.size, 2 if scope is block else 4)))
        self.observations = memory(gw.i32, rows)
        self.outputs = memory(gw.f32, (rows, OUTPUTS + 4))[:, :OUTPUTS]  # The padding eases bank conflicts.

    def load(self, weights):
        self.w1, self.w2, self.w3 = [block.load(w, w.shape).astype(gw.f16) for w in layers(weights, self.width)]

    def tops(self):
        """The first row of each of this block's slabs."""
        first, blocks = (0, 1) if self.scope is block else (block.index, block.count)
        return range(first * self.slab, len(self.outputs), blocks * self.slab)

    def activations(self, top):
        bits = block.load(self.observations[top:], self.slab)[:, None] >> block.arange(OBSERVATION_BITS).astype(gw.i32)
        inputs = (bits & 1).astype(gw.f16)
        first = relu(inputs @ self.w1)
        return inputs, first, relu(first @ self.w2)

    def forward(self):
        self.scope.sync()
        for top in self.tops():
            block.store(self.outputs[top:], self.activations(top)[-1] @ self.w3)
        self.scope.sync()

    def backward(self, gradient):
        """Add to `gradient`, which is this block's alone, given the outputs' own in `outputs`."""
        g1, g2, g3 = layers(gradient, self.width)
        self.scope.sync()
        for top in self.tops():
            inputs, first, second = self.activations(top)
            slopes = block.load(self.outputs[top:], (self.slab, OUTPUTS)).astype(gw.f16)
            add_to(g3, second.T @ slopes)
            slopes = through_relu(slopes @ self.w3.T, second)
            add_to(g2, first.T @ slopes)
            add_to(g1, inputs.T @ through_relu(slopes @ self.w2.T, first))
        self.scope.sync()


class Adam(NamedTuple):
    weights: Vector
    mean: Vector  # Of the gradient.
    mean_square: Vector
    average: Vector  # Of recent weights. They circle the equilibrium, so this is closer to it.

    def step(self, gradients, rate, number):
        """Take step `number`, from 1, down the sum of the rows of `gradients`, and clear them. The grid calls this."""
        mean_so_far, square_so_far = 1 - MOMENTUM**number, 1 - SQUARE_MOMENTUM**number
        gw.grid.sync()
        for i in gw.grid.range(len(self.weights)):
            gradient = gradients[:, i].sum()
            gradients[:, i] = 0
            self.mean[i] += (1 - MOMENTUM) * (gradient - self.mean[i])
            self.mean_square[i] += (1 - SQUARE_MOMENTUM) * (gradient**2 - self.mean_square[i])
            spread = math.sqrt(self.mean_square[i] / square_so_far)
            self.weights[i] -= rate * self.mean[i] / mean_so_far / (spread + EPSILON)
            self.average[i] += (self.weights[i] - self.average[i]) * 8 / (number + 7)
        gw.grid.sync()
