"""A struct argument's attributes that are not fields."""

import collections
import dataclasses
import functools
import threading

import numpy as np
import pytest
from building import build_text

import gridwork as gw

pytestmark = pytest.mark.no_ptxas


@dataclasses.dataclass
class Grid:
    cells: int
    scale = 1.0

    def __post_init__(self):
        self.step, self.lock, self.history = 1 / self.cells, threading.Lock(), np.zeros(3)

    @functools.cached_property
    def area(self):
        return self.cells**2

    def shift(self):
        return 0


class Point(collections.namedtuple("Point", "x")):
    scale = 1.0


class Row(tuple):
    scale = 1.0

    def total(self):
        return sum(self) * self.scale


def results(kernel, *args, times=1):
    out = np.zeros(5, np.float32)
    for _ in range(times):
        kernel[1, 1](out, *args)
    return out.tolist()


def test_a_dataclass(ctx):
    @gw.kernel
    def read(out, grid):
        out[0], out[1], out[2], out[3] = grid.step, grid.scale, grid.area, grid.shift()
        out[4] = grid.table[1] if hasattr(grid, "table") else -1

    grid = Grid(4)
    assert results(read, grid, times=10) == [0.25, 1, 16, 0, -1]
    assert "history" not in read.specializations[-1].signature and len(read.specializations) == 1
    grid.scale = 3.0
    assert results(read, grid, times=10) == [0.25, 3, 16, 0, -1]
    grid.area, grid.shift, grid.table = 7, lambda: 8, np.float32([0, 9])
    assert results(read, grid) == [0.25, 3, 7, 8, 9]
    assert results(read, Grid(2)) == [0.5, 1, 4, 0, -1]


def test_subclasses_of_tuple(ctx):
    @gw.kernel
    def read(out, point, row):
        out[0], out[1], out[2] = point.x * point.scale, row.total(), Point(5).scale

    point, row = Point(2), Row((1, 2))
    assert results(read, point, row, times=10)[:3] == [2, 3, 1]
    point.scale, row.scale = 10.0, 100.0
    assert results(read, point, row)[:3] == [20, 300, 1]


def test_static_arguments_and_comptime():
    @dataclasses.dataclass(frozen=True)
    class Mode:
        name: str
        level = 1

    @gw.kernel
    def read(out, fixed: gw.Static, plain):
        out[0], out[1] = fixed.level, gw.comptime(len(str(plain.level)))

    usual, other, named = Mode("a"), Mode("a"), Mode("a")
    vars(other)["level"], vars(named)["level"] = 2, "high"
    with gw.DeviceContext("check"):
        assert [results(read, *modes)[:2] for modes in ((usual, usual), (other, named))] == [[1, 1], [2, 4]]


def test_one_that_cannot_be_passed_is_named():
    with pytest.raises(gw.LaunchError, match=r"`grid\.lock` is a lock"):
        results(gw.kernel(lambda out, grid: out.fill(grid.lock is None)), Grid(1))


def test_packages(tmp_path):
    text = """
import dataclasses
@dataclasses.dataclass
class Grid:
    cells: int
    scale, step = 2.0, 0.0
    def __post_init__(self):
        self.step = 1 / self.cells
@gw.kernel
def read(out: gw.Tensor[gw.f32, 5], grid: Grid):
    out[0] = grid.cells * grid.{}
"""
    options = "--target", "cpu", "--block", "1"
    assert "sets its own `step`" in build_text(tmp_path, text.format("step"), *options, status=2)
    build_text(tmp_path, text.format("scale") + "\n", *options)
    read, grid = gw.load(tmp_path / "kernels.gwk").read, Grid(4)
    with gw.DeviceContext("cpu"):
        assert results(read, grid)[0] == 8
        grid.scale = 3.0
        with pytest.raises(gw.LaunchError, match="its own `scale`"):
            results(read, grid)
