"""Gradients through launches of kernels that were written with no thought of them."""

import math
from typing import NamedTuple

import assembling
import numpy as np
import pytest
from differences import check_gradient

import gridwork as gw
from gridwork.cli.show import Stage, show
from gridwork.gradients.backward import backward_kernel, for_all_floats

random = np.random.default_rng(0)


def normal(*shape):
    return random.normal(size=shape)


def launching(kernel, grid, block, shape=None):
    """A function of the kernel's inputs, which gives its last argument."""

    def run(x, *others):
        out = x.ctx.zeros(x.shape if shape is None else shape, x.dtype)
        kernel[grid, block](x, *others, out)
        return out

    return run


@gw.kernel
def step(x, v, dt):
    for i in gw.grid.range(len(x)):
        v[i] -= x[i] * abs(x[i]) * dt
        if x[i] < -0.5:
            v[i] *= -0.5
        x[i] += v[i] * dt


def test_a_time_step_in_place(ctx):
    def simulate(x, v, dt):
        x, v = x.copy(), v.copy()
        for _ in range(5):
            step[gw.AUTO, 32](x, v, dt)
        return x, v

    check_gradient(ctx, simulate, normal(45), normal(45), 0.1)


def test_own_elements_need_no_atomics_and_no_tape():
    x = gw.DeviceContext("cpu").tensor(normal(45))
    gw.grad(lambda x: step[gw.AUTO, 64](x, x.copy(), 0.1) or x.sum())(x)
    ir = backward_kernel(step).specializations[-1].ir
    assert "atomic" not in ir and "workspace" not in ir


@gw.kernel
def fading(x, out):
    i, own = gw.thread_idx.x, gw.local(gw.f64, 1)
    light = own[0] = x[i]
    for k in range(1, min(len(x), 40), 2):  # Its variable is kept in one run, which also counts the turns.
        light *= 0.5 + 0.4 * x[k] * x[k]
        if abs(light) < 0.1:
            break
    for k in range(min(i, 20)):  # It needs a tape.
        own[0] *= x[k] + own[0] / 8
        if abs(own[0]) < 0.1:
            break
    out[i] = light + own[0]


def test_threads_that_break_at_different_turns(ctx):
    check_gradient(ctx, launching(fading, 1, 33), np.cos(np.arange(33.0) ** 2) * 1.2)


@gw.kernel
def loops(x, counts, out):
    i = gw.global_idx.x
    if i >= len(x):
        return
    a, product = x[i], 1.0
    for _ in range(counts[i]):  # A run-time length, and `*=`.
        product *= 1 + 0.001 * a * product / (1 + product * product)
    s, turns = a, 0
    while True:
        turns += 1
        s = 0.9 * s + 0.3 / (1 + s * s)
        if turns > counts[i] % 7:
            break
        if s > 0.7:
            continue
        s *= 1.1
    best = -100.0
    for j in range(len(x) - 1, -1, -2):
        for k in range(3):
            if x[j] * k > 1.5:
                break
            best = max(best, x[j] * a + k)
        else:
            s += x[j] * x[j]
        if best > 3:
            out[i] = best * s
            return
    out[i] = product * s + best + sum(x[j] * a for j in range(i))


def test_loops_of_every_kind(ctx):
    counts = np.array([0, 1, 2, 31, 32, 33, 64, 65, 200, 5, 9], np.int32)
    check_gradient(ctx, launching(loops, 1, 32), normal(11), counts)


def test_a_million_turns_need_no_more_memory():
    @gw.kernel
    def decay(x, turns, out):
        s = x[0]
        for _ in range(turns):
            s -= 1e-6 * s * s
        out[0] = s

    found = gw.grad(lambda x: launching(decay, 1, 1)(x, 1_000_000)[0])(gw.DeviceContext("cpu").tensor([2.0]))
    assert found.item() == pytest.approx(1 / 9, rel=1e-5)  # s = x / (1 + x)
    assert backward_kernel(decay).specializations[0]._plan.workspace is None


