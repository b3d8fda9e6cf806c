"""From each gaussian to an ellipse on the image."""

import math

import numpy as np

import gridwork as gw
from splatting import harmonics
from splatting.camera import View
from splatting.gaussians import GaussianTensors
from splatting.splats import LEAST_ALPHA, TILE, Boxes, Splat, Splats

THREADS = 128
BLUR = 0.3  # Added to each variance, in square pixels, so that no splat falls between pixels.
MARGIN = 0.15  # Of the image. Further outside it than this, perspective stretches a splat no more.
_TO_EXPONENT = -0.5 / math.log(2)


class Projection:
    """One gaussian's way to the image."""

    def __init__(self, gaussians, i, view):
        matrix, self.focal = gw.array(view.matrix).reshape(3, 4), gw.array(view.focal)
        centre, size, mean = gw.array(view.centre), gw.array(view.size, gw.f32), gaussians.means[i].copy()
        self.turn = matrix[:, :3]
        place = self.turn @ mean + matrix[:, 3]
        self.depth = place[2]
        self.slope = place[:2] / self.depth
        self.pixel = self.focal * self.slope + centre
        self.held = np.clip(self.pixel, -MARGIN * size, (1 + MARGIN) * size)
        lean = centre - self.held
        self.jacobian = gw.array([[self.focal[0], 0, lean[0]], [0, self.focal[1], lean[1]]]) / self.depth

        self.quaternion, self.length = _unit(gaussians.rotations[i].copy())
        self.rotation, self.scales = _rotation(*self.quaternion), gaussians.scales[i].copy()
        self.to_image = self.jacobian @ self.turn
        self.unit_axes = self.to_image @ self.rotation
        self.axes = self.unit_axes * self.scales
        across, down = self.axes[0], self.axes[1]
        self.variances = gw.array([across @ across, down @ down]) + BLUR
        # As a sum of positive terms, since the usual difference cancels for a long thin splat.
        minors = gw.array([across[j] * down[k] - across[k] * down[j] for j, k in ((0, 1), (0, 2), (1, 2))])
        self.determinant = minors @ minors + BLUR * (self.variances.sum() - BLUR)
        skew = -(across @ down)
        self.conic = gw.array([[self.variances[1], skew], [skew, self.variances[0]]]) * (1 / self.determinant)
        self.direction, self.distance = _unit(mean - gw.array(view.eye))


def _unit(vector):
    length = np.maximum(np.linalg.norm(vector), 1e-12)
    return vector * (1 / length), length


def _rotation(w, x, y, z):
    return 2 * gw.array(
        [
            [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
            [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
            [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
        ]
    )


def _tiles_reached(pixel, reach, side):
    """Along one axis, the first tile with a pixel's middle within reach, and how many there are."""
    first, last = max(np.ceil(pixel - reach - 0.5), 0), min(np.floor(pixel + reach - 0.5), side - 1)
    start = gw.i32(first) // TILE
    return start, gw.i32(last) // TILE + 1 - start if first <= last else 0


@gw.kernel
def project(gaussians: GaussianTensors, view: View, splats: Splats, depths, boxes: Boxes, overlaps):
    """`overlaps` gets each block's count. A gaussian that is not drawn gets a box of no tiles, and no splat."""
    i, area = gw.global_idx.x, 0
    if i < len(boxes):
        seen, opacity = Projection(gaussians, i, view), gaussians.opacities[i]
        reach = np.sqrt(2 * math.log(opacity / LEAST_ALPHA) * seen.variances)  # Beyond it, alpha is too small.
        left, columns = _tiles_reached(seen.pixel[0], reach[0], view.size[0])
        top, rows = _tiles_reached(seen.pixel[1], reach[1], view.size[1])
        if seen.depth > view.near and columns * rows > 0 and math.isfinite(seen.determinant + reach.sum()):
            colour = harmonics.colour(gaussians.harmonics[i], seen.direction)
            if math.isfinite(colour.sum()):
                shape = seen.conic * _TO_EXPONENT
                x, y = seen.pixel
                splat = Splat(x, y, shape[0, 0], 2 * shape[0, 1], shape[1, 1], opacity, *np.maximum(colour, 0))
                splats[i], area = gw.array([*splat, 0, 0, 0]), columns * rows
                depths[i] = gw.stop_gradient(seen.depth)  # It only orders the splats.
        boxes[i] = gw.array([left, top, columns, rows if area else 0])
    total = gw.block.sum(gw.i64(area))
    if gw.thread_idx.x == 0:
        overlaps[gw.block_idx.x] = total
