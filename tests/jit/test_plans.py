"""An op's plan gives what its Python gives, for any arguments that have its key."""

import concurrent.futures
import gc
import operator
import re
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from processes import finish, start

import gridwork as gw
from gridwork import ops
from gridwork.jit.launch import launchers, plans, python, tables
from gridwork.runtime import pool

pytestmark = [pytest.mark.no_ptxas, pytest.mark.no_check("it has no plans")]
SCALE = 2


def learn(call):
    for _ in range(launchers.FIRST_WAIT + 2):
        call()


@pytest.fixture
def prepared(monkeypatch):
    """The launches that Python has worked out."""
    found, prepare = [], python.Launchable._prepare
    monkeypatch.setattr(python.Launchable, "_prepare", lambda *given: found.append(given[0]) or prepare(*given))
    return found


def numbers(ctx, *shape, dtype=np.float32):
    return ctx.tensor(np.random.default_rng(len(shape)).integers(1, 9, shape).astype(dtype))


def test_the_ops_tests_pass_through_plans():
    file = Path(__file__).parents[1] / "ops" / "test_host_numbers.py"
    variables = {"GRIDWORK_TEST_DEVICES": gw.devices()[0].id, "GRIDWORK_TEST_PTXAS": "0", "PYTEST_ADDOPTS": None}
    text = finish(
        start("-m", "pytest", "-q", file, "-p", "always_planned", "-p", "no:cacheprovider", **variables)
    ).stdout
    assert int(re.search(r"replayed=(\d+)", text)[1]) > 20


def with_rows_stored(xp, a, b):
    result = a.copy()
    result[xp.argmax(b, 1) % 6] = b  # Some rows repeat.
    return result


def with_mask_stored(a, b):
    result = a.copy()
    result[b > 4] = -1
    return result


CALLS = {
    "concat": (lambda a, b: ops.concat([a, b, a], 1), lambda a, b: np.concatenate([a, b, a], 1)),
    "stack": (lambda a, b: ops.stack((a, b), -1), lambda a, b: np.stack((a, b), -1)),
    "rows": (lambda a, b: a[ops.argmax(b, 0)], lambda a, b: a[b.argmax(0)]),
    "stored rows": (lambda a, b: with_rows_stored(ops, a, b), lambda a, b: with_rows_stored(np, a, b)),
    "pairs": (lambda a, b: a[ops.argmax(b, 0), ops.argmin(b, 0)], lambda a, b: a[b.argmax(0), b.argmin(0)]),
    "stored by a mask": (with_mask_stored,) * 2,
    "meshgrid": (lambda a, b: ops.meshgrid(a[0], b[:, 0])[1], lambda a, b: np.meshgrid(a[0], b[:, 0])[1]),
    "repeat": (lambda a, b: a.repeat(2, 1),) * 2,
    "eye": (lambda a, b: ops.eye(6, 8, 1, "f4", device=a.ctx) * a, lambda a, b: np.eye(6, 8, 1) * a),
    "add": (lambda a, b: a + b,) * 2,
    "ufunc": (np.maximum,) * 2,
    "sum": (lambda a, b: a.sum(1),) * 2,
    "matmul": (lambda a, b: a @ b.T,) * 2,
    "cumsum": (lambda a, b: ops.cumsum(a, 0), lambda a, b: a.cumsum(0)),
    "copy": (lambda a, b: a.T.copy().copy(),) * 2,
    "graph": (gw.graph(lambda a, b: (a * b + 1).max(1) - 2), lambda a, b: (a * b + 1).max(1) - 2),
}


@pytest.mark.parametrize("step", [3, -0.5])
def test_a_new_range_needs_no_python(ctx, prepared, step):
    learn(lambda: ops.arange(60, 60 + 9 * step, step, device=ctx))
    prepared.clear()
    for first, count in ((17, 18), (40, 6), (20, 33)):
        limits = first, first + count * step, 2 * step
        assert ops.arange(*limits, device=ctx).numpy().tolist() == np.arange(*limits).tolist()
    assert not prepared


def test_a_new_count_of_true_elements_needs_no_python(ctx, prepared):
    def results(xp, x, limit):
        return [x[x > limit], *xp.nonzero(x > limit), *xp.unique(xp.maximum(x, limit), True, True, True)]

    x = numbers(ctx, 6, 8, dtype=np.int32)
    learn(lambda: results(ops, x, 4))
    prepared.clear()
    for limit in (1, 3, 6):
        found, expected = results(ops, x, limit), results(np, x.numpy(), limit)
        assert [item.tolist() for item in found] == [item.tolist() for item in expected]
    assert not prepared