@gw.kernel
def gather_and_scatter(x: gw.Tensor[gw.f64, gw.DYNAMIC, 3], ids, out: gw.Tensor[gw.f64, gw.DYNAMIC, 3]):
    for i in gw.grid.range(len(ids)):
        a, b = ids[i]
        spring = x[a] - x[b]
        gw.atomic.add(out, a, spring * np.linalg.norm(spring + 3))
        gw.atomic.sub(out, (b, 0), spring @ spring)


def test_gathers_and_atomic_adds(ctx):
    check_gradient(ctx, launching(gather_and_scatter, 2, 32), normal(9, 3), random.integers(0, 9, (70, 2)))


@gw.kernel
def compact(x, count, origins, out):
    for i in gw.grid.range(len(x)):
        for copy in range(3 if x[i] > -1 else 0):
            slot = gw.atomic.add(count, 0, 1)
            origins[slot], out[slot] = i, x[i] * x[i]


def test_slots_that_an_atomic_gives_out(ctx):
    x = ctx.tensor(np.float32(normal(300)))
    count, origins = ctx.zeros(1, gw.i32), ctx.zeros(900, gw.i32)
    _, pull = gw.vjp(lambda x: launching(compact, 4, 32, 900)(x, count, origins), x)
    used = origins.numpy()[: count.item()]
    assert len(used) == 3 * (x.numpy() > -1).sum()
    count.fill(5)
    wanted = 2 * x.numpy() * np.bincount(used, np.arange(len(used)), 300)
    np.testing.assert_allclose(pull(np.arange(900))[0].numpy(), wanted, rtol=1e-5)


@gw.kernel
def tiled_forces(x, out):
    tile, i, me = gw.shared(x.dtype, 32), gw.global_idx.x, gw.thread_idx.x
    own, total, light = x[i] if i < len(x) else 0, 0.0, 1.0
    for start in range(0, len(x), 32):
        if start + me < len(x):
            tile[me] = x[start + me] ** 2
        gw.barrier()
        for j in range(min(32, len(x) - start)):
            share = 0.1 / (1 + (tile[j] - own) ** 2)
            total += share * light
            light *= 1 - share
        gw.barrier()
    if i < len(x):
        out[i] = total


def test_a_tile_of_shared_memory_that_is_overwritten(ctx):
    check_gradient(ctx, launching(tiled_forces, 3, 32), normal(70))


@gw.kernel
def tree_product(x, out):
    room, me = gw.shared(x.dtype, 64), gw.thread_idx.x
    room[me] = 1 + 0.2 * x[gw.global_idx.x]
    gw.barrier()
    half = 32
    while half:
        if me < half:
            room[me] *= room[me + half]
        gw.barrier()
        half //= 2
    out[gw.block_idx.x] = room[0]  # Every thread stores the same value.


def test_a_tree_in_shared_memory(ctx):
    check_gradient(ctx, launching(tree_product, 2, 64, 2), normal(128))


@gw.kernel
def local_memory(x, turns, out):
    i = gw.global_idx.x
    old, new = gw.local(x.dtype, 5), gw.local(x.dtype, 5)
    for k in range(5):
        old[k] = x[i, k]
    for _ in range(turns[i]):
        for k in range(5):
            new[k] = old[k] * old[(k + 1) % 5] / (1 + old[k] ** 2) + 0.5
        old, new = new, old
    for k in range(5):
        out[i, k] = old[k] ** 2


def test_local_arrays_that_swap(ctx):
    check_gradient(ctx, launching(local_memory, 1, 4), normal(4, 5), np.array([0, 1, 4, 9]))


