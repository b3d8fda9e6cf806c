"""Hand-written backward kernels for the splatting example: the peer of those that gridwork derives."""

import math

import numpy as np
from splatting import projection
from splatting.blending import THREADS, _this_pixel, _this_stretch
from splatting.camera import View
from splatting.gaussians import GaussianTensors
from splatting.harmonics import basis
from splatting.projection import _TO_EXPONENT, Projection
from splatting.splats import FIELDS, LEAST_ALPHA, LEAST_LIGHT, MOST_ALPHA, PADDED, Boxes, Image, Splat, Splats, index_in

import gridwork as gw

SplatGrads = gw.Tensor[gw.f32, gw.DYNAMIC, FIELDS]
_STEP = 2.0**-20


def backward(frame, image, image_grad):
    """The gradients of a frame's five arrays."""
    ctx = frame.ctx
    grads = GaussianTensors(*[ctx.zeros(array.shape) for array in frame.gaussians])
    splat_grads = ctx.zeros((frame.count, FIELDS))
    blend_backward[max(frame.tiles, 1), THREADS, ctx](
        frame.splats, frame.keys, frame.starts, image, image_grad, splat_grads
    )
    frame._launch(project_backward, frame.count, projection.THREADS)(
        frame.gaussians, frame.view, frame.splats, frame.boxes, splat_grads, grads
    )
    return grads


@gw.kernel(max_threads=THREADS)
def blend_backward(splats: Splats, keys, starts, image: Image, image_grad: Image, splat_grads: SplatGrads):
    """Also from front to back: what lies behind a splat is the finished pixel, less what has been blended so far."""
    row, column = _this_pixel(image)
    x, y = gw.f32(column) + 0.5, gw.f32(row) + 0.5
    staged, indices = gw.shared(gw.f32, (THREADS, PADDED)), gw.shared(gw.i32, THREADS)
    pixel_grad, behind, light, is_done = gw.array([0.0, 0.0, 0.0]), gw.f32(0), gw.f32(1), True
    if row < image.shape[0] and column < image.shape[1]:
        pixel_grad = image_grad[row, column].copy()
        behind, is_done = image[row, column] @ pixel_grad, False
    start, stop = _this_stretch(starts)
    for base in range(start, stop, THREADS):
        if gw.block.all(is_done):
            break
        if base + gw.thread_idx.x < stop:
            indices[gw.thread_idx.x] = index = index_in(keys[base + gw.thread_idx.x])
            staged[gw.thread_idx.x] = splats[index]
        gw.barrier()
        for k in range(min(stop - base, THREADS)):
            splat = Splat(*staged[k, :FIELDS])
            dx, dy = x - splat.x, y - splat.y
            falloff = splat.falloff(dx, dy)
            alpha = splat.opacity * falloff
            share = min(alpha, MOST_ALPHA) * light
            is_done |= alpha >= LEAST_ALPHA and light - share < LEAST_LIGHT
            counts = alpha >= LEAST_ALPHA and not is_done
            if not gw.warp.ballot(counts):
                continue
            grad = (gw.f32(0),) * FIELDS
            if counts:
                own = gw.array([splat.red, splat.green, splat.blue]) @ pixel_grad
                behind -= share * own
                alpha_grad = light * own - gw.fast.divide(behind, 1 - alpha) if alpha < MOST_ALPHA else 0
                grad = _splat_grad(splat, dx, dy, falloff, alpha_grad, share * pixel_grad)
                light -= share
            totals = gw.warp.sum(grad)
            if gw.warp.rank < FIELDS:
                gw.atomic.add(splat_grads, (indices[k], gw.warp.rank), totals[gw.warp.rank])


def _splat_grad(splat, dx, dy, falloff, alpha_grad, colour_grad):
    """One pixel's part, in the order of a splat's fields."""
    exponent_grad = alpha_grad * splat.opacity * falloff * math.log(2)
    x, y = -2 * splat.xx * dx - splat.xy * dy, -2 * splat.yy * dy - splat.xy * dx
    by_exponent = [exponent_grad * slope for slope in (x, y, dx * dx, dx * dy, dy * dy)]
    return (*by_exponent, alpha_grad * falloff, *colour_grad)


@gw.kernel
def project_backward(
    gaussians: GaussianTensors,
    view: View,
    splats: Splats,
    boxes: Boxes,
    splat_grads: SplatGrads,
    grads: GaussianTensors,
):
    """Writes the rows of `grads` whose gaussians were drawn."""
    i = gw.global_idx.x
    if i >= len(boxes) or boxes[i, 2] * boxes[i, 3] == 0:
        return
    seen, grad = Projection(gaussians, i, view), Splat(*splat_grads[i])
    grads.opacities[i] = grad.opacity

    colour_grad = np.where(splats[i, 6:9] > 0, gw.array([grad.red, grad.green, grad.blue]), 0)
    direction_grad = colour_backward(gaussians.harmonics[i], seen.direction, colour_grad, grads.harmonics[i])

    conic_grad = gw.array([[grad.xx, grad.xy], [grad.xy, grad.yy]]) * _TO_EXPONENT
    axes_grad = -2 * (seen.conic @ conic_grad) @ (seen.conic @ seen.axes)
    grads.scales[i] = (axes_grad * seen.unit_axes).sum(axis=0)
    unit_axes_grad = axes_grad * seen.scales
    quaternion_grad = _rotation_backward(seen.quaternion, seen.to_image.T @ unit_axes_grad)
    grads.rotations[i] = _unit_backward(seen.quaternion, seen.length, quaternion_grad)

    jacobian_grad = unit_axes_grad @ seen.rotation.T @ seen.turn.T
    pixel_grad = gw.array([grad.x, grad.y]) - np.where(seen.held == seen.pixel, jacobian_grad[:, 2] / seen.depth, 0)
    slope_grad = pixel_grad * seen.focal
    place_grad = gw.array([*slope_grad, -(slope_grad @ seen.slope) - (jacobian_grad * seen.jacobian).sum()])
    by_colour = _unit_backward(seen.direction, seen.distance, direction_grad)
    grads.means[i] = seen.turn.T @ place_grad / seen.depth + by_colour


def colour_backward(coefficients, direction, colour_grad, coefficients_grad):
    """Fills `coefficients_grad`, and gives the direction's gradient."""
    x, y, z = direction
    # A tiny imaginary step gives a polynomial's derivative, with nothing subtracted and so nothing lost.
    stepped = basis(x + _STEP * 1j, y, z), basis(x, y + _STEP * 1j, z), basis(x, y, z + _STEP * 1j)
    direction_grad = gw.array([0.0, 0.0, 0.0])
    for degree, functions in enumerate(basis(x, y, z)):
        if len(coefficients) >= (degree + 1) ** 2:
            for k, function in enumerate(functions):
                coefficients_grad[degree**2 + k] = function * colour_grad
                slopes = gw.array([along[degree][k].imag for along in stepped])
                direction_grad += slopes * (coefficients[degree**2 + k] @ colour_grad)
    return direction_grad / _STEP


def _unit_backward(unit, length, grad):
    return (grad - unit * (unit @ grad)) * (1 / length)


def _rotation_backward(quaternion, grad):
    w, vector = quaternion[0], quaternion[1:]
    twist = gw.array([grad[2, 1] - grad[1, 2], grad[0, 2] - grad[2, 0], grad[1, 0] - grad[0, 1]])
    trace = grad[0, 0] + grad[1, 1] + grad[2, 2]
    return 2 * gw.array([twist @ vector, *(w * twist + (grad + grad.T) @ vector - 2 * trace * vector)])