@pytest.mark.parametrize("dtype", ["f4", "f2", "i1", "?"])
def test_a_fill_value_is_in_no_key(ctx, prepared, dtype):
    x = numbers(ctx, 5, dtype=dtype)

    def results(xp, x, value, **place):
        return xp.full(5, value, dtype, **place), xp.full_like(x, value), xp.full((), value, **place)

    learn(lambda: [results(ops, x, value, device=ctx) for value in (0, 1, -1, 0.5)])
    prepared.clear()
    for value in (0, 7, -100, 2.75, -0.0):
        found, expected = results(ops, x, value, device=ctx), results(np, x.numpy(), value)
        assert [item.tolist() for item in found] == [item.tolist() for item in expected]
    assert not prepared
    for value in (200, 200.5) if dtype == "i1" else ():
        with pytest.raises(OverflowError):
            ops.full_like(x, value)


def test_a_new_array_is_on_the_context_that_is_named(ctx):
    other, host = gw.DeviceContext(ctx.device), np.ones(3, np.float32)
    for _ in range(launchers.FIRST_WAIT + 3):
        for device, expected in ((other, other), (ctx, ctx), (None, ctx), (ctx.device, ctx)):
            assert ops.zeros(3, device=device).ctx is expected
        assert ops.asarray(host, device=other).ctx is other
        with other:
            assert ops.zeros(3).ctx is other
            assert (ops.asarray(host, device=other)._storage.owner is host) == (ctx.device.kind == "cpu")


VIEWS = {
    "reshape": lambda xp, x: xp.reshape(x, (2, -1)),
    "flip": lambda xp, x: xp.flip(x, (1,)),
    "diagonal": lambda xp, x: xp.diagonal(x, 1),
    "imag": lambda xp, x: xp.imag(x),
    "unstack": lambda xp, x: xp.unstack(x)[2],
    "broadcast": lambda xp, x: xp.broadcast_arrays(x, x[1])[1],
}


@pytest.mark.parametrize("is_own", [True, False])
@pytest.mark.parametrize("name", VIEWS)
def test_a_planned_view_is_of_the_array_that_is_given(ctx, monkeypatch, name, is_own):
    view, host = VIEWS[name], (np.arange(72) * (1 - 2j)).astype(np.complex64).reshape(3, 4, 6)
    first, x = (ctx.tensor(host) if is_own else host.copy() for _ in range(2))
    learn(lambda: view(ops, first[0]))
    with monkeypatch.context() as patch:
        patch.setattr(plans.Plans, "miss", None)
        found = view(ops, x[2])
    x[...] = host = host * 3
    del x
    assert found.tolist() == view(np, host[2]).tolist()


def test_a_tensors_own_views_are_planned_and_still_checked(ctx, monkeypatch):
    def views(x):
        return [x.reshape(4, -1), x.swapaxes(0, 2), x.squeeze(), x.transpose((2, 0, 1))]

    x = numbers(ctx, 2, 6, 1, 8)
    for _ in range(plans.ViewPlans._WAIT + 2):
        views(x[0])
    for shape in ((4.0, -1), (5, -1)):
        with pytest.raises((TypeError, ValueError)):
            x[0].reshape(*shape)
    expected = [item.tolist() for item in views(x.numpy()[1])]
    monkeypatch.setattr(plans.Plans, "miss", None)
    found = views(x[1])
    monkeypatch.undo()
    assert [item.tolist() for item in found] == expected and all(item._storage is x._storage for item in found)


