"""Sorts each tile's keys by merging. A block has one run of one tile, so a crowded tile gets many blocks.

Runs are sorted in shared memory. The tiles with several then merge them in pairs, from one array to another and back.
"""

import gridwork as gw

THREADS = 256


def run_for(device):
    """How many keys are sorted in shared memory. Two runs of 2,048 would leave Apple's GPUs none for anything else."""
    return 2048 if device.max_shared_bytes > 32 * 1024 else 1024


def sort_tiles(ctx, keys, starts, longest):
    """In place. `longest` is the most keys in a tile."""
    run = run_for(ctx.device)
    blocks, spare = len(starts) - 1 + len(keys) // run, ctx.empty(len(keys) if longest > run else 1, gw.u64)
    _sort_runs[max(blocks, 1), THREADS, ctx](keys, spare, starts, run)
    # With nothing to merge, one idle block still runs, so that the first frame compiles all that any frame needs.
    for level in range(max(_levels(longest, run), 1)):
        _merge_runs[blocks if longest > run else 1, THREADS, ctx](keys, spare, starts, level, run)


def _levels(length, run):
    """How many times this many keys' runs are merged."""
    return (max(length - 1, 0) // run).bit_length()


def _count_below(low, high, is_below):
    """The first number of a range for which `is_below` fails, or its end."""
    while low < high:
        middle = (low + high) >> 1
        if is_below(middle):
            low = middle + 1
        else:
            high = middle
    return low


def _this_run(starts, run):
    """Where this block's tile starts, its length, and where in it the run starts, which may be past its end."""

    def first_block(tile):
        return tile + starts[tile] // run

    after = _count_below(gw.i32(1), gw.i32(len(starts) - 1), lambda tile: first_block(tile) <= gw.block_idx.x)
    start = starts[after - 1]
    length = starts[after] - start if after < len(starts) else 0
    return start, length, gw.i32(gw.block_idx.x - first_block(after - 1)) * run


def _merge(source, target, start, length, width, i):
    """Moves key `i` of the `length` from `start` on, as neighbouring sorted stretches of `width` become one."""
    key, other = source[start + i], min((i ^ width) & -width, length)
    end = _count_below(other, min(other + width, length), lambda k: source[start + k] < key)
    target[start + (i & ~width) + end - other] = key


@gw.kernel
def _sort_runs(keys, spare, starts, run: gw.Static[int]):
    start, length, first = _this_run(starts, run)
    size, turns = min(length - first, run), gw.shared(gw.u64, (2, run))
    for i in gw.block.range(size):
        turns[0, i] = keys[start + first + i]
    width, turn = gw.i32(1), 0
    while width < size:
        gw.barrier()
        for i in gw.block.range(size):
            _merge(turns[turn], turns[1 - turn], 0, size, width, gw.i32(i))
        width, turn = 2 * width, 1 - turn
    gw.barrier()
    target = spare if _levels(length, run) % 2 else keys  # So that the tile's last merge ends in `keys`.
    for i in gw.block.range(size):
        target[start + first + i] = turns[turn, i]


@gw.kernel
def _merge_runs(keys, spare, starts, level: gw.i32, run: gw.Static[int]):
    start, length, first = _this_run(starts, run)
    if (left := _levels(length, run) - level) > 0:
        source, target = (spare, keys) if left % 2 else (keys, spare)
        for i in gw.block.range(first, min(first + run, length)):
            _merge(source, target, start, length, gw.i32(run) << level, gw.i32(i))
