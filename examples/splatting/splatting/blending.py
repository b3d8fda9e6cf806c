"""Blends each tile's splats from front to back. A block has a tile, and a thread has a pixel."""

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
