"""What a graph does not do again, and what it does not keep."""

import collections
import concurrent.futures
import dataclasses
import gc
import math
import os
import types
import weakref

import numpy as np
import pytest
from processes import run_script

import gridwork as gw
from gridwork import ops
from gridwork.graphs import calling, lazy, running
from gridwork.jit import compiler

pytestmark = pytest.mark.no_ptxas


@pytest.fixture
def counts(monkeypatch):
    """Of the calls that ran the function's Python, the kernels compiled, and the fused and other steps that ran."""
    found, call, step = collections.Counter(), calling.GraphFunction._call_lazily, running.Schedule._step

    def counted_step(schedule, node, *rest):
        found[node.op] += node.op not in ("view", "item")
        return step(schedule, node, *rest)

    monkeypatch.setattr(calling.GraphFunction, "_call_lazily", lambda *given: found.update(["python"]) or call(*given))
    monkeypatch.setattr(running.Schedule, "_step", counted_step)
    monkeypatch.setattr(compiler, "observers", [lambda *_: found.update(["compiled"])])
    return found


@pytest.fixture
def cpu():
    with gw.DeviceContext("cpu") as context:
        yield context


@gw.kernel
def bump(x, by):
    x[0] += by


@dataclasses.dataclass
class Options:
    rate: float
    is_on: bool = True


class Model:
    def __init__(self, ctx):
        self.weights, self.rate, self.steps, self.log = ctx.full(2, 2.0), 0.5, 0, []
        self.noise = np.random.default_rng(0)

    def forward(self, x, rate):
        return x * rate + self.weights

    def scheduled(self, x, rate):
        self.steps += 1
        self.log.append({"step": self.steps, "rate": rate})
        self.weights = x * (self.rate / math.sqrt(self.steps)) + self.weights


def calls_of(ctx):
    """Each with whether its Python must run, for a new rate."""
    model, weights, host = Model(ctx), {"w": ctx.zeros(2)}, np.ones(2, np.float32)

    def in_a_dict(x, rate, state):
        state["w"] += x * rate
        return state

    def with_a_launch(x, rate):
        bump[1, 1](y := x * rate + x, rate)
        return y

    with_options = gw.graph(lambda x, how: x * how.rate + x if how.is_on else x)
    with_a_dict, with_an_attribute = gw.graph(in_a_dict), gw.graph(lambda x: x * model.rate + x)
    yield gw.graph(model.forward), False
    yield gw.graph(lambda x, rate: x * (1 - 0.9**rate if rate > 0 else 0.0) + x), False
    yield (lambda x, rate: with_options(x, Options(rate))), False
    yield (lambda x, rate: with_a_dict(x, rate, weights)), False
    yield gw.graph(with_a_launch), False
    yield gw.graph(model.scheduled), True
    yield (lambda x, rate: setattr(model, "rate", rate) or with_an_attribute(x)), True
    yield gw.graph(lambda x, rate: x * model.noise.random() + host), True
    yield gw.graph(lambda x, rate: x * rate + 2 * host), True


def test_changing_numbers_and_state_stay_one_kernel_and_compile_nothing(cpu, counts, monkeypatch):
    monkeypatch.setenv("GRIDWORK_LAUNCHER", "python")  # A plan would run no steps in Python.
    monkeypatch.setattr(lazy.LazyRecorder, "was_worth_it", lambda recorder: True)  # As on large tensors.
    x = cpu.full(2, 1.0)
    for place, (step, runs_python) in enumerate(calls_of(cpu)):
        for rate in (0.5, 0.25, 0.125):
            step(x, rate)
        counts.clear()
        for call in range(80):
            step(x, 1 / (call + 9))
        del counts["launch"]
        assert +counts == +collections.Counter(fused=80, python=80 * runs_python), place


def test_small_steps_with_effects_soon_run_eagerly_and_large_ones_stay_fused(cpu, counts):
    for size, calls, recorded in ((2, 200, range(1, 10)), (1 << 20, 12, [12])):
        model, x = Model(cpu), cpu.full(size, 1.0)
        model.weights, step = cpu.zeros(size), gw.graph(model.scheduled)
        counts.clear()
        for _ in range(calls):
            step(x, 1.0)
        assert counts["python"] in recorded and model.steps == calls
        assert np.isclose(model.weights[0], sum(0.5 / math.sqrt(n) for n in range(1, calls + 1)))


def test_a_pure_function_is_not_run_again_for_other_objects_of_the_same_kind(cpu, counts):
    step = gw.graph(lambda model, x, table: ops.map(math.sqrt, model.forward(x, model.rate)) + table["bias"])
    for call in range(4):
        model = Model(cpu)
        model.steps, model.weights = call, cpu.full(2, call**2)
        assert step(model, cpu.zeros(2), {"bias": np.float32([1, 2])}).numpy().tolist() == [call + 1, call + 2]
    assert counts["python"] == 1


