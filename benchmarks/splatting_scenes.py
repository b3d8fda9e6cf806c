"""The scenes of the splatting benchmarks. Importing this puts the example on the path, ahead of `splatting.py`."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "examples" / "splatting"))
import splatting
from splatting import scenes

WIDTH, HEIGHT, BACKGROUND = 1920, 1080, (0.1, 0.2, 0.3)


def knot(count):
    return splatting.knot(count), scenes.knot_camera(WIDTH, HEIGHT)


def haze(count):
    """Harder: all are in view and faint, so few pixels finish early, and they range from a pixel to hundreds."""
    rng = np.random.default_rng(0)
    depths = rng.uniform(2, 8, (count, 1))
    means = np.column_stack([rng.uniform(-0.5, 0.5, (count, 2)) * (WIDTH, HEIGHT) / 1200 * depths, depths])
    scales = 0.012 * rng.lognormal(0, 0.7, (count, 1)) * rng.lognormal(0, 0.5, (count, 3))
    harmonics = 0.3 * rng.standard_normal((count, 16, 3), np.float32)
    arrays = means, scales, rng.normal(size=(count, 4)), rng.uniform(0.01, 0.15, count), harmonics
    camera = splatting.Camera(np.eye(4), WIDTH, HEIGHT, (1200, 1200))
    return splatting.Gaussians(*[array.astype(np.float32) for array in arrays]), camera