@gw.kernel
def collectives(x, out):
    i = gw.global_idx.x
    if i >= len(x):
        return
    a = x[i]
    top, (low, total) = gw.block.max(a), (gw.warp.min(a), gw.block.sum(a * a))
    running = gw.block.scan(a * low)
    moved = gw.warp.shuffle_down(a, 3) * gw.warp.shuffle(running, i // 4) + gw.block.broadcast(a, 5)
    out[i] = top / total + moved * gw.warp.split(4).reduce(a, lambda p, q: p * q)


def test_scopes(ctx):
    check_gradient(ctx, launching(collectives, 2, 64), normal(110))


@gw.kernel
def persistent(x, steps, out):
    room = gw.workspace(x.dtype, len(x))
    gw.grid.copy(out, x)
    for _ in range(steps):
        mine = 0.0
        for i in gw.grid.range(len(x)):
            room[i] = out[i] * out[(i + 1) % len(x)] + 1
            mine += room[i] ** 2
        size = math.sqrt(gw.grid.sum(mine))
        for i in gw.grid.range(len(x)):
            out[i] = room[i] / size
        gw.grid.sync()


def test_a_persistent_kernel(ctx):
    check_gradient(ctx, launching(persistent, gw.AUTO, 32), normal(50), 3, directions=1)


@gw.kernel
def rows_in_time(xs, t):
    for i in gw.grid.range(xs.shape[1]):
        xs[t + 1, i] = xs[t, i] * xs[t, i - 1 if i else 0] * 0.3 + 1


def test_a_history_and_arguments_that_overlap(ctx):
    @gw.kernel
    def square(a, b, out):
        out[gw.thread_idx.x] = a[gw.thread_idx.x] * b[gw.thread_idx.x]

    def run(x):
        xs = x.ctx.zeros((4, len(x)), x.dtype)
        xs[0] = x
        for t in range(3):
            rows_in_time[1, 32](xs, t)
        square[1, 6](xs[1], xs[1], xs[1])
        square[1, 6](xs[2, ::-1], xs[1], xs[0, ::-1])
        return xs

    check_gradient(ctx, run, normal(6))


class Particle(NamedTuple):
    position: gw.Tensor[gw.f64, 2]
    kind: gw.i32
    mass: gw.f64


@gw.kernel
def weigh(particles: gw.Tensor[Particle, gw.DYNAMIC], out):
    i = gw.thread_idx.x
    p = particles[i]
    p.mass *= p.kind * p.position[0]
    out[i] = p.mass * p.position[1]


def test_structs(ctx):
    def loss(particles):
        out = particles.ctx.zeros(3, gw.f64)
        weigh[1, 3](particles, out)
        return out.sum() + particles["mass"].sum()

    given = ctx.tensor([Particle((1.0, 2.0), 3, 5.0)] * 3, Particle)
    found = gw.grad(loss)(given).numpy()
    assert found["mass"].tolist() == [9] * 3 and found["position"].tolist() == [[45, 15]] * 3
    assert given.numpy()["mass"].tolist() == [5] * 3


@pytest.mark.parametrize("dtype", [gw.f16, gw.bf16])
def test_narrow_gradients_are_summed_in_f32(ctx, dtype):
    @gw.kernel
    def spread(x, out):
        for i in gw.grid.range(len(out)):
            out[i] = x[0] * x[1]
        gw.atomic.add(x, 2, x[0])

    def loss(x):
        out = x.ctx.zeros(3072, dtype)
        spread[1, 32](x, out)
        return out.astype(gw.f32).sum() + x[2]

    found = gw.grad(loss)(ctx.tensor([0.5, 1, 0], dtype))
    assert found.dtype is dtype and found.numpy().tolist() == [3104, 1536, 1]


@gw.kernel
def products(x, w, out):
    gw.block.matmul(x, w, out[0], epilogue=lambda value, row, col: value / (1 + value * value) + x[row, 0])
    gw.block.matmul(out[0], w.T[:5, :5], out[1], alpha=x[0, 0], beta=2)
    if gw.block.rank == 0:
        gw.thread.matmul(x[:2, :2], w[:2, :2], out[1, :2, :2], beta=1)


@pytest.mark.no_ptxas
def test_matmul(ctx):
    check_gradient(ctx, launching(products, 1, 32, (2, 7, 5)), normal(7, 6), normal(6, 5), directions=1)


def test_a_matmuls_gradient_uses_tensor_cores():
    @gw.kernel
    def product(x, w, out):
        gw.block.matmul(x, w, out)

    forward = product.compile(*np.zeros((3, 8, 8), np.float16), target="cuda:sm_80", block=128)
    code = for_all_floats(product, forward).code
    assert "mma.sync" in code
    if assembling.is_wanted():
        assembling.assemble(code, "sm_80")


@gw.kernel
def attention(q, k, v, scale, out):
    block, first = gw.block, gw.block_idx.x * 8
    queries, rows = block.load(q[first:], (8, 4)), first + block.arange(8)[:, None]
    total, mass = block.zeros((8, 4), q.dtype), block.zeros((8, 1), q.dtype)
    peak = block.full((8, 1), -math.inf, q.dtype)

    def fetch(start):
        return block.load(k[start:], (8, 4)), block.load(v[start:], (8, 4))

    for start, (keys, values) in block.pipeline(range(0, first + 8, 8), fetch):
        scores = np.where(start + block.arange(8) <= rows, queries @ keys.T * scale, -math.inf)
        top = np.maximum(peak, scores.max(axis=1, keepdims=True))
        odds, shrink = np.exp(scores - top), np.exp(peak - top)
        total = total * shrink + odds @ values
        peak, mass = top, mass * shrink + odds.sum(axis=1, keepdims=True)
    block.store(out[first:], total / mass)


def test_attention_in_tiles(ctx):
    check_gradient(ctx, launching(attention, 2, 32), normal(13, 4), normal(13, 4), normal(13, 4), 0.7, directions=1)


@gw.kernel
def every_tile_operation(x, table, ids, out):
    block = gw.block
    t = block.load(x, (4, 8), fill=0.5, rows=ids)
    decayed = gw.scan((t * 0.5, t), lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), axis=1)[1]
    mixed = np.concatenate([np.sort(t, axis=1)[:, ::-2], decayed[:, 1:5]], axis=1) * t.cumsum(0)
    looked_up = mixed.map(lambda value, at: value * table[at % 3], block.arange(8))
    block.store(out, looked_up * t.T.reshape(4, 8).mean() + t.prod(axis=0) * t.min())
    block.atomic_add(out, t[:2] * t[1, 2], rows=ids)


