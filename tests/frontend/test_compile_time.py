"""What is known while compiling, what happens when it changes, and the limits."""

import dataclasses
import math
import types
import warnings

import numpy as np
import pytest
from helpers import on_device
from invalid_programs import load

import gridwork as gw
from gridwork.frontend.evaluate.expressions import Expressions

SCALE = 2
WEIGHTS = [1, [2, 3]]
TABLE = {"bias": 0}
SETTINGS = types.SimpleNamespace(offset=0, spare=0)


def activation(x):
    return x


@dataclasses.dataclass
class Model:
    gain: int = 1
    SHIFT = 0

    def apply(self, x):
        return x * self.gain + self.SHIFT


MODEL = Model()


def result_of(kernel, *args, size=1):
    out = np.zeros(size, np.int64)
    kernel[1, 1](out, *args)
    return out.tolist() if size > 1 else out.item()


def test_static_parameters_drop_branches_and_compile_once_each(ctx):
    @gw.kernel
    def choose(out, n: gw.Static[int], name, extra=None):
        if name == "sum" and extra is None:
            out[0] = sum([k for k in range(n)])
        else:
            out[0] = extra[0] + len(gw.local(gw.f32, n))

    calls = [(4, "sum"), (5, "sum"), (4, "sum"), (4, "other", np.array([10]))]
    assert [result_of(choose, *call) for call in calls] == [6, 10, 6, 14]
    assert len(choose.specializations) == 3


def test_static_specialises_on_sizes_and_scalars(ctx):
    @gw.kernel
    def spread(out, x, scale, flag):
        rows, columns = gw.static(x.shape)
        items = [x[i, j] for i in range(rows) for j in range(columns)]
        out[0] = items[-1] * gw.comptime(rows * columns) if gw.static(flag) else gw.static(scale)

    x = np.arange(6).reshape(2, 3)
    calls = [(x, 2.0, True), (x + 1, 9.0, True), (x[:1], 2.0, True), (x, 7.0, False), (x, 8.0, False)]
    assert [result_of(spread, *call) for call in calls] == [30, 36, 6, 7, 8]
    assert len(spread.specializations) == 4


def test_unrolling(ctx):
    holder = types.SimpleNamespace(f0=1, f1=20)

    def total(n):
        result = 0
        for k in gw.unroll(range(2)):
            result += getattr(holder, f"f{k}") * (abs, lambda x: -x)[k](n)
        for place, k in enumerate(gw.unroll(range(1, 3 * n, 3), by=4)):
            if k > 25:
                break
            result += k * place
        return result

    expected = [-19 * n + sum((1 + 3 * p) * p for p in range(min(n, 9))) for n in range(12)]
    assert on_device(total, range(12)).tolist() == expected


@pytest.mark.no_ptxas
def test_comptime_runs_python_once(ctx):
    calls = []

    def window(length):
        calls.append(length)
        return np.hanning(length)

    def smooth(n):
        total = 0
        for i in range(n):
            total += gw.comptime(window(SCALE + 3))[i] * gw.comptime(math.comb(4, SCALE))
        return total

    np.testing.assert_allclose(on_device(smooth, [2, 5], dtype=np.float64), [3, 12])
    assert calls == [5]


def test_the_target_is_known():
    @gw.kernel
    def which(out):
        gw.static_assert((gw.target.kind, gw.target.arch) == ("cuda", "sm_89"), f"this is {gw.target.arch}")

    which.compile(np.zeros(1), target="cuda:sm_89")
    with pytest.raises(gw.CompileError, match="this is sm_75"):
        which.compile(np.zeros(1), target="cuda:sm_75")


@pytest.mark.no_ptxas
@pytest.mark.filterwarnings("ignore:.*compiled again")
def test_a_change_takes_effect_at_the_next_launch(ctx, monkeypatch):
    extra = 0

    def formula():
        total = MODEL.apply(activation(SCALE)) + WEIGHTS[1][0] + TABLE["bias"] + getattr(SETTINGS, "late", 0)
        return total + gw.comptime(SETTINGS.offset) + extra + abs(-1)

    @gw.kernel
    def compute(out):
        out[0] = formula()

    def set_extra():
        nonlocal extra
        extra = 50

    monkeypatch.setitem(globals(), "WEIGHTS", [1, [2, 3]])
    changes = [
        lambda: monkeypatch.setitem(globals(), "SCALE", 3),
        lambda: monkeypatch.setitem(globals(), "activation", lambda x: x * x),
        lambda: monkeypatch.setattr(activation, "__code__", (lambda x: x * x * x).__code__),
        lambda: WEIGHTS[1].reverse(),
        lambda: monkeypatch.setitem(TABLE, "bias", 7),
        lambda: monkeypatch.setattr(MODEL, "gain", 2),
        lambda: monkeypatch.setattr(Model, "SHIFT", 100),
        lambda: monkeypatch.setattr(Model, "apply", lambda self, x: -x),
        lambda: monkeypatch.setattr(SETTINGS, "offset", 1000),
        lambda: monkeypatch.setattr(SETTINGS, "late", 5, raising=False),
        lambda: monkeypatch.setitem(globals(), "abs", lambda x: 9),
        set_extra,
    ]
    seen = [result_of(compute)]
    for change in changes:
        change()
        seen.append(result_of(compute))
        assert seen[-1] == formula() != seen[-2]

    monkeypatch.setattr(SETTINGS, "spare", 1)
    monkeypatch.setitem(globals(), "WEIGHTS", WEIGHTS)
    result_of(compute)
    assert len(compute.specializations) == len(seen)


