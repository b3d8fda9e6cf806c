"""Blends each tile's splats from front to back. A block has a tile, and a thread has a pixel."""

import math

import gridwork as gw
from splatting.splats import (
    FIELDS,
    LEAST_ALPHA,
    LEAST_LIGHT,
    MOST_ALPHA,
    PADDED,
    TILE,
    Image,
    Splat,
    SplatGrads,
    Splats,
    index_in,
)

THREADS = TILE * TILE


def _this_pixel(image):
    """Its row and column. A warp has 8 x 4 pixels, which fewer splats touch than 16 x 2."""
    tile_row, tile_column = divmod(gw.block_idx.x, max(gw.ceildiv(image.shape[1], TILE), 1))
    warp, lane = divmod(gw.thread_idx.x, 32)
    return tile_row * TILE + warp // 2 * 4 + lane // 8, tile_column * TILE + warp % 2 * 8 + lane % 8


def _this_stretch(starts):
    tile = gw.block_idx.x
    return starts[tile], starts[min(tile + 1, len(starts) - 1)]


@gw.kernel(max_threads=THREADS)
def blend(splats: Splats, keys, starts, background: tuple[gw.f32, ...], image: Image):
    row, column = _this_pixel(image)
    x, y = gw.f32(column) + 0.5, gw.f32(row) + 0.5
    is_inside = row < image.shape[0] and column < image.shape[1]
    staged, (start, stop) = gw.shared(gw.f32, (THREADS, PADDED)), _this_stretch(starts)
    colour, light, is_done = gw.array([0.0, 0.0, 0.0]), gw.f32(1), not is_inside
    for base in range(start, stop, THREADS):
        if gw.block.all(is_done):
            break
        if base + gw.thread_idx.x < stop:
            staged[gw.thread_idx.x] = splats[index_in(keys[base + gw.thread_idx.x])]
        gw.barrier()
        if not is_done:
            for k in range(min(stop - base, THREADS)):
                splat = Splat(*staged[k, :FIELDS])
                alpha = splat.opacity * splat.falloff(x - splat.x, y - splat.y)
                if alpha >= LEAST_ALPHA:
                    share = min(alpha, MOST_ALPHA) * light
                    if light - share < LEAST_LIGHT:
                        is_done = True
                        break
                    colour += share * gw.array([splat.red, splat.green, splat.blue])
                    light -= share
    if is_inside:
        image[row, column] = colour + light * gw.array(background)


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
