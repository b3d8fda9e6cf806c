"""Gaussians for training to start from, made from pictures and their cameras alone."""

import math

import numpy as np

from splatting import harmonics
from splatting.camera import Camera, pack
from splatting.gaussians import Gaussians
from splatting.training import checked_views

_DEPTHS, _NEIGHBOURS = np.geomspace(0.4, 2.5, 64), 8  # Depths are in distances from a camera to the scene's middle.
_DARKEST = 0.02  # Black has no gradient.


def in_front_of(picture: np.ndarray, count: int, seed: int = 0) -> tuple[Gaussians, Camera]:
    """For one picture: a thin slab that faces the camera, with the colours that it covers."""
    height, width, _ = picture.shape
    camera, rng = Camera(np.eye(4), width, height, (max(width, height),) * 2), np.random.default_rng(seed)
    pixels = rng.uniform(0, (width, height), (count, 2))
    means = _rays(camera, pixels) * rng.uniform(1, 1.01, (count, 1))
    radius = 0.7 * math.sqrt(width * height / count) / camera.focal[0]
    return _blobs(rng, means, np.full(count, radius), 0.7, _colours_at(picture, pixels), 1), camera


def first_guess(views, count: int, *, degree: int = 2, seed: int = 0) -> Gaussians:
    """From pairs of a camera and its picture, which look at one place from several sides.

    Each gaussian lies along a random pixel's ray, at the depth where the nearest views agree best on its colour.
    """
    views, rng = checked_views(views), np.random.default_rng(seed)
    if len(views) < 2 or count < 1 or degree not in range(4):
        raise ValueError("A first guess needs two views or more, a positive `count`, and a `degree` from 0 to 3.")
    eyes = np.array([pack(camera)[12:15] for camera, _ in views])
    middle, parts = _meeting_place(views, eyes), []
    for (camera, picture), eye, share in zip(views, eyes, np.array_split(np.arange(count), len(views)), strict=True):
        pixels = rng.uniform(0, (camera.width, camera.height), (len(share), 2))
        colours, rays, depths = _colours_at(picture, pixels), _rays(camera, pixels), _DEPTHS * math.dist(eye, middle)
        points = eye + rays[:, None] * depths[:, None]
        nearest = np.argsort(np.linalg.norm(eyes - eye, axis=1))[1 : 1 + _NEIGHBOURS]
        best = np.sum([_disagreement(points, colours, *views[other]) for other in nearest], axis=0).argmin(axis=1)
        spacing = math.sqrt(camera.width * camera.height / count) / camera.focal[0]
        parts.append((eye + rays * depths[best, None], spacing * depths[best], colours))
    means, radii, colours = map(np.concatenate, zip(*parts, strict=True))
    return _blobs(rng, means, radii, 0.3, colours, (degree + 1) ** 2)


def _meeting_place(views, eyes):
    """The point that is nearest to all of the cameras' axes."""
    axes = np.array([pack(camera)[8:11] for camera, _ in views])
    across = np.eye(3) - axes[:, :, None] * axes[:, None] / (axes**2).sum(axis=1)[:, None, None]
    return np.linalg.lstsq(across.sum(axis=0), np.einsum("nij,nj->i", across, eyes))[0]


def _lens(camera):
    packed = np.array(pack(camera))
    return packed[:12].reshape(3, 4), packed[15:17], packed[17:19]


def _rays(camera, pixels):
    """In the world, with a depth of 1."""
    matrix, focal, centre = _lens(camera)
    return np.column_stack([(pixels - centre) / focal, np.ones(len(pixels))]) @ np.linalg.inv(matrix[:, :3]).T


def _colours_at(picture, pixels):
    return picture[pixels[..., 1].astype(int), pixels[..., 0].astype(int)]


def _disagreement(points, colours, camera, picture):
    """It is capped, since a point may be hidden in this view, or outside it."""
    matrix, focal, centre = _lens(camera)
    places = points @ matrix[:, :3].T + matrix[:, 3]
    pixels = places[..., :2] / np.maximum(places[..., 2:], 1e-9) * focal + centre
    is_inside = ((pixels >= 0) & (pixels < (camera.width, camera.height))).all(axis=-1) & (places[..., 2] > 0)
    found = _colours_at(picture, np.where(is_inside[..., None], pixels, 0))
    return np.where(is_inside, np.minimum(abs(found - colours[:, None]).sum(axis=-1), 0.3), 0.15)


def _blobs(rng, means, radii, opacity, colours, functions):
    count = len(means)
    coefficients = np.zeros((count, functions, 3))
    coefficients[:, :1] = harmonics.for_colours(colours.clip(_DARKEST, 1))
    scales = radii[:, None] * rng.lognormal(0, 0.2, (count, 3))
    arrays = means, scales, rng.normal(size=(count, 4)), np.full(count, opacity), coefficients
    return Gaussians(*[array.astype(np.float32) for array in arrays])
