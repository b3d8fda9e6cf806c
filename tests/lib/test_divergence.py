"""Scopes' calls under control flow on which threads may differ: the right answer, or an error on every device."""

import numpy as np
import pytest

import gridwork as gw

pytestmark = pytest.mark.no_ptxas


def in_both_arms(scope, t, is_odd, out):
    if is_odd:
        out[t] = scope.sum(1)
    else:
        out[t] = scope.sum(100)


def gone_round(scope, t, is_odd, out):
    if is_odd:
        scope.sync()
    out[t] = 1


def in_more_turns(scope, t, is_odd, out):
    for _ in range(1 + is_odd):
        out[t] = scope.max(t)
    out[t] += 1


def in_other_turns(scope, t, is_odd, out):
    for turn in range(len(out)):
        if turn != is_odd:
            continue
        out[t] = scope.sum(turn)


def against_a_wider_scope(scope, t, is_odd, out):
    if is_odd:
        out[t] = scope.sum(1)
    gw.barrier()


@gw.kernel
def diverging(function, scope, run, out):
    t = gw.grid.rank
    function(scope, t, t // run % 2, out)


def lines_of(function):
    return range(function.__code__.co_firstlineno, max(line for *_, line in function.__code__.co_lines() if line) + 1)


@pytest.mark.parametrize(
    ("function", "scope", "runs"),
    [
        (in_both_arms, gw.block, (1, 32)),
        (in_both_arms, gw.warp.split(4), (2,)),
        (in_both_arms, gw.block.warps(0, 2), (1, 32)),
        (in_both_arms, gw.grid, (64,)),
        (in_both_arms, gw.grid.blocks(0, 2), (64,)),
        (gone_round, gw.block, (1, 32)),
        (gone_round, gw.warp, (16,)),
        (in_more_turns, gw.warp, (1,)),
        (in_other_turns, gw.block, (1, 32)),
        (against_a_wider_scope, gw.warp, (1,)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_threads_that_part_are_an_error_and_those_that_agree_are_not(ctx, function, scope, runs):
    out = np.zeros(128, np.int32)
    diverging[2, 64](function, scope, 128, out)
    assert out.all() or function in (in_other_turns, against_a_wider_scope)
    for run in runs:
        with pytest.raises(gw.BarrierError) as caught:
            diverging[2, 64](function, scope, run, out)
        assert caught.value.location.line in lines_of(function)
        assert f"in {function.__name__}" in str(caught.value)


@pytest.mark.parametrize("of_blocks", [False, True])
def test_a_part_whose_member_waits_elsewhere_does_not_hang(ctx, of_blocks):
    if ctx.device.kind == "opencl":
        pytest.skip("OpenCL reports this only after tens of seconds")

    @gw.kernel
    def stuck(of_blocks: gw.Static[bool], absent, at_whole):
        whole, unit = (gw.grid, gw.block.index) if of_blocks else (gw.block, gw.block.rank // 32)
        if unit != absent or not at_whole:
            (whole.blocks if of_blocks else whole.warps)(0, 3 if unit == absent else 2).sync()
        whole.sync()

    launch = stuck[(3, 32) if of_blocks else (1, 96)]
    launch(of_blocks, 2, True)
    for absent, at_whole in ((0, True), (1, True), (0, False), (1, False)):
        with pytest.raises(gw.BarrierError):
            launch(of_blocks, absent, at_whole)
            ctx.synchronize()


def test_threads_that_have_nothing_more_to_do_may_skip_a_call(ctx):
    @gw.kernel
    def sums(how: gw.Static[str], x, out):
        t, staged = gw.thread_idx.x, gw.shared(gw.i32, 64)
        if how == "in the last turn":
            for first in range(0, len(x), 64):
                if first + t < len(x):
                    out[first + t] = gw.block.sum(x[first + t])
        elif how == "and then return":
            total = gw.warp.sum(x[t]) if t < 5 else 0
            if t >= 5:
                out[t] = -1
                return
            out[t] = total
        elif t < 5:
            gw.barrier()
            out[t] = staged[t + 5] + gw.warp.shuffle_down(t, 3)
        else:
            staged[t] = 10 * t

    x, out = np.ones(100, np.int32), np.zeros((3, 100), np.int32)
    for how, row in zip(("in the last turn", "and then return", "and write"), out, strict=True):
        sums[1, 64](how, x, row)
    assert out[0].tolist() == [64] * 64 + [36] * 36 and out[1, :64].tolist() == [5] * 5 + [-1] * 59
    assert out[2, :5].tolist() == [53, 64, 72, 83, 94]


def uniform_branches(x, out):
    t = gw.thread_idx.x
    if t < 32 or gw.global_idx.x >> 5 == x[0] or gw.thread_idx.y == 1:
        out[t] = gw.warp.sum(t)
    if t // 8 % 2:
        out[t] += gw.warp.split(8).max(t)
    while gw.block.any(out[t] > 0):
        out[t] -= gw.block.broadcast(x[t])
    if gw.warp.sum(x[t]) > 0 and x[gw.warp.index] > 0:
        gw.warp.fill(out[t // 32 :], 3)
    out[t] += 1


def test_a_branch_that_is_plainly_uniform_needs_no_check():
    def errors(block):
        x = np.zeros(64, np.int32)
        compiled = gw.kernel(uniform_branches).compile(x, x.copy(), target="cuda:sm_89", block=block)
        return {site.error for site in compiled._plan.sites if "threads" in str(site.message)}

    assert errors(64) == set()
    assert errors(48) == {gw.BarrierError, ValueError}


ROWS = {
    "// 32": (gw.warp, 128, lambda order, width: gw.global_idx.x // 32),
    "a width": (gw.warp, 128, lambda order, width: gw.global_idx.x // width),
    "y": (gw.warp, (32, 4), lambda order, width: gw.block_idx.x * 4 + gw.thread_idx.y),
    "loaded": (gw.warp.split(8), 32, lambda order, width: order[gw.global_idx.x >> 3]),
    "a block": (gw.block, 40, lambda order, width: gw.global_idx.x // gw.block_dim.x),
}


@gw.kernel
def by_rows(scope, row_of, order, width, x, out):
    row = row_of(order, width)
    if row >= len(x):
        return
    scope.fill(out[row], 1)
    for col in scope.range(x.shape[1]):
        out[row, col] += x[row, col]


@pytest.mark.parametrize("way", ROWS)
def test_whole_scopes_may_return_before_they_share_work(ctx, way):
    scope, block, row_of = ROWS[way]
    x, out = np.arange(350.0).reshape(5, 70), np.zeros((5, 70))
    by_rows[7, block](scope, row_of, np.arange(28)[::-1].copy(), 32, x, out)
    assert (out == x + 1).all()
    if way == "a width":
        with pytest.raises(ValueError, match="would be skipped"):
            by_rows[1, block](scope, row_of, np.arange(28), 16, x[:1], out)


def test_a_bound_at_the_end_of_a_warp_lets_whole_warps_return(ctx):
    @gw.kernel
    def clear(rows, n):
        if gw.global_idx.x >= n:
            return
        gw.warp.fill(rows[gw.warp.index], 1)

    rows = np.zeros((4, 50))
    with pytest.raises(gw.CompileError, match="would be skipped"):
        clear[1, 128](rows, 70)
    clear[1, 128](rows, 64)
    assert rows.sum(axis=1).tolist() == [50, 50, 0, 0]
    with pytest.raises(ValueError, match="would be skipped"):
        clear[1, 128](rows, 70)


@gw.kernel
def share_if(scope, copies: gw.Static[bool], takes_part, out):
    if takes_part[gw.grid.rank]:
        if copies:
            scope.fill(out[scope.index], 1)
        else:
            for i in scope.range(out.shape[1]):
                out[scope.index, i] = 1


@pytest.mark.parametrize(
    ("scope", "copies", "absent"),
    [
        (gw.warp, False, slice(3, 4)),
        (gw.block, True, slice(32, 64)),
        (gw.block.warps(0, 2), False, slice(0, 32)),
        (gw.grid, False, slice(64, 128)),
        (gw.grid, True, slice(64, 128)),
    ],
    ids=str,
)
def test_work_is_not_shared_among_threads_that_go_round_the_call(ctx, scope, copies, absent):
    takes_part, out = np.ones(128, bool), np.zeros((4, 300))
    share_if[2, 64](scope, copies, takes_part, out)
    assert out[0].all()
    takes_part[absent] = False
    with pytest.raises((ValueError, gw.BarrierError), match=r"would be skipped|goes round"):
        share_if[2, 64](scope, copies, takes_part, out)


def test_one_thread_may_take_its_blocks_share(ctx):
    @gw.kernel
    def number(out):
        if gw.block.rank == 0:
            for i in gw.grid.range(len(out), by=gw.block):
                out[i] = i

    out = np.zeros(10)
    number[3, 64](out)
    assert out.tolist() == list(range(10))
