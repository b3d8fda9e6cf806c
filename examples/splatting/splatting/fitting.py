"""Fits gaussians to one picture, by gradient descent through the renderer."""

import math

import numpy as np
import torch

from splatting import harmonics
from splatting.camera import Camera
from splatting.gaussians import Gaussians
from splatting.torch import render


class Fit:
    """The gaussians start at random in a thin slab that faces the camera, with the colours that they cover."""

    def __init__(self, picture: np.ndarray, count: int, steps: int, device: str = "cpu", seed: int = 0):
        height, width, _ = picture.shape
        focal = max(width, height)
        self.camera = Camera(np.eye(4), width, height, (focal, focal))
        self.picture = torch.as_tensor(picture, dtype=torch.float32, device=device)

        rng, spacing = np.random.default_rng(seed), math.sqrt(width * height / count) / focal
        pixels, depths = rng.uniform(0, (width, height), (count, 2)), rng.uniform(1, 1.01, (count, 1))
        colours = picture[pixels[:, 1].astype(int), pixels[:, 0].astype(int)].clip(0.02, 1)  # Black has no gradient.
        starts_and_rates = [
            (np.column_stack([(pixels - (width / 2, height / 2)) / focal * depths, depths]), 0.08 * spacing),
            (rng.normal(math.log(0.7 * spacing), 0.2, (count, 3)), 0.04),
            (rng.normal(size=(count, 4)), 0.06),
            (np.ones(count), 0.06),
            (harmonics.for_colours(colours), 0.04),
        ]
        self.parameters = [
            torch.tensor(start, dtype=torch.float32, device=device, requires_grad=True) for start, _ in starts_and_rates
        ]
        groups = [
            {"params": [parameter], "lr": rate}
            for parameter, (_, rate) in zip(self.parameters, starts_and_rates, strict=True)
        ]
        self.optimiser = torch.optim.Adam(groups, eps=1e-15)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimiser, max(steps, 1))

    def gaussians(self) -> Gaussians:
        means, log_scales, rotations, logits, coefficients = self.parameters
        return Gaussians(means, log_scales.exp(), rotations, logits.sigmoid(), coefficients)

    def image(self) -> torch.Tensor:
        return render(self.gaussians(), self.camera)

    def step(self) -> float:
        """Gives the peak signal-to-noise ratio before the step, in decibels."""
        error = torch.nn.functional.mse_loss(self.image(), self.picture)
        self.optimiser.zero_grad()
        error.backward()
        self.optimiser.step()
        self.schedule.step()
        return -10 * error.log10().item()
