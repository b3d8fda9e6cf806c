"""`gw.grad` of host functions: ops, views, assignments, and what is refused."""

import dataclasses
import gc
import math

import numpy as np
import pytest
from differences import check_gradient

import gridwork as gw
from gridwork import ops
from gridwork.ops import builtin
from gridwork.runtime.storage import DeviceStorage

random = np.random.default_rng(0)
X, Y = random.uniform(0.5, 2, (2, 3, 4))


@pytest.fixture
def cpu():
    with gw.DeviceContext("cpu") as ctx:
        yield ctx


@gw.kernel
def square(x):
    for i in gw.grid.range(len(x)):
        x[i] = x[i] * x[i] * 0.5 + 0.25


def test_views_and_assignments(ctx):
    def run(x, y, k):
        x[1:] = x[:-1] * y[0]
        x[0, ::2] = 5
        x += y.T.T * k
        y[2] = k * k
        x *= x[::-1]
        return x / k - y, x @ y.T, x.max(axis=0)

    check_gradient(ctx, run, X, Y, 1.5, directions=1)


IDS = np.array([2, 0, 2])
ZEROS = np.array([[1, 0, 1, 1], [1, 0, 1, 0], [1, 1, 1, 1]])
USES = {
    "matmul": lambda x, y: (
        x[0] @ y.T,
        x @ y[0],
        x[0] @ y[1],
        x.reshape(3, 2, 2) @ y[:2, :2],
        y[0, :2] @ x.reshape(3, 2, 2),
    ),
    "sum mean prod min max": lambda x, y: (x.sum(0), y.mean(), (x * ZEROS).prod(1), y.min(1), ops.max(x)),
    "cumsum cumprod": lambda x, y: (ops.cumsum(x), ops.cumsum(y, 1, exclusive=True), ops.cumprod(x * ZEROS, 1)),
    "softmax": lambda x, y: ops.softmax(x, 0),
    "sort sort_pairs": lambda x, y: (ops.sort(x, 0), *ops.sort_pairs(x, y)),
    "fft ifft": lambda x, y: (ops.fft(x, 2).imag, abs(ops.ifft(x + 1j * y, norm="ortho"))),
    "where clip round": lambda x, y: (ops.where(x > 1, x, -y), ops.clip(x, 0.8, y + 0.1), ops.round(x) * y),
    "take take_along_axis": lambda x, y: (x[IDS], x[x > 1], ops.take_along_axis(y, IDS[:, None], 1)),
    "scatter_add": lambda x, y: (ops.scatter_add(x, IDS, y), y.__setitem__(IDS[:2], 3.0), x, y)[2:],
    "var std vecdot": lambda x, y: (ops.std(x, 0), ops.vecdot(x, y)),
    "concat roll tril": lambda x, y: (ops.concat([x, ops.roll(y, 1)]), ops.tril(x), ops.broadcast_to(y, (2, 3, 4))),
}


@pytest.mark.no_ptxas
@pytest.mark.parametrize("names", USES)
def test_ops(cpu, names):
    check_gradient(cpu, USES[names], X, Y, directions=1)


def test_each_op_that_is_not_seen_through_has_a_rule():
    tested = {name for names in USES for name in names.split()}
    assert builtin.NAMES.keys() - builtin.FUSED - tested == {"argsort"}


@dataclasses.dataclass
class Layer:
    weights: object
    name: str


def test_structures_and_numbers(cpu):
    def loss(model, rate, *, scale):
        total = (model["layers"][0].weights * scale).sum() * model["bias"][0]
        return total * np.sin(rate) if rate > 0 else total, {"rate": rate * 2}

    model = {"layers": [Layer(np.float32([1, 2]), "first")], "bias": (3.0, 7)}
    (value, aux), (of_model, of_rate) = gw.value_and_grad(loss, (0, 1), has_aux=True)(
        model, 0.5, scale=np.float32([2, 1])
    )
    assert value.dtype is gw.f32 and value.item() == pytest.approx(12 * math.sin(0.5)) and aux == {"rate": 1.0}
    assert of_rate == pytest.approx(12 * math.cos(0.5)) and of_model["bias"] == (pytest.approx(4 * math.sin(0.5)), None)
    np.testing.assert_allclose(of_model["layers"][0].weights.numpy(), np.array([6, 3]) * math.sin(0.5), rtol=1e-6)