def test_a_list_is_keyed_by_its_items_and_keeps_none(ctx):
    x, y, loop = numbers(ctx, 4), numbers(ctx, 3, dtype=np.int32), []
    loop.append(loop)
    references = sys.getrefcount(y)
    for _ in range(launchers.FIRST_WAIT // 2):
        for items in ([x, y], [y, x], (x, y, y), [y, [1, 2]], [y, [3, 4]]):
            assert ops.concat(items).tolist() == np.concatenate(items).tolist()
        with pytest.raises(gw.LaunchError):
            ops.concat([x, loop])
    assert ops.concat([y] * 600).tolist() == y.tolist() * 600
    del items
    gc.collect()
    assert sys.getrefcount(y) == references


@pytest.mark.parametrize("name", CALLS)
def test_other_arrays_need_no_python(ctx, prepared, name):
    call, reference = CALLS[name]
    x = numbers(ctx, 6, 8)
    y = x.copy() if name == "graph" else x  # A graph can tell, but to an op one array twice is still two arguments.
    learn(lambda: call(x, y))
    both = numbers(ctx, 3, 6, 8)
    prepared.clear()
    results = [call(both[1], both[2]), call(both[2], both[0])]
    assert not prepared
    host = both.numpy()
    assert [result.numpy().tolist() for result in results] == [
        reference(host[i], host[j]).tolist() for i, j in ((1, 2), (2, 0))
    ]


def test_a_new_number_needs_no_new_plan(ctx, prepared):
    x, scaled = numbers(ctx, 8), gw.graph(lambda x, rate: x * (rate / 4) + 1)
    learn(lambda: [(x * rate, scaled(x, rate), x[:0].fill(rate)) for rate in (0.5, 0.25, 0.125)])
    prepared.clear()
    for rate in (2.0, -0.0, 1e30, 7.5):
        assert (x * rate).numpy().tobytes() == (x.numpy() * np.float32(rate)).tobytes()
        assert np.allclose(scaled(x, rate).numpy(), x.numpy() * (rate / 4) + 1)
    assert not prepared


def test_numbers_that_change_the_code_or_the_type(ctx):
    small, real = numbers(ctx, 8, dtype=np.int8), numbers(ctx, 8)
    learn(lambda: (small // 3, small + 3, real**1.5, real * np.float32(2)))
    for divisor in (5, -7, 300, 2**29, 2**40):
        assert (small // divisor).numpy().tolist() == [value // divisor for value in small.numpy().tolist()]
    with pytest.raises(OverflowError):
        small + 200
    for exponent in (2, 1.5, 3.0, 2.5, -1, 0.5):
        assert np.allclose((real**exponent).numpy(), real.numpy() ** exponent)
    for factor in (np.float32(3), np.float32(-2), True, False, 1 + 2j, 3 - 1j):
        assert np.allclose((real * factor).numpy(), real.numpy() * factor)


def test_overlap_and_alignment_are_in_the_key(ctx):
    x, y = numbers(ctx, 40), numbers(ctx, 40)
    learn(lambda: operator.iadd(x[4:20], y[4:20]))
    for first, second in ((4, 4), (4, 8), (8, 4), (5, 21), (4, 20), (4, 8)):
        expected = y.numpy()
        expected[first : first + 16] += expected[second : second + 16]
        operator.iadd(y[first : first + 16], y[second : second + 16])
        assert y.numpy().tolist() == expected.tolist()


def test_results_are_never_shared_and_are_given_back(ctx):
    x = numbers(ctx, 8)
    results = [x * float(count) for count in range(30)]
    assert [result[0] for result in results] == [x[0] * count for count in range(30)]
    owner, references = (
        weakref.ref(results[-1]._storage.owner),
        sys.getrefcount(x),
    )
    learn(lambda: ops.add(x, x, out=results[0]))
    results.clear()
    assert owner() is None and sys.getrefcount(x) == references


def test_a_block_that_the_garbage_collector_gives_back_is_still_whole(ctx):
    cycle = [numbers(ctx, 100)]
    cycle.append(cycle)
    block = weakref.ref(getattr(cycle[0]._storage.owner, "block", ctx))  # Those to garbage are cleared.
    del cycle
    gc.collect()
    assert block() is not None and ctx.full(100, 7.0).numpy().tolist() == [7] * 100


def test_every_size_has_a_block_that_holds_it():
    sizes = pool.new_pool()
    for size in (*range(2000), *(2**k + step for k in range(11, 25) for step in (-1, 0, 1)), pool.LARGEST):
        assert size <= sizes[pool.size_class(size)].size <= max(size * 1.25, 320)


def test_operators_and_ufuncs_obey_overrides(ctx, monkeypatch):
    from gridwork.ops.dispatch import registry

    x, fused = numbers(ctx, 4), gw.graph(lambda x: (x - x) * 2)
    learn(lambda: (x - x, np.subtract(x, x), fused(x)))
    monkeypatch.setitem(registry.implementations, "gridwork.subtract", {})
    gw.implement(ops.subtract, name="tests.sevens", when=lambda x1, x2: x1.size == 4)(
        lambda x1, x2: x1.ctx.full(4, 7.0)
    )
    try:
        for _ in range(3):
            assert [result[0] for result in (x - x, np.subtract(x, x), fused(x), x[:2] - x[:2])] == [7, 7, 14, 0]
            with ops.use({ops.subtract: "reference"}):
                assert (x - x)[0] == 0
    finally:
        monkeypatch.undo()
        registry.forget_choices("gridwork.subtract")


def test_an_override_that_uses_its_own_operator_gets_the_reference(ctx, monkeypatch):
    from gridwork.ops.dispatch import registry

    x, fused = ctx.full(4, 3.0), gw.graph(lambda x: (x - x) * 2)
    monkeypatch.setitem(registry.implementations, "gridwork.subtract", {})
    gw.implement(ops.subtract, name="tests.one_more")(lambda x1, x2: np.subtract(x1 - x2, -1))
    try:
        assert [[(x - x)[0], fused(x)[0]] for _ in range(12)] == [[1, 2]] * 12
    finally:
        monkeypatch.undo()
        registry.forget_choices("gridwork.subtract")


def test_an_operator_keeps_pythons_meaning(ctx):
    flags = ctx.tensor(np.array([True, False]))
    for _ in range(12):
        assert (flags + flags).numpy().tolist() == [2, 0] and ops.add(flags, flags).dtype is gw.bool


def test_a_mapped_function_is_watched(ctx, monkeypatch):
    def scaled(value):
        return value * SCALE + offset

    x, offset = numbers(ctx, 4), 0
    learn(lambda: ops.map(scaled, x))
    monkeypatch.setitem(globals(), "SCALE", 5)
    assert ops.map(scaled, x)[0] == x[0] * 5
    offset = 1
    assert ops.map(scaled, x)[0] == x[0] * 5 + 1


def test_a_fault_is_raised(ctx):
    x = numbers(ctx, 4, dtype=np.int32)
    learn(lambda: x // x)
    with pytest.raises(ZeroDivisionError):
        (x // (x - x)).numpy()
    assert (x // x)[0] == 1


def test_the_current_context_and_the_device_variable(ctx, monkeypatch):
    x = np.ones(4, np.float32)
    with gw.DeviceContext("cpu") as other:
        learn(lambda: ops.add(x, x))
        assert ops.add(x, x).ctx is other
    assert ops.add(x, x).ctx is ctx
    with concurrent.futures.ThreadPoolExecutor(1) as outside:
        outside.submit(learn, lambda: ops.add(x, x)).result()
        monkeypatch.setenv("GRIDWORK_DEVICE", "check")
        assert outside.submit(ops.add, x, x).result().ctx.device.kind == "check"


def test_pytorchs_rules_hold(ctx):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    device = "cuda" if ctx.device.kind == "cuda" else "cpu"
    x, out = torch.ones(4, device=device), torch.zeros(4, device=device)
    for wrap in (lambda array: array, gw.Tensor):
        source, target = wrap(x), wrap(out)
        learn(lambda: ops.add(source, source, out=target))
        versions = x._version, out._version
        assert ops.add(source, source, out=target) is target and out.tolist() == [2] * 4
        assert x._version == versions[0] and out._version > versions[1]
        with pytest.raises(gw.LaunchError, match="no_grad"):
            ops.add(wrap(torch.ones(4, device=device, requires_grad=True)), source, out=target)
    with pytest.raises(gw.LaunchError, match="conjugation"):
        ops.add(torch._neg_view(x), x, out=out)
    x.untyped_storage().resize_(0)
    for array in (x, source):
        with pytest.raises(gw.LaunchError):
            ops.add(array, array, out=out if array is x else target)


def test_threads_share_plans(ctx):
    x = numbers(ctx, 64)

    def work(factor):
        return all(float((x * factor).sum()) == x.numpy().sum() * factor for _ in range(30))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, [1.0, 2.0, 3.0, 4.0]))


def test_a_table_is_bounded(ctx, monkeypatch):
    monkeypatch.setattr(plans, "_MOST_PLANS", 5)
    table = plans.Plans(lambda queue, size: ctx.empty(size), [tables.OPTION] * 2)
    assert [table.call(ctx._queue, size).size for size in range(40)] == list(range(40)) and len(table.plans) == 5