def test_every_tile_operation(ctx):
    run = launching(every_tile_operation, 1, 32, (4, 7))
    check_gradient(ctx, run, normal(3, 7), normal(3), np.array([2, 2, 0, 1]), directions=1)


@gw.kernel
def guarded(x, out):
    i = gw.thread_idx.x
    out[i] = (math.sqrt(x[i]) if x[i] > 0 else 0) + np.where(x[i] != 0, 1 / x[i], x[i])


def test_branches_that_are_not_taken_give_no_nan(ctx):
    found = gw.grad(lambda x: launching(guarded, 1, 3)(x).sum())(ctx.tensor([-1, 0, 4], gw.f32))
    assert found.numpy().tolist() == [-1, 1, 0.25 - 1 / 16]


def test_a_global_that_changes_between_launches(ctx):
    factor = 1.0

    @gw.kernel
    def scale(x):
        x[0] *= factor

    def loss(x):
        nonlocal factor
        for factor in (2.0, 3.0):
            scale[1, 1](x)
        return x[0]

    assert gw.grad(loss)(ctx.tensor([1], gw.f32)).item() == 6


def test_gridwork_show(capsys):
    show(f"{__file__}:step", ["f32[:]", "f32[:]", "float"], "cuda:sm_80", stage=[Stage.IR], backward=True)
    assert "kernel step_backward(" in capsys.readouterr().out


def bits(x, out):
    out[0] = gw.bitcast(gw.bitcast(x[0], gw.u32) + 1, gw.f32)


def viewed(x, out):
    out[0] = x.view(gw.i32)[0]


def atomic_result(x, out):
    out[1] = gw.atomic.add(out, 0, x[0])


def atomic_maximum(x, out):
    gw.atomic.max(out, 0, x[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [(bits, "bitcast"), (viewed, "another type"), (atomic_result, "threads' order"), (atomic_maximum, "atomic.max")],
)
def test_what_has_no_gradient_is_refused_at_its_line(function, message):
    run, x = launching(gw.kernel(function), 1, 1), gw.DeviceContext("cpu").zeros(2)
    with pytest.raises(gw.CompileError, match=message) as caught:
        gw.grad(lambda x: run(x).sum())(x)
    assert caught.value.location.line == function.__code__.co_firstlineno + 1
    assert gw.grad(lambda x: (run(x), x.sum())[1])(x).numpy().tolist() == [1, 1]  # It is harmless if nothing uses it.
