"""The array functions against `array_api_strict` and NumPy, on random types, shapes, strides and NaNs."""

import inspect

import array_api_strict
import array_cases
import numpy as np
import pytest
from helpers import on

import gridwork as gw
from gridwork import array_api as xp
from gridwork import ops

pytestmark = pytest.mark.no_ptxas


@on("check")
@pytest.mark.parametrize("name", [*array_cases.STANDARD, *array_cases.BEYOND])
def test_random_calls(ctx, name):
    for seed in range(3):
        array_cases.compare(name, seed, types=1 if seed else None)


def test_the_namespace_has_all_of_the_standard_with_its_keywords():
    for ours, standard in ((xp, array_api_strict), (xp.fft, array_api_strict.fft)):
        for name in standard.__all__:
            if "strict" in name or name in ("Device", "ArrayAPIStrictFlags", "__version__", "linalg"):
                continue
            if inspect.isfunction(function := getattr(standard, name)):
                parameters = inspect.signature(function).parameters.values()
                keywords = {
                    item.name for item in parameters if item.kind in (item.KEYWORD_ONLY, item.POSITIONAL_OR_KEYWORD)
                }
                assert keywords <= inspect.signature(getattr(ours, name)).parameters.keys(), name
            assert hasattr(ours, name)


def test_types_are_described_and_promoted_as_the_standard_says(ctx):
    info = xp.__array_namespace_info__()
    assert xp.ones(2).__array_namespace__() is xp and info.default_device() in info.devices()
    assert xp.ones(2).dtype == info.default_dtypes()["real floating"] and xp.ones(2).device is ctx.device
    assert info.dtypes(kind="real floating") == {"float32": gw.f32, "float64": gw.f64}
    for a in info.dtypes():
        theirs = getattr(array_api_strict, a)
        for b in array_api_strict.__array_namespace_info__().dtypes().values():
            try:
                expected = array_api_strict.result_type(theirs, b)
            except TypeError:
                continue
            ours = np.asarray(array_api_strict.empty(0, dtype=b))
            assert xp.result_type(getattr(xp, a), ours) == np.asarray(array_api_strict.empty(0, dtype=expected)).dtype
    assert [xp.result_type(1.5, gw.f32), xp.result_type(gw.u8, 3), xp.result_type(gw.u64, gw.i8)] == ["f4", "u1", "f8"]
    assert (xp.finfo(gw.c64).eps, xp.finfo(gw.bf16).eps, xp.iinfo(ctx.empty(1, "i2")).min) == (2**-23, 2**-7, -(2**15))
    assert xp.can_cast(gw.i8, gw.i16) and not xp.can_cast(gw.i8, gw.u64) and xp.isdtype(gw.u8, ("bool", "integral"))


def test_asarray_shares_or_copies_as_it_is_told():
    host = np.zeros(3, np.float32)
    with gw.DeviceContext("cpu"):
        shared, copied = xp.asarray(host), xp.asarray(host, copy=True)
        host[0] = 1
        assert (shared[0], copied[0], xp.from_dlpack(host)[0]) == (1, 0, 1) and xp.asarray(copied) is copied
        assert copied.to_device("check").device.kind == "check" and copied.astype("f4", copy=False) is copied
        assert xp.asarray([copied, shared]).tolist() == [[0, 0, 0], [1, 0, 0]]
        with pytest.raises(ValueError, match="must copy"):
            xp.asarray(host, dtype=xp.float64, copy=False)


def test_a_tensor_stands_in_for_numbers_and_lists(ctx):
    x = ctx.tensor([[1 + 2j, 3], [5, 7j]], "c8")
    x.imag[0] = 9
    assert x.tolist() == [[1 + 9j, 3 + 9j], [5, 7j]] and (x.item(2), x.item(1, 1), x.nbytes) == (5, 7j, 32)
    assert 5 in x and 6 not in x and f"{x.real.max():.1f}" == "5.0" and xp.asarray(np.float32(2)).dtype is gw.f32
    assert [10, 20][ctx.tensor(1)] == 20 and x.reshape(2, 1, 2, order="F").numpy().tolist()[1] == [[5, 7j]]


@on("check")
def test_composed_ops_fuse_and_indexing_is_recorded(ctx):
    def standardised(x):
        return (x - x.mean(-1, keepdims=True)) / ops.std(x, -1, keepdims=True)

    def step(table, ids, totals):
        rows = ops.concat([table[ids], ops.tril(table)[:3]], axis=1) * 2
        ops.scatter_add(totals, ids, rows)
        table[ids] = rows[:, 1:5]
        table[table > 20] = 0
        return ops.topk(rows, 2)[0] + ops.arange(2, dtype="f4"), table[table > 9]

    data = np.arange(16, dtype=np.float32).reshape(4, 4)
    assert [node.op for node in gw.graph(standardised).trace(ctx.tensor(data)).nodes] == ["fused"]
    fast = gw.graph(step)
    for ids in ([3, 0, 3], [1, -1, 2]):
        given = [[ctx.tensor(data), ctx.tensor(ids), ctx.zeros((4, 8))] for _ in range(2)]
        for found, expected in zip([*fast(*given[0]), *given[0]], [*step(*given[1]), *given[1]], strict=True):
            np.testing.assert_array_equal(found.numpy(), expected.numpy())


def test_an_override_serves_the_namespace_methods_and_subscripts():
    @gw.implement("gridwork.take", name="tests.take", approximate=True)
    def take(a, indices, axis=None):
        return "taken"

    @gw.implement("gridwork.meshgrid", name="tests.meshgrid", approximate=True)
    def meshgrid(*xi):
        return len(xi)

    x = gw.DeviceContext("cpu").zeros(3)
    with ops.use({"gridwork.take": "tests.take", "gridwork.meshgrid": "tests.meshgrid"}):
        assert xp.take(x, x) == x.take([0]) == x[[0]] == "taken" and xp.meshgrid(x, x) == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x[x], IndexError, "integers or bools, not f32"),
        (lambda x: x[[True] * 3], IndexError, r"mask of shape \(3,\) cannot index axes of shape \(2,\)"),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, "do not broadcast"),
        (lambda x: x[[0], [0], [0]], IndexError, "Too many"),
        (lambda x: x[:0][[0]], IndexError, "no elements"),
        (lambda x: x.__setitem__([0], x), ValueError, r"\(2, 3\) cannot be broadcast"),
        (lambda x: ops.broadcast_to(x[0], (2, 3)).__setitem__([0], 1), gw.LaunchError, "is broadcast"),
        (lambda x: ops.scatter_add(x.view("i4"), [0], 0.5), TypeError, "cannot be stored"),
        (lambda x: ops.concat([x, x.T]), ValueError, "cannot be joined along axis 0"),
        (lambda x: ops.stack([x, x[0, 0]]), ValueError, "needs one shape"),
        (lambda x: ops.reshape(x.T, 6, copy=False), ValueError, "would need a copy"),
        (lambda x: ops.repeat(x, -1), ValueError, "negative"),
        (lambda x: ops.topk(x, 4), ValueError, "cannot take 4"),
        (lambda x: ops.arange(0, 1, 0), ValueError, "steps of 0"),
        (lambda x: ops.arange(300, dtype="u1"), OverflowError, "299"),
        (lambda x: x.squeeze(0), ValueError, "is not 1"),
        (lambda x: x.astype("i4", casting="safe"), TypeError, "'safe'"),
        (lambda x: xp.cumulative_sum(x), ValueError, "needs an `axis`"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(gw.DeviceContext("cpu").zeros((2, 3)))
