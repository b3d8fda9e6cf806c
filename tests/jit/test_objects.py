"""Any object as an argument, and kernels that are methods."""

import copy
import gc
import threading
import types

import numpy as np
import pytest

import gridwork as gw
from gridwork.jit import kernel as kernel_module

pytestmark = pytest.mark.no_ptxas


class Wall:
    def __init__(self, height):
        self.height = height

    def bounce(self, x):
        return max(x, self.height)


class Falling:
    gravity = -2.0

    def __init__(self, ctx):
        self.x, self.dt, self.wall = ctx.full(3, 100.0), 1.0, Wall(0.0)
        self.lock, self.log, self.itself = threading.Lock(), [], self

    @property
    def drop(self):
        return self.gravity * self.dt

    @gw.kernel
    def step(self):
        for i in gw.grid.range(len(self.x)):
            self.x[i] = self.wall.bounce(self.x[i] + self.drop)

    def __call__(self, times=1):
        for _ in range(times):
            self.step[1, 32]()
        return self.x.numpy().tolist()


def test_a_method_sees_each_change(ctx, monkeypatch):
    world = Falling(ctx)
    assert world(10) == [80] * 3
    compiled = len(Falling.step.specializations)
    world.dt, world.x = 2.0, ctx.full(2, 50.0)
    assert world(10) == [10] * 2
    world.wall = Wall(8.0)
    assert world() == [8] * 2 and len(Falling.step.specializations) == compiled
    monkeypatch.setattr(Falling, "gravity", 1.0)
    assert world(10) == [28] * 2
    world.gravity = 3.0
    assert world(10) == [88] * 2 and Falling(ctx)() == [101] * 3


def test_an_array_attribute_is_updated_in_place():
    @gw.kernel
    def rise(wall):
        wall.height += 2

    with gw.DeviceContext("check"):
        rise[1, 1](wall := Wall(np.ones(3)))
    assert wall.height.tolist() == [3] * 3


def test_a_method_is_a_helper_too():
    with gw.DeviceContext("check") as ctx:
        gw.kernel(lambda world: world.step())[1, 32](world := Falling(ctx))
        assert world.x[0] == 98


def test_a_graph_sees_each_change():
    with gw.DeviceContext("cpu") as ctx:
        world = Falling(ctx)
        step = gw.graph(lambda: world.step[1, 32]())
        for dt in (1.0, 1.0, 1.0, 1.0, 3.0, 3.0):
            world.dt = dt
            step()
        assert world.x[0] == 80


class Slotted:
    __slots__ = ("scale", "unset")


class Settings:
    def __init__(self, **values):
        self.values = values

    def __getattr__(self, name):
        try:
            return vars(self)["values"][name]
        except KeyError:
            raise AttributeError(name) from None


class Finalised:
    ended = []  # noqa: RUF012

    def __del__(self):
        self.ended.append(id(self))


def test_kinds_of_object():
    read = gw.kernel(lambda out, given: out.fill(given.scale + getattr(given, "shift", 0)))
    out, settings = np.zeros(1, np.float32), Settings()
    with gw.DeviceContext("cpu"):
        for given in (types.SimpleNamespace(), Slotted(), finalised := Finalised()):
            given.scale = 5
            read[1, 1](out, given)
            assert out[0] == 5
        for settings.values["scale"] in range(10):
            read[1, 1](out, settings)
        settings.values["shift"] = 100
        read[1, 1](out, settings)
    gc.collect()
    assert out[0] == 109 and not finalised.ended


def test_another_librarys_object():
    sparse = pytest.importorskip("scipy.sparse", reason="needs SciPy")

    @gw.kernel
    def sums(a, out):
        for i in gw.grid.range(a.shape[0]):
            out[i] = a.data[a.indptr[i] : a.indptr[i + 1]].sum()

    out = np.zeros(2)
    with gw.DeviceContext("check"):
        sums[1, 32](sparse.csr_array([[1.0, 0, 2], [0, 5, 0]]), out)
    assert out.tolist() == [3, 5]


def test_a_copy_has_the_attributes_of_its_original():
    @gw.kernel
    def read(out, first, second):
        chosen = copy.copy(first if out[0] else second)
        chosen.scale += 1
        out[0] = chosen.scale * chosen.height

    out, first, second = np.zeros(1), Wall(2), Wall(3)
    first.scale, second.scale = 10, 20
    with gw.DeviceContext("check"):
        read[1, 1](out, first, second)
    assert out[0] == 63


def test_many_attributes_start_the_compiler_twice(monkeypatch):
    starts, compile_kernel = [], kernel_module.compile_kernel
    monkeypatch.setattr(kernel_module, "compile_kernel", lambda *args: starts.append(1) or compile_kernel(*args))
    given = types.SimpleNamespace(a=1, b=2, c=3, out=np.zeros(1), unread=np.zeros(1))
    compiled = gw.kernel(lambda self: self.out.fill(self.a + self.b + self.c)).compile(given, target="check")
    assert len(starts) == 2 and compiled.signature.count("[") == 1


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda self: self.hieght, gw.CompileError, "`height`"),
        (lambda self: setattr(self, "height", 1), gw.CompileError, "Write results to a tensor"),
        (lambda self: gw.local(gw.f32, self.height).fill(0), gw.CompileError, r"gw.static\(self.height\)"),
        (lambda self: print(self.log), gw.LaunchError, "`self.log` is a list"),
    ],
)
def test_errors(function, error, words):
    wall = Wall(3)
    wall.log = []
    with pytest.raises(error, match=words):
        gw.kernel(function).compile(wall, target="check")
