"""Lists each tile's splats: count them, give each tile its stretch of one array, and fill the stretches."""

import gridwork as gw
from splatting.splats import Boxes, key_for

THREADS = 256
MOST_OVERLAPS = 2**29  # Their keys take 8 GiB while they are sorted.
_MOST_ALONE = 16  # A splat with more tiles than this gets the help of its whole warp.


def _each_overlap(boxes, tiles_across, visit):
    """Calls `visit(tile, index)` for each tile of each splat."""
    i = gw.global_idx.x
    box = tuple(boxes[i]) if i < len(boxes) else (0, 0, 0, 0)
    area = box[2] * box[3]

    def visit_part(box, index, first, step):
        left, top, columns, rows = box
        for k in range(first, columns * rows, step):
            row = gw.i32((gw.f32(k) + 0.5) / columns)  # Exact for any image's tiles, and quicker than `//`.
            visit((top + row) * tiles_across + left + k - row * columns, index)

    if area <= _MOST_ALONE:
        visit_part(box, i, 0, 1)
    waiting = gw.warp.ballot(area > _MOST_ALONE)
    while waiting:
        lane = gw.ctz(waiting)
        visit_part(gw.warp.broadcast(box, lane), i - gw.warp.rank + lane, gw.warp.rank, 32)
        waiting &= waiting - 1


@gw.kernel
def add_up(parts, total):
    """One block. Some GPUs have no 64-bit atomic add."""
    found = gw.block.sum(sum(parts[i] for i in gw.block.range(len(parts))))
    if gw.block.rank == 0:
        total[0] = found


@gw.kernel
def count(boxes: Boxes, tiles_across: gw.i32, overlaps, counts):
    if overlaps[0] <= MOST_OVERLAPS:  # Or the host will refuse the frame, and need not wait for this.
        _each_overlap(boxes, tiles_across, lambda tile, _: gw.atomic.add(counts, tile, 1))


@gw.kernel
def allot(counts, starts, longest):
    """One block. Tile `t` gets `starts[t]` to `starts[t + 1]`. Its count becomes its start too, for `fill` to move."""
    total, most = gw.i32(0), gw.i32(0)
    for base in range(0, len(starts), gw.block.size):
        tile = base + gw.block.rank
        mine = counts[tile] if tile < len(counts) else 0
        end = total + gw.block.scan(mine)
        if tile < len(starts):
            starts[tile] = end - mine
        if tile < len(counts):
            counts[tile] = end - mine
        total, most = gw.block.broadcast(end, gw.block.size - 1), max(most, mine)
    most = gw.block.max(most)
    if gw.block.rank == 0:
        longest[0] = most


@gw.kernel
def fill(boxes: Boxes, depths, tiles_across: gw.i32, places, keys):
    def append(tile, index):
        keys[gw.atomic.add(places, tile, 1)] = key_for(depths[index], index)

    _each_overlap(boxes, tiles_across, append)