def test_the_callers_arrays_are_left_alone_and_later_changes_do_not_count(ctx):
    x, weights, other = np.float32([1, 2]), np.float32([3, 4]), ctx.tensor([5, 6], gw.f32)

    def run(x, n):
        square[1, 32](x)
        y = x * weights * other
        weights[:] = 0
        return y * y, n

    out, pull = gw.vjp(run, x, 3)
    out[0].fill(9), other.fill(9)
    for seed in (1, 2):
        found, nothing = pull((np.float32([seed, 0]), None))
        assert found.numpy().tolist() == [seed * 2 * 0.75 * 225, 0] and nothing is None
    assert x.tolist() == [1, 2]


@gw.with_gradient(lambda g, out, x, k: (g[0].numpy() * k * out[1].numpy(), None))
def through_numpy(x, k):
    return np.sin(k * x.numpy()), np.cos(k * x.numpy())


def test_with_gradient_and_stop_gradient(cpu):
    def loss(x):
        y = through_numpy(x, k=2)[0]
        x[...] = gw.stop_gradient(x).numpy()
        return (y * x).sum()

    np.testing.assert_allclose(gw.grad(loss)(X).numpy(), 2 * np.cos(2 * X) * X)


def test_a_function_of_elements_whose_variable_changes(cpu):
    def loss(x):
        for k in (2.0, 3.0):
            x = ops.map(lambda a: a * a * k, x)
        return x.sum()

    np.testing.assert_allclose(gw.grad(loss)(X).numpy(), 48 * X**3)


def test_checkpoints_keep_less(ctx):
    def alive():
        return sum(type(item) is DeviceStorage for item in gc.get_objects())

    def loss(x, wrap):
        extra, scale = [], x.copy()

        @wrap
        def steps(y):
            for _ in range(8):
                square[1, 32](x)
            extra.append(x * scale)
            return y * x

        before, y = alive(), x.copy()
        for _ in range(3):
            y = steps(y)
        return (y + extra[1]).sum(), alive() - before

    x = np.float32([0.5, 1.5])
    (plain, kept), (found, fewer) = (gw.grad(loss, has_aux=True)(x, wrap) for wrap in (lambda f: f, gw.checkpoint))
    np.testing.assert_allclose(found.numpy(), plain.numpy(), rtol=1e-5)
    assert fewer < kept / 2 and plain.numpy().all()


def test_in_a_graph_and_around_one(ctx):
    inner = gw.graph(lambda x: (x * x).sum())
    gradient = gw.graph(gw.grad(lambda x: square[1, 32](x) or inner(x)))
    for x in np.float32([[1, 2], [3, 4], [5, 6]]):
        np.testing.assert_allclose(gradient(ctx.tensor(x)).numpy(), x**3 + x / 2)


def changes_when_run_again(x):
    factors = iter([2.0, 3.0])
    return gw.checkpoint(lambda: x * next(factors))().sum()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.numpy().sum(), "stop_gradient"),
        (lambda x: float(x.sum()), "stop_gradient"),
        (lambda x: np.from_dlpack(x).sum(), "stop_gradient"),
        (lambda x: math.sin(x[0]), "stop_gradient"),
        (lambda x: np.add(x, 1, out=np.zeros(2, np.float32)).sum(), "another library"),
        (lambda x: (x.view(gw.i32) + 1).view(gw.f32).sum(), "view of it as i32"),
        (lambda x: gw.grad(lambda y: (y * y).sum())(x).sum(), "cannot itself be differentiated"),
        (lambda x: gw.with_gradient(lambda g, out, y: (g,))(lambda y: y * x)(x).sum(), "not one of its arguments"),
        (lambda x: gw.with_gradient(lambda g, out, y: g)(lambda y: y)(x).sum(), "tuple of 1"),
        (lambda x: x, "gives one float"),
        (changes_when_run_again, "ran it again"),
    ],
)
def test_refusals(cpu, function, message):
    with pytest.raises(gw.Error, match=message):
        gw.grad(function)(np.float32([1, 2]))


def test_numpys_functions_keep_a_gradient():
    def loss(x):
        return np.sum(np.concatenate([x, 2 * x]), axis=0) + np.dot(x, x) + np.mean(x)

    assert gw.grad(loss)(np.float32([1, 2])).tolist() == [5.5, 7.5]
