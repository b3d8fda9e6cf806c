"""`np.linalg` on small matrices in kernels."""

import numpy as np
import pytest
from helpers import on
from invalid_programs import marked, refusal_of

import gridwork as gw


def orthogonal(random, side):
    return np.linalg.qr(random.normal(size=(side, side))).Q


def awkward(rows, columns, dtype, symmetric=False, repeats=2):
    """Random, singular, repeated, reflected and graded matrices, each also tiny and huge."""
    random, side, info = np.random.default_rng(rows * 16 + columns), min(rows, columns), np.finfo(dtype)
    ramp, found = np.arange(side), []
    spectra = [ramp * 0 + 1, ramp + 1, ramp // 2, ramp == 0, 1 + ramp * 1e-4, 1e-3**ramp, (-1) ** ramp, ramp - 1]
    for spectrum in spectra * repeats:
        u, v, middle = orthogonal(random, rows), orthogonal(random, columns), np.zeros((rows, columns))
        middle[ramp, ramp] = spectrum
        found += [u @ middle @ (u if symmetric else v).T, middle, random.normal(size=middle.shape)]
    found += [middle * 0, middle * 0 + 1, np.eye(rows, columns)[::-1], np.eye(rows, columns, 1)]
    scales = 1, float(info.tiny) * 2**12, float(info.max) / 2**8
    return np.array([matrix * scale for scale in scales for matrix in found], dtype)


@gw.kernel
def each(function, inputs, outputs):
    for i in gw.grid.range(len(inputs[0])):
        for out, result in zip(outputs, function(*[given[i] for given in inputs]), strict=True):
            out[i] = result


def computed(function, inputs, *shapes):
    outputs = tuple(np.zeros((len(inputs[0]), *shape), inputs[0].dtype) for shape in shapes)
    each[2, 128](function, tuple(inputs), outputs)
    return [out.astype(np.float64) for out in outputs]


def relative(a):
    """The matrices in `f64` and near 1, what they were divided by, and the error to allow."""
    unit = np.abs(a).max(axis=(1, 2), keepdims=True).astype(np.float64)
    unit[unit == 0] = 1
    return a / unit, unit, 8 * max(a.shape[1:]) * np.finfo(a.dtype).eps


def assert_near(got, wanted, error):
    np.testing.assert_allclose(got, np.broadcast_to(wanted, got.shape), rtol=0, atol=error)


def assert_orthonormal(columns, error):
    assert_near(columns.mT @ columns, np.eye(columns.shape[-1]), error)


def check_svd(rows, columns, dtype, repeats=2):
    a, side = awkward(rows, columns, dtype, repeats=repeats), min(rows, columns)
    u, s, vh = computed(np.linalg.svd, [a], (rows, rows), (side,), (columns, columns))
    a, unit, error = relative(a)
    assert (np.diff(s) <= 0).all() and not np.signbit(s).any()
    assert_near(s := s / unit[:, 0], np.linalg.svdvals(a), error)
    assert_near(u[:, :, :side] * s[:, None] @ vh[:, :side], a, error)
    assert_orthonormal(u, error)
    assert_orthonormal(vh, error)


def check_eigh(side, dtype, repeats=2):
    a = awkward(side, side, dtype, symmetric=True, repeats=repeats)
    w, v = computed(np.linalg.eigh, [a + np.triu(np.full_like(a, np.nan), 1)], (side,), (side, side))
    a, unit, error = relative(np.tril(a) + np.tril(a, -1).mT)
    assert (np.diff(w) >= 0).all()
    assert_near(w := w / unit[:, 0], np.linalg.eigvalsh(a), error)
    assert_near(v * w[:, None] @ v.mT, a, error)
    assert_orthonormal(v, error)


def check_qr(rows, columns, dtype):
    a, side = awkward(rows, columns, dtype), min(rows, columns)
    q, r = computed(np.linalg.qr, [a], (rows, side), (side, columns))
    a, unit, error = relative(a)
    assert not np.tril(r, -1).any()
    assert_near(q @ (r / unit), a, error)
    assert_orthonormal(q, error)
    assert_near((r / unit)[2:48:3], np.linalg.qr(a[2:48:3], mode="r"), 100 * error)  # The random ones: LAPACK's signs.


def eliminated(a, b):
    return np.linalg.det(a), np.linalg.inv(a), np.linalg.solve(a, b), np.array(np.linalg.slogdet(a))


def check_elimination(side, dtype):
    given = awkward(side, side, dtype)
    given = given[np.linalg.cond(relative(given)[0]) < 300]
    det, inverse, x, slogdet = computed(eliminated, [given, given[:, :, -1]], (), (side, side), (side,), (2,))
    a, unit, error = relative(given)
    sign, logarithm = np.linalg.slogdet(a)
    assert_near(a @ (inverse * unit), np.eye(side), 300 * error)
    assert_near(x, np.eye(side)[-1], 300 * error)
    np.testing.assert_allclose(slogdet.T, [sign, logarithm + side * np.log(unit.ravel())], 10 * error, 300 * error)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(det, (np.linalg.det(a) * unit.ravel() ** side).astype(dtype), rtol=300 * error)


def test_3_by_3(ctx):
    check_svd(3, 3, np.float32)
    check_eigh(3, np.float32)
    check_elimination(3, np.float32)


@on("check")
@pytest.mark.no_ptxas
def test_other_shapes(ctx):
    check_svd(2, 4, np.float64)
    check_eigh(4, np.float64)
    check_qr(4, 3, np.float32)
    check_elimination(4, np.float64)


@on("check")
@pytest.mark.no_ptxas
def test_side_6(ctx):
    check_svd(6, 6, np.float32)
    check_eigh(6, np.float32)
    check_qr(6, 6, np.float64)
    check_elimination(6, np.float32)


@on("check")
@pytest.mark.no_ptxas
def test_what_has_no_answer_is_not_finite(ctx):
    def attempts(a):
        return np.linalg.det(a), np.linalg.inv(a), np.linalg.cholesky(a), np.linalg.svdvals(a), np.linalg.eigvalsh(a)

    singular = [np.arange(1, 10).reshape(3, 3), np.zeros((3, 3)), [[-0.1, 0.7, 49]] * 2 + [[1, 2, 3]]]
    a = np.float32([*singular, np.diag([1, 1, np.nan]), np.diag([1, np.inf, 1]), np.diag([1e30, 1e30, 1e-30])[::-1]])
    det, inverse, lower, s, w = computed(attempts, [a], (), (3, 3), (3, 3), (3,), (3,))
    assert det[:2].tolist() == [0, 0] and np.isclose(det[5], -1e30, rtol=1e-6)
    assert not np.isfinite(inverse[:3]).all(axis=(1, 2)).any() and np.isnan(lower[:3]).any(axis=(1, 2)).all()
    assert np.isnan(s[3:5]).all() and np.isnan(w[3:5]).all()


def others(a, tall, v):
    square = a @ a.T + np.eye(3, dtype=a.dtype)
    fit = np.linalg.lstsq(tall, v)
    return [
        np.linalg.cholesky(square),
        np.linalg.cholesky(np.triu(square), upper=True),
        np.linalg.eigh(np.triu(square), UPLO="U").eigenvalues,
        np.linalg.solve([[0, 1], [2, 0]], a[:2]),
        np.linalg.qr(tall, "complete").Q,
        np.linalg.qr(tall.T).R,
        np.abs(np.linalg.svd(tall, full_matrices=False).U),
        np.linalg.pinv(np.outer(v[:2], v[:2] * 0 + 1)),
        np.concatenate([fit[0], fit[1], [fit[2]], fit[3]]),
        np.linalg.matrix_power(a, -3),
        np.linalg.norm(a, 1, 0, True),
        np.array([np.linalg.norm(v, order) for order in (None, 0, 1, 2, 3, np.inf, -np.inf)]),
        np.array([np.linalg.norm(tall, order) for order in ("fro", "nuc", 1, -2, np.inf)]),
        np.array([np.linalg.cond(tall), np.linalg.matrix_rank(np.ones((2, 2))), np.linalg.svd(a[:1, :1]).S[0]]),
    ]


def record(a, tall, v, out):
    for place, result in enumerate(others(a, tall, v)):
        out[place, : result.size] = result.ravel()


@on("check")
@pytest.mark.no_ptxas
def test_options_and_derived_functions(ctx):
    given = [np.random.default_rng(1).normal(size=shape) for shape in ((3, 3), (3, 2), 3)]
    got, wanted = np.zeros((2, 14, 9))
    record(*given, wanted)
    gw.kernel(record)[1, 1](*given, got)
    np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("np.linalg.inv(m[:2])", "one square matrix, but the shape is (2, 4)"),
        ("np.linalg.svd(t)", "one matrix"),
        ("np.linalg.det(m * z)", "real numbers"),
        ("np.linalg.solve(m, t[:3])", "4 rows"),
        ("np.linalg.qr(m, 'raw')", "'reduced'"),
        ("np.linalg.svd(m, full_matrices=flag)", "known while compiling"),
        ("np.linalg.svd(np.ones((20, 2)))", "(20, 20)"),
        ("np.linalg.norm(t, 'nuc')", "ord='nuc'"),
    ],
)
@pytest.mark.no_ptxas
def test_refusals(statement, words):
    assert words in refusal_of(marked(statement)).message
