"""A scene that needs no file. As in most captured scenes, +y is down."""

import numpy as np

from splatting import harmonics
from splatting.camera import Camera
from splatting.gaussians import Gaussians

KNOT_EYE, KNOT_TARGET, KNOT_FOV = (1.6, -2.3, -5.2), (0.0, 0.2, 0.0), 40
_FLOOR, _FLOOR_RADIUS, _TUBE_RADIUS = 1.75, 9.0, 0.27
_TO_LIGHT = np.array([-0.45, -0.8, -0.4]) / np.linalg.norm([-0.45, -0.8, -0.4])


def knot(count: int = 200_000, seed: int = 0) -> Gaussians:
    """A glossy knot above a chequered floor, as NumPy arrays. More gaussians make smaller ones."""
    if count < 0:
        raise ValueError(f"A scene cannot have {count} gaussians.")
    rng = np.random.default_rng(seed)
    parts = _tube(rng, count // 2), _floor(rng, count - count // 2)
    means, normals, spacings, coefficients = map(np.concatenate, zip(*parts, strict=True))
    scales = spacings[:, None] * rng.lognormal(0, 0.3, (count, 3)) * [1.25, 1.25, 0.1]
    # The half-way quaternion, which turns +z, the thin axis, to the normal.
    rotations = np.column_stack([1 + normals[:, 2], -normals[:, 1], normals[:, 0], np.zeros(count)])
    arrays = means, scales, rotations, rng.uniform(0.4, 1, count), coefficients
    return Gaussians(*[array.astype(np.float32, copy=False) for array in arrays])


def knot_camera(width: int, height: int) -> Camera:
    return Camera.look_at(KNOT_EYE, KNOT_TARGET, width, height, fov=KNOT_FOV)


def knot_cameras(count: int, width: int, height: int, seed: int = 0) -> list[Camera]:
    """All round the knot, from just above its middle to well above it, as someone would walk round to capture it."""
    rng = np.random.default_rng(seed)
    around, elevation = 2 * np.pi * (np.arange(count) + rng.uniform(size=count)) / count, rng.uniform(0.2, 0.8, count)
    ways = np.column_stack([np.sin(around) * np.cos(elevation), -np.sin(elevation), np.cos(around) * np.cos(elevation)])
    eyes = KNOT_TARGET + ways * rng.uniform(5.5, 6.5, (count, 1))
    return [Camera.look_at(eye, KNOT_TARGET, width, height, fov=KNOT_FOV) for eye in eyes]


def _curve(t):
    """A trefoil."""
    return 0.42 * np.stack([np.sin(t) + 2 * np.sin(2 * t), np.cos(t) - 2 * np.cos(2 * t), -1.3 * np.sin(3 * t)], 1)


def _unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _tube(rng, count):
    t, around = rng.uniform(0, 2 * np.pi, (2, count))
    along = _unit(_curve(t + 1e-4) - _curve(t))
    side = _unit(np.cross(along, [0, 0, 1]))
    normals = side * np.cos(around)[:, None] + np.cross(along, side) * np.sin(around)[:, None]
    facing = normals @ _TO_LIGHT
    paint = 0.55 + 0.45 * np.cos(t[:, None] + [0, 2.1, 4.2])
    coefficients = _matte(paint * (0.62 + 0.38 * facing[:, None]))
    # A highlight: the harmonics of one direction add up to a lobe around it, here that of the light's reflection.
    mirrored = _TO_LIGHT - 2 * facing[:, None] * normals
    for degree, functions in enumerate(harmonics.basis(*mirrored.T)):
        for k, function in enumerate(functions):
            coefficients[:, degree**2 + k] += np.reshape(function, (-1, 1)) * (0.62, 0.55, 0.42, 0.28)[degree]
    spacing = np.sqrt(22 / max(count, 1))  # The tube's area is about 22.
    return _curve(t) + _TUBE_RADIUS * normals, normals, np.full(count, spacing), coefficients


def _floor(rng, count):
    """Its gaussians grow with their distance from the middle, as a capture's do."""
    radii, angles = _FLOOR_RADIUS * rng.uniform(0, 1, count), rng.uniform(0, 2 * np.pi, count)
    heights = _FLOOR + rng.normal(0, 0.002, count)
    means = np.column_stack([radii * np.cos(angles), heights, radii * np.sin(angles)])
    is_pale = (np.floor(means[:, 0]) + np.floor(means[:, 2])) % 2
    light = np.clip(1 - (radii / _FLOOR_RADIUS) ** 2, 0, 1) ** 2
    for point in _curve(np.linspace(0, 2 * np.pi, 48, endpoint=False)):
        shadow = point + _TO_LIGHT * (_FLOOR - point[1]) / _TO_LIGHT[1]
        light *= 1 - 0.3 * np.exp(-((means[:, 0] - shadow[0]) ** 2 + (means[:, 2] - shadow[2]) ** 2) / 0.07)
    colours = ((0.42 + 0.36 * is_pale) * light)[:, None] * [1, 0.97, 0.92]
    spacings = np.sqrt(2 * np.pi * _FLOOR_RADIUS * (radii + 0.05) / max(count, 1))
    return means, np.tile([0.0, -1, 0], (count, 1)), spacings, _matte(colours)


def _matte(colours):
    coefficients = np.zeros((len(colours), 16, 3), np.float32)
    coefficients[:, :1] = harmonics.for_colours(colours)
    return coefficients
