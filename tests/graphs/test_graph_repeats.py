"""A call that is repeated as its launches sees each change to what only its kernels read."""

import dataclasses

import numpy as np
import pytest

import gridwork as gw
from gridwork.graphs import calling
from gridwork.spatial import HashGrid

pytestmark = pytest.mark.no_ptxas


class Part:
    __slots__ = ("factor",)


@dataclasses.dataclass
class Settings:
    shift: float = 0.0


class Scene:
    """Its function names none of what its kernels read."""

    lift = 0.0

    def __init__(self, ctx, with_default):
        self.ctx, self.rate, self.is_on, self.part, self.weights = ctx, 2.0, True, Part(), ctx.full(4, 1.0)
        self.part.factor, self.settings, self.captured = 1.0, Settings(), (captured := Settings())

        def apply(scene, x, out, shift):
            for i in gw.grid.range(4):
                product = x[i] * x[i] * scene.double_rate * scene.part.factor * scene.weights[i]
                out[i] = (product if scene.is_on else x[i]) * (1 + scene.lift + shift + captured.shift)

        self.helper = apply
        if with_default:
            self.kernel = gw.kernel(lambda scene, x, out, given=self.settings: apply(scene, x, out, given.shift))
        else:
            self.kernel = gw.kernel(lambda scene, x, out: apply(scene, x, out, 0.0))

    @property
    def double_rate(self):
        return 2 * self.rate


def replace_code(scene):
    def apply(scene, x, out, shift):
        for i in gw.grid.range(4):
            out[i] = x[i] * 7 + captured.shift

    captured = scene.captured
    scene.helper.__code__ = apply.__code__


CHANGES = {
    "a number": lambda scene: setattr(scene, "rate", 3.0),
    "a flag": lambda scene: setattr(scene, "is_on", False),
    "a slot of a part": lambda scene: setattr(scene.part, "factor", 5.0),
    "an array": lambda scene: setattr(scene, "weights", scene.ctx.full(4, 6.0)),
    "one that hides its class's": lambda scene: setattr(scene, "lift", 1.0),
    "a default": lambda scene: setattr(scene.settings, "shift", 1.0),
    "a closure's": lambda scene: setattr(scene.captured, "shift", 1.0),
    "a helper's code": replace_code,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("wrap", [lambda function: function, gw.grad], ids=["plain", "gradient"])
def test_a_change_is_seen(wrap, change, monkeypatch):
    def total(x):
        kernel[1, 4](scene, x, out := ctx.empty(4))
        return out.sum()

    runs, call = [], calling.GraphFunction._call_lazily
    monkeypatch.setattr(calling.GraphFunction, "_call_lazily", lambda *given: runs.append(1) or call(*given))
    with gw.DeviceContext("cpu") as ctx:
        scene, x, function = Scene(ctx, change == "a default"), ctx.full(4, 1.5), wrap(total)
        kernel, fast = scene.kernel, gw.graph(function)
        before = [fast(x).numpy().tolist() for _ in range(6)]
        assert before == [function(x).numpy().tolist()] * 6
        fast(x)
        assert len(runs) <= 4 or change == "a default"
        CHANGES[change](scene)
        after = [fast(x).numpy().tolist() for _ in range(6)]
        assert after == [function(x).numpy().tolist()] * 6 != before


def pullback(scaled):
    _, pull = gw.vjp(gw.with_gradient(lambda g, out, x: (scaled(g),))(lambda x: x * x), np.ones(4, np.float32))
    return lambda x: pull(x)[0]


WRAPPERS = {
    "grad": lambda scaled: gw.grad(lambda x: scaled(x).sum()),
    "checkpoint": gw.checkpoint,
    "with_gradient": gw.with_gradient(lambda g, out, x: (g,)),
    "its backward": lambda scaled: gw.grad(gw.with_gradient(lambda g, out, x: (scaled(x),))(lambda x: x.sum())),
    "vjp": pullback,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_function_is_watched_through_its_wrapper(wrapper):
    with gw.DeviceContext("cpu") as ctx:
        scale = 2.0
        fast, found = gw.graph(WRAPPERS[wrapper](lambda x: x * scale)), []
        for scale in (expected := [2.0] * 6 + [3.0] * 2):
            found.append(fast(ctx.full(4, 1.0)).numpy()[0])
        assert found == expected


@pytest.mark.parametrize("builds_inside", [False, True])
def test_a_grid_that_is_built_again(builds_inside):
    @gw.kernel
    def count(grid, points, weights, out):
        for i in gw.grid.range(len(points)):
            for j in grid.near(points[i], 1.0):
                out[i] += weights[j]

    def total(weights):
        if builds_inside:
            grid.rebuild(points)
        count[1, 32](grid, points, weights, out := ctx.zeros(3))
        return out.sum()

    with gw.DeviceContext("cpu") as ctx:
        points, found = ctx.tensor(np.float32([[0, 0, 0], [5, 0, 0], [9, 0, 0]])), []
        grid, fast = HashGrid(points, 1.0), gw.graph(gw.grad(total))
        for x in [5] * 5 + [0.5] * 2:
            points[1, 0] = x
            builds_inside or grid.rebuild(points)
            found.append(fast(ctx.full(3, 1.0)).numpy().sum())
        assert found == [3] * 5 + [5] * 2
