"""Learns gaussians from pictures, by Adam. The gradients are those that gridwork derives from the renderer."""

import math
from typing import Any, NamedTuple

import numpy as np

import gridwork as gw
from splatting.camera import pack
from splatting.gaussians import Gaussians, as_numpy, check_shapes
from splatting.rendering import render

_THREADS, _DECAYS = 256, (0.9, 0.99)


class Parameters(NamedTuple):
    """Gaussians in a form that any step keeps valid."""

    means: Any
    log_scales: Any
    rotations: Any
    logits: Any
    colours: Any  # The harmonics.

    def gaussians(self) -> Gaussians:
        opacities = 0.5 + 0.5 * np.tanh(0.5 * self.logits)  # The logistic function, with nothing to overflow.
        return Gaussians(self.means, np.exp(self.log_scales), self.rotations, opacities, self.colours)


def squared_error(parameters: Parameters, camera, picture):
    difference = render(parameters.gaussians(), camera, picture.ctx) - picture
    return (difference * difference).mean()


@gw.kernel
def adam(values, grads, first, second, rate: gw.f32, first_bias: gw.f32, second_bias: gw.f32):
    for i in gw.grid.range(len(values)):
        first[i] += (1 - _DECAYS[0]) * (grads[i] - first[i])
        second[i] += (1 - _DECAYS[1]) * (grads[i] * grads[i] - second[i])
        values[i] -= rate * first[i] / first_bias / (math.sqrt(second[i] / second_bias) + 1e-12)


class Trainer:
    """Each of `steps` calls of `step` moves the gaussians towards one of `views`: pairs of a camera and its picture."""

    def __init__(self, start: Gaussians, views, steps: int, ctx: gw.DeviceContext | None = None, seed: int = 0):
        check_shapes(start)
        self.ctx = ctx = ctx or gw.DeviceContext()
        self.views = [(camera, ctx.tensor(picture, gw.f32)) for camera, picture in checked_views(views)]
        self.steps, self.done, self._rng = steps, 0, np.random.default_rng(seed)
        self._order: list[int] = []
        means, scales, rotations, opacities, coefficients = as_numpy(start)
        scales, opacities = np.maximum(abs(scales), 1e-12), opacities.clip(1e-4, 1 - 1e-4)
        arrays = means, np.log(scales), rotations, np.log(opacities / (1 - opacities)), coefficients
        self.parameters = Parameters(*[ctx.tensor(array, gw.f32) for array in arrays])
        self._moments = [Parameters(*[ctx.zeros(array.shape) for array in arrays]) for _ in _DECAYS]
        size = float(np.median(scales)) if scales.size else 0
        self._rates = Parameters(0.12 * size, 0.04, 0.05, 0.06, 0.03)

    def gaussians(self) -> Gaussians:
        return self.parameters.gaussians()

    def step(self) -> gw.Tensor:
        """Gives the mean squared error of that view, before the step."""
        self._order = self._order or self._rng.permutation(len(self.views)).tolist()
        error, grads = gw.value_and_grad(squared_error)(self.parameters, *self.views[self._order.pop()])
        progress = min(self.done / max(self.steps, 1), 1)
        self.done += 1
        slowing, biases = 0.03 + 0.97 * math.cos(progress * math.pi / 2) ** 2, [1 - x**self.done for x in _DECAYS]
        for *arrays, rate in zip(self.parameters, grads, *self._moments, self._rates, strict=True):
            adam[gw.AUTO, _THREADS](*(array.reshape(array.size) for array in arrays), rate * slowing, *biases)
        return error

    def psnr(self, views) -> float:
        """The mean of these views' peak signal-to-noise ratios, in decibels."""
        gaussians = self.gaussians()
        pairs = ((render(gaussians, camera, self.ctx).numpy(), picture) for camera, picture in checked_views(views))
        return float(np.mean([decibels(np.mean((image.clip(0, 1) - picture) ** 2)) for image, picture in pairs]))


def decibels(mean_squared_error: float) -> float:
    return -10 * math.log10(max(mean_squared_error, 1e-12))


def checked_views(views):
    """With each picture as a NumPy array."""
    checked = []
    for number, (camera, given) in enumerate(views):
        pack(camera)
        picture = given if isinstance(given, np.ndarray) else gw.Tensor(given).numpy()
        if picture.shape != (shape := (camera.height, camera.width, 3)):
            raise ValueError(f"Picture {number} has the shape {picture.shape}, but its camera's is {shape}.")
        if not picture.size or picture.dtype.kind != "f" or not np.isfinite(picture).all():
            raise ValueError(f"Picture {number} must have pixels, which are finite floats from 0 to 1.")
        checked.append((camera, picture))
    if not checked:
        raise ValueError("There are no views.")
    return checked
