"""Finds a camera that shows a whole scene. A `.ply` says neither which way is up, nor where its front is."""

import math

import numpy as np

import gridwork as gw
from splatting.camera import Camera, finite_numbers
from splatting.gaussians import Gaussians, as_numpy, check_shapes
from splatting.rendering import render

USUAL_UP = (0, -1, 0)  # COLMAP's first camera has +y down, and looks along +z.
_SAMPLES, _STRAYS, _MARGIN = 20_000, 0.002, 1.08
_SIDES, _ELEVATION, _TRIAL_PIXELS = 8, math.radians(20), 192


def overview(
    gaussians: Gaussians, width: int, height: int, ctx: gw.DeviceContext | None = None, *, up=None, fov: float = 50
) -> Camera:
    """A camera that has all of the scene in view but its floaters, upright, and from the side with the most detail."""
    eye, target, up, near = viewpoint(gaussians, width, height, ctx, up=up, fov=fov)
    return Camera.look_at(eye, target, width, height, up=up, fov=fov, near=near)


def viewpoint(gaussians, width, height, ctx=None, *, up=None, fov=50):
    """That camera's eye, target, up and near distance."""
    check_shapes(gaussians)
    Camera.look_at((0, 0, 0), (0, 0, 1), width, height, fov=fov)  # It checks them.
    points, radii = _body(gaussians)
    up = _find_up(points) if up is None else finite_numbers("up", up, (3,))
    if not up.any():
        raise ValueError("`up` must be a direction, and cannot be zero.")
    up = _unit(up)
    slope = math.tan(math.radians(fov) / 2) / _MARGIN * np.array([max(width, 1) / max(height, 1), 1])
    views = [_fit(points, radii, back, up, slope) for back in _ways_back(up)]

    shrink = _TRIAL_PIXELS / max(width, height, 1)
    sides = [max(round(side * shrink), 2) for side in (width, height)]
    cameras = [Camera.look_at(eye, target, *sides, up=up, fov=fov, near=near) for eye, target, near in views]
    details = [_detail(render(gaussians, camera, ctx).numpy()) for camera in cameras]
    details[0] *= 1.2  # The usual side, unless another is clearly better.
    eye, target, near = views[int(np.argmax(details))]
    return eye, target, up, near


def _unit(vectors):
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


def _body(gaussians):
    """The centres and radii of a sample of the scene, without its floaters or a distant sky."""
    means, scales, _, opacities, _ = as_numpy(gaussians)
    is_finite = np.isfinite(means).all(axis=1) & np.isfinite(scales).all(axis=1) & (opacities > 0)
    if not is_finite.any():
        return np.zeros((1, 3)), np.ones(1)
    solid = np.flatnonzero(is_finite & (opacities >= 0.2 * np.median(opacities[is_finite])))
    chosen = np.random.default_rng(0).permutation(solid)[:_SAMPLES]
    points, radii = means[chosen].astype(np.float64), 2.5 * abs(scales[chosen]).max(axis=1).astype(np.float64)
    distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    # Go outwards from the bulk of it, until a shell is all but empty.
    reach = np.quantile(distances, 0.8, method="higher")
    while np.mean((distances > reach) & (distances <= 1.5 * reach)) > 0.01:
        reach *= 1.5
    inside = distances <= 1.5 * reach
    return points[inside], np.minimum(radii[inside], np.quantile(radii[inside], 0.95))


def _find_up(points):
    """Away from the floor, if there clearly is one. Walls are flat too, so it must face along y, or along +z."""
    usual, rng = np.array(USUAL_UP, np.float64), np.random.default_rng(0)
    if len(points) < 100:
        return usual
    points = points[:4000] - np.median(points, axis=0)
    thickness = 0.02 * np.median(np.linalg.norm(points, axis=1))
    a, b, c = points[rng.integers(len(points), size=(3, 1000))]
    normals = _unit(np.cross(b - a, c - a))
    is_near = (abs(points @ normals.T - (a * normals).sum(axis=1)) < thickness) & normals.any(axis=1)
    floor = points[is_near[:, is_near.sum(axis=0).argmax()]]
    if len(floor) < 0.15 * len(points):
        return usual
    middle = floor.mean(axis=0)
    normal = np.linalg.svd(floor - middle, full_matrices=False).Vh[2]
    heights = (points - middle) @ normal
    normal, heights = (normal, heights) if heights.mean() > 0 else (-normal, -heights)
    above, below = points[heights > 3 * thickness], points[heights < -3 * thickness]
    if len(above) < max(0.05 * len(points), 20 * len(below)):
        return usual

    def breadth(part):
        return np.linalg.norm(np.cross(part - part.mean(axis=0), normal), axis=1).mean()

    # A floor is wider than what stands on it, which a table's top is not. To turn a scene over takes that much.
    is_wide = breadth(floor) > 1.3 * breadth(above)
    return normal if normal[1] < -0.7 or (is_wide and (normal[1] > 0.7 or normal[2] > 0.95)) else usual


def _ways_back(up):
    """Directions from the scene to an eye, all round it and a little above. The first is the usual one."""
    right = _unit(np.cross([0, 1, 0] if abs(up[2]) > 0.9 else [0, 0, 1], up))
    angles = np.arange(_SIDES)[:, None] * 2 * math.pi / _SIDES
    level = np.cos(angles) * np.cross(right, up) + np.sin(angles) * right
    return math.cos(_ELEVATION) * level + math.sin(_ELEVATION) * up


def _fit(points, radii, back, up, slope):
    """The nearest eye that looks along `-back` and has the points in view; its target; and a near distance."""
    right = _unit(np.cross(up, back))
    axes = np.array([right, np.cross(back, right), back])
    local = points @ axes.T
    # Push each of the four sides of the view in until it meets the scene. Opposite sides cross where the eye may be.
    spread = local[:, 2:] * slope + radii[:, None] * np.hypot(1, slope)
    high, low = (np.quantile(spread + sign * local[:, :2], 1 - _STRAYS, axis=0, method="higher") for sign in (1, -1))
    middle, front = np.median(local[:, 2]), np.quantile(local[:, 2] + radii, 1 - _STRAYS, method="higher")
    depth = max(((high + low) / 2 / slope).max(), front + 0.1 * (front - middle))
    depth = depth if depth > middle else middle + 1  # A scene with no size.
    eye, target = (np.array([*(high - low) / 2, along]) @ axes for along in (depth, middle))
    return eye, target, max(0.8 * (depth - front), (depth - middle) / 100)  # Floaters that are nearer are cut away.


def _detail(image):
    """The side of a capture that no camera saw is a blur."""
    image = image.clip(0, 1)
    return float(np.abs(np.diff(image, axis=0)).mean() + np.abs(np.diff(image, axis=1)).mean())
