"""NumPy's functions on small tensors in kernels."""

import math

import numpy as np
import pytest
from helpers import on
from invalid_programs import marked, refusal_of

import gridwork as gw
from gridwork.lang.vectors.sorting import comparisons

RANDOM = np.random.default_rng(0)
M, U, V = (RANDOM.integers(-9, 10, shape).astype(np.float32) for shape in ((3, 3), 3, 3))
TABLE, PICKS = RANDOM.integers(-9, 10, (400, 3)).astype(np.float32), np.int32([399, -2])


def made(m, u, v, table, picks):
    return [
        np.array([u[0], 1, 2.5]),
        np.array([u, v]),
        np.asarray((1, 2), np.float32),
        np.float32([1, u[1]]),
        np.zeros((2, 2)),
        np.ones(len(u), np.int32),
        np.full((2, 3), u),
        np.full(2, u[1]),
        np.zeros_like(u),
        np.full_like(picks, 7.9),
        np.eye(2, 3, 1),
        np.identity(2),
        np.arange(3),
        np.arange(7, 0, -3),
        np.arange(0, 1, 0.25),
        np.linspace(u[0], 1, 5),
    ]


def moved(m, u, v, table, picks):
    return [
        np.stack([u, v], axis=1),
        np.stack([u[0], v[1]]),
        np.concatenate([u, [1.0], picks]),
        np.hstack([u, 1.0]),
        np.vstack([m, v]),
        np.column_stack((u, v)),
        np.block([[m, u[:, None]], [np.zeros(3), 1]]),
        np.append(u, 1),
        np.diag(u, 1),
        np.diag(m, -1),
        np.tril(m),
        np.triu(m, 1),
        np.roll(u, 1),
        np.delete(m, 1, axis=0),
        np.tile(u, (2, 1)),
        u.repeat(2),
        np.take(table, picks, axis=0),
        np.take(m, [[2, 0]], axis=1),
        table.take(picks),
        np.transpose(m),
        m[None].transpose(2, 0, 1),
        np.moveaxis(m[None], 0, -1),
        m.mT.ravel(),
        m.flatten(),
        np.reshape(m.T, (1, 9)).squeeze(),
        np.expand_dims(u, (0, -1)),
        np.flip(m, 1),
        np.broadcast_to(u, (2, 3)),
        np.array(m.tolist()),
    ]


def computed(m, u, v, table, picks):
    return [
        np.cross(u, v),
        np.cross(m, (0, 0, 1)),
        np.outer(u, picks),
        np.dot(m, u),
        np.dot(2, u),
        np.dot(m[None], m),
        np.inner(m, m[:2]),
        np.matmul(m, m),
        np.kron(u, v[:2]),
        np.einsum("ij,j,k->ki", m, u, v),
        np.sort(m, axis=0),
        np.argsort(np.array([u[0], np.nan, v[0], u[0], -np.inf]), kind="stable"),
        m.cumsum(1),
        np.cumprod(u),
        np.diff(m),
        m.std(axis=0, ddof=1),
        u.clip(-2, 2),
        np.polyval([2, 0, 1], u),
        np.array([u.dot(v), np.vdot(m, m.T), m.trace(), np.tensordot(m, m), np.var(u), np.ptp(m), np.amax(u)]),
        np.array([np.count_nonzero(m), np.allclose(u, u + 1e-9), np.array_equal(u, v), np.array_equal(u, m)]),
    ]


def looked_up(m, u, v, table, picks):
    filled, steps = m.copy(), np.float32([-2, 0, 0, 3])
    np.fill_diagonal(filled, u)
    return [
        filled,
        np.stack(np.split(table[:2], [1])),
        np.split(m, 3, axis=1)[2],
        np.array(list(np.ndindex(2, 2))),
        np.searchsorted(steps, [[-3, 0], [3, np.nan]], side="right"),
        np.array([steps.searchsorted(0), np.interp(u[0], [-9, 9], [0, 1]), np.average(u, weights=(1, 2, 3))]),
        np.interp([-5, -2, -0.5, 0, 1, 9, np.nan], steps, table[:4, 0]),
        np.stack([m[:2], m[1:]]) @ m[:, :2],
        np.vecdot(m, u),
        np.linalg.multi_dot([m, m, u]),
        np.average(m, 0, [1, 2, 4]),
        np.abs([u[0], -1]),
    ]


