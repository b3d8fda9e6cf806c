"""A pickled kernel has what it uses, and nothing else of the program that it came from."""

import pytest
from processes import finish, start, write_script

pytestmark = pytest.mark.no_ptxas

ORIGIN = '''\
"""hidden-docstring"""
from __future__ import annotations
import argparse, dataclasses, functools, pickle, sys, types
from os import environ
from typing import Literal, NamedTuple
import cloudpickle
import gridwork as gw

KEY, NARROW = "hidden-global", gw.u8
SETTINGS = {"sizes": {"tile": 1, "token": "hidden-inner-item"}, "token": "hidden-item"}
OPTIONS = argparse.Namespace(scale=2, password="hidden-option")
MODULE = types.ModuleType("settings")
MODULE.size, MODULE.other, MODULE.kind, MODULE.key = 3, 4, gw.i8, "hidden-in-a-module"
password = "hidden-before"; twice = lambda x: 2 * x; token = "hidden-after"; thrice = lambda x: 3 * x  # hidden-remark

def tagged(tag):
    return lambda function: function

class Model:
    LIMIT, TOKEN = 5, "hidden-in-a-class"
    def __init__(self):
        self.__gain = 6
    def apply(self, x):
        return self.__gain * x
    def upload(self):
        return KEY, "hidden-in-a-method"

class Point(NamedTuple):
    x: NARROW
    def scaled(self):
        return self.x * 2

@dataclasses.dataclass
class Wrapped:
    x: NARROW

def adder(n):
    def add(x):
        return x + n
    return add

def make():
    login = "hidden-local"
    @functools.cache
    def seven(mode: Literal["KEY"] = "é"):
        return 7
    @gw.kernel
    @tagged("hidden-in-a-decorator")
    def kernel(out, point: Point, function=None, size=len(
            "hidden-in-a-default")):
        # hidden-comment
        small: MODULE.kind = 200
        out[:12] = gw.array([
            SETTINGS["sizes"]["tile"], OPTIONS.scale, MODULE.size, getattr(MODULE, "other"), Model.LIMIT,
            Model().apply(1), gw.comptime(seven()), gw.comptime(adder(4))(twice(2)), size, small, point.scaled(),
            gw.comptime(int(environ["NUMBER"])),
        ], gw.i64)
        if function is not None:
            out[12] = function(300)
    return kernel

def argument(x):  # hidden-beside-an-argument
    kept: NARROW = x
    return kept + Wrapped(x).x

def task(kernel, out):
    kernel[1, 1](out, Point(5), argument)

open(sys.argv[1], "wb").write(cloudpickle.dumps((task, make())))
open(sys.argv[2], "wb").write(pickle.dumps(make()))
'''
LOADER = """
    import sys, cloudpickle
    for _ in range(2):  # As a Dask scheduler passes a task on.
        task, kernel = cloudpickle.loads(data := open(sys.argv[1], "rb").read())
        open(sys.argv[1], "wb").write(cloudpickle.dumps((task, kernel)))
    with gw.DeviceContext("check"):
        task(kernel, out := np.zeros(13, np.int64))
        print(out.tolist())
        try:
            task(kernel, out[:12])
        except IndexError as error:
            print(error)
    """


def test_only_what_is_used_is_sent(tmp_path):
    origin, stored, plain = tmp_path / "origin.py", tmp_path / "task.pickle", tmp_path / "kernel.pickle"
    origin.write_text(ORIGIN, encoding="utf-8")
    finish(start(origin, stored, plain, NUMBER=1, PASSWORD="hidden-in-the-environment"))
    origin.unlink()
    for data in (stored.read_bytes(), plain.read_bytes()):
        assert [part[:20] for part in data.split(b"hidden")[1:]] == []
    output = finish(start(write_script(tmp_path, LOADER), stored, NUMBER=12)).stdout
    assert output.splitlines()[0] == str([1, 2, 3, 4, 5, 6, 7, 8, 19, -56, 10, 12, 88])
    line = ORIGIN.splitlines().index("            out[12] = function(300)") + 1
    assert f'File "{origin}", line {line}, in kernel\n    out[12] = function(300)\n    ^^^^^^^\n' in output