@pytest.mark.no_ptxas
def test_the_eighth_recompile_warns(monkeypatch):
    @gw.kernel
    def scaled(out):
        out[0] = SCALE

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for value in range(8):
            monkeypatch.setitem(globals(), "SCALE", value)
            assert result_of(scaled) == value
    monkeypatch.setitem(globals(), "SCALE", 8)
    with pytest.warns(RuntimeWarning, match="`SCALE`.*argument"):
        assert result_of(scaled) == 8


def test_a_constant_is_captured(ctx):
    primes = gw.constant(np.array([2, 3, 5, 7]))
    assert on_device(lambda i: primes[i] * len(primes), [3, 0]).tolist() == [28, 8]


@pytest.mark.no_ptxas
def test_calls_can_nest_100_deep():
    def down(x, n):
        for _ in (0,):
            if n > 1:
                return down(x, n - 1) + 1
        return math.sqrt(x)

    @gw.kernel
    def descend(out, x, n: gw.Static[int]):
        out[0] = down(x, n)

    assert result_of(descend, 4.0, 100) == 101
    with pytest.raises(gw.CompileError, match="100 deep"):
        result_of(descend, 4.0, 101)


def test_recursion_that_forks_for_ever_is_refused():
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    with pytest.raises(gw.CompileError, match="comptime"):
        on_device(lambda x: fibonacci(60), [0])


def evaluations(monkeypatch, body):
    """How many pieces of syntax the frontend evaluates for a kernel."""
    count, evaluate = [0], Expressions.evaluate

    def counting(self, node):
        count[0] += 1
        return evaluate(self, node)

    text = "import dataclasses\n@dataclasses.dataclass\nclass Sum:\n value: float\ndef kernel(x, n):\n" + body
    with monkeypatch.context() as patch:
        patch.setattr(Expressions, "evaluate", counting)
        gw.kernel(load(text)["kernel"], checked=False).compile(np.zeros(1, np.float32), 3, target="cuda:sm_80")
    return count[0]


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("s{k} = 0; i{k} = 0\nwhile i{k} < n:", " i{k} += 1; s{k} += s{inner}"),
        ("a{k} = Sum(0)\nfor i in range(n):", " a{k}.value += s{inner}\ns{k} = a{k}.value"),
        ("a{k} = Sum(0)\nfor i in range(n):", " a{k} = Sum(a{k}.value + s{inner})\ns{k} = a{k}.value"),
        ("a{k} = [0]\nfor i{k} in range(n):", " a{k}[0] += s{inner}\ns{k} = a{k}[0] + i{k}"),
    ],
)
def test_compiling_is_not_exponential_in_the_nesting_of_loops(monkeypatch, opening, closing):
    def nest(depth):
        body = f"s{depth} = x[0]"
        for k in reversed(range(depth)):
            body = "\n".join([opening, " " + body.replace("\n", "\n "), closing]).format(k=k, inner=k + 1)
        return " " + body.replace("\n", "\n ") + "\n x[0] = s0"

    assert evaluations(monkeypatch, nest(10)) < 8 * evaluations(monkeypatch, nest(5))


@pytest.mark.no_ptxas
def test_long_chains(ctx):
    arms = "".join(f" elif x == {k}:\n  y = {k * k}\n" for k in range(1, 100))
    cases = "".join(f"  case {k}:\n   y += {k}\n" for k in range(40))
    terms, options = " + ".join(["x"] * 900), " or ".join(f"x == {2 * k}" for k in range(200))
    text = (
        f"def f(x):\n if x < 1:\n  y = 0\n{arms} else:\n  y = -1\n match x:\n{cases} return y + {terms} + ({options})"
    )
    function, inputs = load(text)["f"], [0, 7, 50, 99, 100]
    assert on_device(function, inputs).tolist() == list(map(function, inputs))


def test_long_loops_over_a_local_array_unroll_only_if_that_frees_it_from_memory():
    @gw.kernel
    def tally(x, out, by_data: gw.Static[bool]):
        counts = gw.local(gw.i32, 100)
        for place in range(100):
            counts[place] = x[place]
        counts[x[0] % 100 if by_data else 7] += 1
        for place in range(100):
            out[place] = counts[place]

    x = np.zeros(100, np.int32)
    unrolled, looped = (tally.compile(x, x, by_data, target="cuda:sm_89").code for by_data in (False, True))
    assert ".local" not in unrolled and looped.count("st.local") < 30