def record(function, m, u, v, table, picks, shapes, out):
    for place, result in enumerate(function(m, u, v, table, picks)):
        shapes[place, : result.ndim] = result.shape
        shapes[place, 3] = result.dtype.kind == "f"
        out[place, : result.size] = result.ravel()


@pytest.mark.parametrize("function", [made, moved, computed, looked_up])
@on("check")
@pytest.mark.no_ptxas
def test_functions_match_numpy(ctx, function):
    got, wanted = ((np.zeros((32, 4), np.int64), np.zeros((32, 16), np.float32)) for _ in range(2))
    record(function, M, U, V, TABLE, PICKS, *wanted)
    gw.kernel(record)[1, 1](function, M, U, V, TABLE, PICKS, *got)
    np.testing.assert_array_equal(got[0], wanted[0])
    np.testing.assert_allclose(got[1], wanted[1], rtol=1e-6)


def test_types_and_registers():
    @gw.kernel
    def types(x: gw.Tensor[gw.f16, 3], out: gw.Tensor[gw.f64, 3]):
        gw.static_assert(np.zeros(2).dtype is gw.f64 and np.eye(2).dtype is gw.f64 and np.arange(2).dtype is gw.i64)
        gw.static_assert(np.append(x, 1.0).dtype is gw.f16 and np.cross(x, x).dtype is gw.f32)
        m = np.eye(3) + np.outer(x, out)
        m[0, 1] += np.cross(x[:2], out[:2])
        out[:] = np.sort(np.cross(m[0], np.diag(m)))

    assert ".local" not in types.compile(target="cuda:sm_80").code


def test_the_sorting_network_sorts_every_length():
    for count in range(1, 12):
        bits = (np.arange(2**count)[:, None] >> np.arange(count)) & 1
        for low, high in comparisons(count):
            bits[:, [low, high]] = np.sort(bits[:, [low, high]])
        assert (np.diff(bits) >= 0).all()


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("np.zeros(1000)", "gw.local"),
        ("np.zeros(ints[0])", "known while compiling"),
        ("np.zeros(-1)", "negative"),
        ("np.arange(ints[0], ints[0] + 3)", "i + np.arange(3)"),
        ("np.arange(10**15)", "256 elements"),
        ("np.stack([t, t[:2]])", "same shape"),
        ("np.concatenate(t[0], t[1])", "one tuple or list"),
        ("np.cross(t, t)", "(4,) and (4,)"),
        ("np.tile(t, (200, 200, 200, 200))", "256 elements"),
        ("np.roll(t, ints[0])", "known while compiling"),
        ("np.einsum('ab,cd,ef,gh', m, m, m, m)", "two steps"),
        ("np.take(t, t)", "integers"),
        ("np.trace(box)", "needs a tensor"),
        ("np.outer(gw.block.arange(4), t)", "not tiles"),
        ("np.eye()", "np.eye(N, M=..."),
    ],
)
@pytest.mark.no_ptxas
def test_refusals(statement, words):
    assert words in refusal_of(marked(statement)).message


@pytest.mark.no_ptxas
def test_numbas_types():
    numba = pytest.importorskip("numba", reason="needs Numba")

    @gw.kernel
    def convert(out: gw.Tensor[numba.float64], x: numba.int16):
        staged = gw.shared(numba.uint8, 1)
        staged[0] = x
        out[:] = staged[0], numba.float32(0.1), np.ones(1, numba.boolean)[0]
        gw.static_assert(x.dtype is gw.i16)

    with gw.DeviceContext("check") as ctx:
        convert[1, 1](out := ctx.zeros(3, numba.float64), 300)
    assert out.numpy().tolist() == [44, np.float32(0.1), 1]


def test_a_short_row_is_unpacked_at_whatever_length_it_has(ctx):
    @gw.kernel
    def lengths(rows, out):
        out[0], out[1] = math.hypot(*rows[1]), sorted(rows[1])[-2]

    out = np.zeros(2, np.float32)
    for row, expected in (([4, 3], [5, 3]), ([2, 6, 3], [7, 3])):
        lengths[1, 1](np.float32([row, row]), out)
        assert out.tolist() == expected
    with pytest.raises(gw.CompileError, match="length known while compiling"):
        lengths[1, 1](np.zeros((2, 17), np.float32), out)