def test_what_a_call_used_is_let_go(cpu):
    box = types.SimpleNamespace()
    pure, stateful = gw.graph(Model.forward), gw.graph(Model.scheduled)
    capturing = gw.graph(lambda model, x, rate: x * rate + box.weights)
    gc.disable()
    try:
        for step in (pure, stateful, capturing):
            for rate in (1.0, 2.0, 3.0):
                model, x, box.weights = Model(cpu), np.ones(2, np.float32), cpu.zeros(2)
                result = step(model, x, rate)
                used = [
                    weakref.ref(item) for item in (model, x, model.weights._storage.owner, box.weights._storage.owner)
                ]
                used += [] if result is None else [weakref.ref(result._storage.owner)]
                model = x = result = box.weights = None
                assert [item() for item in used] == [None] * len(used)
    finally:
        gc.enable()


def test_memory_does_not_grow_with_new_shapes_and_settings(cpu):
    step, x = gw.graph(lambda x, name, count: x[:count] * 2 + 1), cpu.zeros(3000)

    def objects_after(calls):
        for call in calls:
            step(x[: 1000 + call], str(call // 100), 2 + call % 100)
        gc.collect()
        kinds = collections.Counter(map(type, gc.get_objects()))
        return sum(count for kind, count in kinds.items() if "gridwork.graphs" in str(kind) or kind is gw.Tensor)

    before = objects_after(range(900))
    assert objects_after(range(900, 1200)) < before + 300


def test_threads_share_a_graph(cpu):
    pure, stateful = gw.graph(Model.forward), gw.graph(Model.scheduled)

    def work(number):
        model, x = Model(cpu), cpu.full(2 + number, 1.0)[:2]
        found = [pure(model, x, float(number + call))[0] for call in range(60)]
        for _ in range(4):
            stateful(model, x, 0.0)
        return found, model.weights[0]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for number, (found, weight) in enumerate(pool.map(work, range(4))):
            assert found == [number + call + 2 for call in range(60)]
            assert weight == pytest.approx(2 + sum(0.5 / math.sqrt(step) for step in (1, 2, 3, 4)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_is_in_the_graph(tmp_path):
    """That thread waits in the function, with a step pending, and then in a transform."""
    script = """
        import os, signal, threading, types, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        parent, box, x = os.getpid(), types.SimpleNamespace(), gw.DeviceContext("cpu").zeros(1)
        (arrived, arrive), (released, release) = os.pipe(), os.pipe()

        def wait(given):
            if os.getpid() == parent:
                os.write(arrive, b"."), os.read(released, 1)
            return given

        @gw.graph(transforms=[wait])
        def step(x):
            box.kept = x + 1
            return wait(x + 2)

        (thread := threading.Thread(target=step, args=(x,))).start()
        for is_pending in (True, False):
            os.read(arrived, 1)
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(int((box.kept[0] if is_pending else 1) + step(x)[0]))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os.write(release, b".")
        thread.join()
    """
    assert run_script(tmp_path, script).stdout.split() == ["3", "3"]


@gw.kernel
def swing(x, v, rate):
    for i in gw.grid.range(len(x)):
        v[i] -= rate * math.sin(x[i])
        x[i] += rate * v[i]


@pytest.mark.parametrize("device", [device.id for device in gw.devices() if device.kind != "opencl"])
def test_a_training_step_is_repeated_as_launches(device, counts):
    ctx = gw.DeviceContext(device)
    goals = [ctx.full(70, 0.5)]

    def loss(speed, rate):
        x, v = ctx.zeros(speed.shape), speed.copy()
        for _ in range(3):
            swing[1, 32](x, v, rate)
        return ((x[1:] - goals[0][1:]) ** 2).sum()

    def train(speed, rate):
        value, gradient = gw.value_and_grad(loss)(speed, rate)
        speed -= 0.1 * gradient
        return {"loss": value, "last": gradient[-2:], "speed": speed}

    fast, found, expected = gw.graph(train), [], []
    for function, results in ((fast, found), (train, expected)):
        speed = ctx.full(70, 0.25)
        for step, rate in enumerate([0.5] * 6 + [0.25] * 2 + [0.5] * 2):
            goals[0], speed = ctx.full(70, float(step)), speed.copy()
            results.append(function(speed, rate))
    for ours, theirs in zip(found, expected, strict=True):
        for name in theirs:
            np.testing.assert_allclose(ours[name].numpy(), theirs[name].numpy(), rtol=1e-5)
    assert counts["python"] == 3  # The first call, and one for each rate.


@pytest.mark.parametrize(
    "read",
    [lambda x: x[0], lambda x: x.numpy()[0], lambda x: np.asarray(x)[0], lambda x: len(ops.nonzero(x > 2)[0])],
)
def test_a_call_that_reads_values_is_never_repeated(cpu, read):
    def function(x):
        return gw.grad(lambda y: (y * y).sum())(x) * float(read(x))

    fast = gw.graph(function)
    for value in (1.0, 1.0, 1.0, 3.0, 5.0):
        assert fast(x := cpu.full(2, value)).numpy().tolist() == function(x).numpy().tolist()
