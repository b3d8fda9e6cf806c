"""Groups of a warp's lanes, ranges of a block's warps, and ranges of the grid's blocks."""

import numpy as np
import pytest

import gridwork as gw

PARTS = [gw.warp.split(4), gw.block.warps(1, 3), gw.grid.blocks(1, 3)]


def test_places(ctx):
    @gw.kernel
    def where(out):
        for row, part in enumerate((gw.warp.split(16), gw.block.warps(1, 3), gw.grid.blocks(1, 3))):
            out[row, gw.grid.rank] = part.rank, part.size, part.index, part.count

    out = np.zeros((3, 3 * 70, 4), np.int64)
    where[3, 70](out)
    assert out[:, 70 + 67].tolist() == [[3, 6, 9, 15], [35, 38, 1, 3], [67, 140, 0, 1]]


def test_groups_of_lanes_go_their_own_ways(ctx):
    @gw.kernel
    def row_sums(starts, values, out):
        group = gw.warp.split(8)
        for row in gw.grid.range(len(out), by=group):
            if starts[row] < starts[row + 1]:
                out[row] = group.sum(sum(values[i] for i in group.range(starts[row], starts[row + 1])))

    starts, values, out = np.cumsum([0, *np.arange(41) * 7 % 23]), np.arange(1000), np.zeros(41, np.int64)
    row_sums[2, 48](starts, values, out)
    assert out.tolist() == [values[starts[row] : starts[row + 1]].sum() for row in range(41)]


def test_shuffles_stay_in_their_group(ctx):
    @gw.kernel
    def shuffles(out):
        group, t = gw.warp.split(4), gw.thread_idx.x
        out[t] = group.shuffle(t, 6), group.shuffle_up(t, 1), group.shuffle_xor(t, 3), group.ballot(t % 3 == 0)

    out = np.zeros((39, 4), np.int64)
    shuffles[1, 39](out)
    assert out[4:8].tolist() == [[6, 4, 7, 4], [6, 4, 6, 4], [6, 5, 5, 4], [6, 6, 4, 4]]
    assert out[36:].tolist() == [[38, 36, 36, 1], [38, 36, 38, 1], [38, 37, 37, 1]]


@pytest.mark.parametrize("of_blocks", [False, True])
def test_ranges_that_overlap_and_change(ctx, of_blocks):
    @gw.kernel
    def butterfly(x):
        """Each stage waits only for the units that it pairs up."""
        me, unit, width = gw.grid.rank, gw.warp.index, 2
        while width <= 8:
            first = unit // width * width
            part = gw.grid.blocks(first, first + width) if of_blocks else gw.block.warps(first, first + width)
            part.sync()
            total = x[me] + x[me ^ width * 16]
            part.sync()
            x[me], width = total, 2 * width

    x = np.arange(256)
    butterfly[(8, 32) if of_blocks else (1, 256)](x)
    assert (x.reshape(8, 32) == np.arange(256).reshape(8, 32).sum(axis=0)).all()


@gw.kernel
def share_out(part, by, counts, leaver):
    if leaver is not None and gw.block.index == leaver:
        return
    for i in part.range(3, len(counts), by=by):
        gw.atomic.add(counts, i, 1)


@pytest.mark.parametrize(
    ("part", "by", "times"),
    [
        (gw.block.warps(1, 3), None, 4),
        (gw.block.warps(1, 3), gw.warp, 4 * 32),
        (gw.warp, gw.warp.split(8), 16 * 8),
        (gw.grid.blocks(1, 3), None, 1),
        (gw.grid.blocks(1, 3), gw.block, 128),
        (gw.grid.blocks(2, 2), None, 0),
    ],
    ids=str,
)
def test_a_range_is_shared_among_members_only(ctx, part, by, times):
    counts = np.zeros(700, np.int32)
    share_out[4, 128](part, by, counts, None)
    assert counts.tolist() == [0] * 3 + [times] * 697


def test_only_a_members_return_spoils_a_range(ctx):
    counts = np.zeros(700, np.int32)
    share_out[4, 64](gw.grid.blocks(1, 3), None, counts, 0)
    assert (counts[3:] == 1).all()
    for leaver in (1, 2):
        with pytest.raises(ValueError, match="share of this work would be skipped"):
            share_out[4, 64](gw.grid.blocks(1, 3), None, counts, leaver)


def test_whole_groups_of_lanes_may_return_before_a_fill(ctx):
    @gw.kernel
    def clear(rows, threads):
        if gw.thread_idx.x >= threads:
            return
        group = gw.warp.split(8)
        group.fill(rows[group.index], 1)

    rows = np.zeros((4, 20))
    clear[1, 32](rows, 16)
    assert rows.sum(axis=1).tolist() == [20, 20, 0, 0]
    with pytest.raises(ValueError, match="would be skipped"):
        clear[1, 32](rows, 20)


@pytest.mark.parametrize("part", PARTS, ids=str)
def test_the_checker_knows_whom_a_part_orders(part):
    @gw.kernel
    def read_from(x, writer, reader):
        if gw.grid.rank == writer:
            x[0] = 1
        part.sync()
        if gw.grid.rank == reader:
            x[1] = x[0]

    launch = read_from[4, 128, gw.DeviceContext("check")]
    writer, inside, outside = {PARTS[0]: (5, 6, 8), PARTS[1]: (40, 70, 100), PARTS[2]: (130, 300, 400)}[part]
    launch(np.zeros(2), writer, inside)
    with pytest.raises(gw.RaceError):
        launch(np.zeros(2), writer, outside)


def test_a_part_that_is_not_all_there_is_an_error(ctx):
    @gw.kernel
    def wait(stop):
        gw.block.warps(1, stop).sync()

    with pytest.raises(ValueError, match="warps from 1 to 5 are not all among the 4"):
        wait[1, 128](5)
        ctx.synchronize()


def test_a_thread_outside_a_part_gets_no_sum(ctx):
    @gw.kernel
    def total(out):
        out[gw.thread_idx.x] = gw.block.warps(0, 1).sum(1)

    with pytest.raises(AssertionError, match="outside the warps from 0 to 1"):
        total[1, 64](np.zeros(64))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda n: gw.warp.split(3).sync(), "power of two up to 32, not 3"),
        (lambda n: gw.warp.split(4).split(8).sync(), "power of two up to 4"),
        (lambda n: gw.warp.split(n).sync(), "depends on the argument `n`"),
        (lambda n: gw.block.warps(0, 1.5).sync(), "integer"),
        (lambda n: gw.warp.split(4).range(n, by=gw.warp), "fits inside"),
    ],
)
def test_a_wrong_part_is_explained(call, words):
    with pytest.raises(gw.CompileError, match=words):
        gw.kernel(call).compile(4, target="cpu")
