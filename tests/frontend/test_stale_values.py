"""Whatever a kernel's code depends on, a change to it takes effect at the next launch, and nothing else recompiles."""

import array
import collections
import contextvars
import dataclasses
import enum
import functools
import itertools
import json
import os
import sys
import types
from typing import NamedTuple

import numpy as np
import pytest

import gridwork as gw
from gridwork.frontend import reads

pytestmark = [pytest.mark.no_ptxas, pytest.mark.filterwarnings("ignore:.*compiled again")]
NUMBER = 1
REAL = gw.f32
OTHER = types.ModuleType("numpy_helpers")
exec("size = 1\ndef get(): return size", vars(OTHER))


def first_of(kernel, *args):
    out = np.zeros(1)
    kernel[1, 1](out, *args)
    return out.item()


def guards_hold(formula, *args):
    """A function that says whether the code that was compiled for `formula` may still be used."""
    variant = gw.kernel(lambda out, *args: out.fill(formula(*args))).compile(np.zeros(1), *args, target="check")
    return lambda: all(guard.holds() for guard in variant._guards)


class Cases(dict):
    """Each case gives a formula, which works in Python and in a kernel, and a function that changes its value."""

    def __call__(self, case):
        self[case.__name__] = case


case = Cases()


def in_python(read):
    return lambda: gw.comptime(read())


def set_global(patch, value=2):
    return lambda: patch.setitem(globals(), "NUMBER", value)


@case
def helper_of_a_helper(patch):
    return in_python(lambda: sum(NUMBER for _ in range(3))), set_global(patch)


@case
def another_module(patch):
    return in_python(lambda: OTHER.get()), lambda: patch.setattr(OTHER, "size", 2)


@case
def import_in_the_helper(patch):
    def read():
        from numpy_helpers import size

        return size

    patch.setitem(sys.modules, "numpy_helpers", OTHER)
    return in_python(read), lambda: patch.setattr(OTHER, "size", 2)


@case
def global_by_a_computed_name(patch):
    # All that `globals()` leads to is watched, and this module's lead to the whole of pytest.
    names = {"__name__": __name__, "NUMBER": 1}
    read = types.FunctionType((lambda: globals()["number".upper()]).__code__, names)
    return in_python(read), lambda: names.update(NUMBER=2)


@case
def default_with_nested_containers(patch):
    nest = {"a": [({"b": collections.deque([1])},)]}
    return in_python(lambda nest=nest: nest["a"][0][0]["b"][-1]), lambda: nest["a"][0][0]["b"].append(2)


@case
def method_and_property_with_slots(patch):
    class Filter:
        __slots__ = ("taps",)
        width = property(lambda self: len(self.taps))

        def __call__(self):
            return self.width

    made = Filter()
    made.taps = [1]
    return in_python(made), lambda: made.taps.append(1)


@case
def attribute_that_appears(patch):
    class Options:
        def get(self):
            return 1

    options = Options()
    return in_python(lambda: options.get()), lambda: setattr(options, "get", lambda: 2)


@case
def fields_that_only_a_library_reads(patch):
    options = dataclasses.make_dataclass("Options", ["a"])(1)
    return in_python(lambda: len(str(options))), lambda: setattr(options, "a", 100)


@case
def cached_helper(patch):
    read = functools.lru_cache(lambda: NUMBER)
    return in_python(read), lambda: (set_global(patch)(), read.cache_clear())


@case
def wrapped_by_libraries(patch):
    read = functools.partial(np.vectorize(functools.singledispatch(lambda x: x * NUMBER)), 2)
    return in_python(lambda: int(read())), set_global(patch)


@case
def array_behind_a_view(patch):
    base = np.ones(4)
    view = np.broadcast_to(base[::2], (3, 2))
    return (lambda: gw.comptime((view * 2, 0))[0][1, 1]), lambda: base.fill(5)


@case
def buffer(patch):
    numbers = array.array("i", [1])
    return in_python(lambda: sum(numbers)), lambda: numbers.append(2)


@case
def tensor(patch):
    numbers = gw.array([1.0])
    return in_python(lambda: numbers.item()), lambda: numbers.fill(2)


@case
def environment(patch):
    return in_python(lambda: int(os.getenv("GRIDWORK_TEST_N", "1"))), lambda: patch.setenv("GRIDWORK_TEST_N", "2")


@case
def context_variable(patch):
    variable = contextvars.ContextVar("variable", default=1)
    return in_python(variable.get), lambda: variable.set(2)


@case
def object_through_a_variable_of_the_kernel(patch):
    holder = types.SimpleNamespace(inner=types.SimpleNamespace(n=1))

    def formula():
        own = holder
        return gw.comptime(own.inner.n)

    return formula, lambda: setattr(holder.inner, "n", 2)


@case
def partial_with_a_list(patch):
    held = functools.partial(lambda numbers: numbers[0], [1])
    return (lambda: held()), lambda: held.args[0].insert(0, 2)


@case
def partial_with_keywords(patch):
    held = functools.partial(lambda k=1: k)
    return (lambda: held()), lambda: held.keywords.update(k=2)


@case
def array_thawed_and_frozen_again(patch):
    table = np.ones(2)
    table.flags.writeable = False
    view = table[1:]

    def change():
        table.flags.writeable = True
        table[1] = 2
        table.flags.writeable = False

    return (lambda: view[0]), change


@case
def method_given_to_an_object(patch):
    class Model:
        def get(self):
            return 1

    model = Model()
    return (lambda: model.get()), lambda: setattr(model, "get", lambda: 2)


@case
def operator_given_to_a_class(patch):
    class Pair(NamedTuple):
        x: int

    return (lambda: len(Pair(1) + Pair(2))), lambda: setattr(Pair, "__add__", lambda a, b: a)


@case
def constructor_that_python_runs(patch):
    class Scaled(collections.namedtuple("Scaled", "x")):
        def __new__(cls, x):
            return super().__new__(cls, x * NUMBER)

    return (lambda: Scaled(3).x), set_global(patch)


@case
def function_that_itertools_runs(patch):
    def step(a, b):
        return a + b * NUMBER

    return (lambda: tuple(itertools.accumulate((1, 2), step))[1]), set_global(patch)


@case
def list_in_an_enum(patch):
    kind = enum.Enum("Kind", {"A": [1]})
    return (lambda: kind.A.value[0]), lambda: kind.A.value.insert(0, 2)


@case
def attribute_of_an_enum_member(patch):
    kind = enum.Enum("Kind", "A")
    kind.A.weight = 1
    return (lambda: kind.A.weight), lambda: setattr(kind.A, "weight", 2)


@case
def deque_and_view(patch):
    queue = collections.deque([1])
    values = {"a": queue}.values()
    return (lambda: sum([sum(item) for item in values])), lambda: queue.append(2)


@case
def class_without_a_module(patch):
    namespace = {}
    exec("class Options: pass", namespace)
    options = namespace["Options"]()
    options.n = 1
    return (lambda: options.n), lambda: setattr(options, "n", 2)


@pytest.mark.parametrize("name", case)
def test_a_change_is_seen(name, monkeypatch):
    formula, change = case[name](monkeypatch)
    kernel = gw.kernel(lambda out: out.fill(formula()))
    with gw.DeviceContext("check"):
        before = formula()
        assert [first_of(kernel), first_of(kernel), len(kernel.specializations)] == [before, before, 1]
        change()
        assert first_of(kernel) == first_of(kernel) == formula() != before
        assert len(kernel.specializations) == 2


def test_native_launchers_see_changes(ctx, monkeypatch):
    names = ["helper_of_a_helper", "array_behind_a_view", "partial_with_keywords", "array_thawed_and_frozen_again"]
    formulas, changes = zip(*(case[name](monkeypatch) for name in names), strict=True)

    def total():
        return sum([formula() for formula in formulas])

    kernel = gw.kernel(lambda out: out.fill(total()))
    for change in changes:
        assert {first_of(kernel) for _ in range(10)} == {total()}
        change()
    assert first_of(kernel) == total()
    assert len(kernel.specializations) == len(changes) + 1


def test_a_file_that_comptime_reads(tmp_path):
    path = tmp_path / "settings.json"
    path.write_text("1")
    holds = guards_hold(lambda: gw.comptime(json.loads(path.read_text())))
    assert holds()
    path.write_text("20")
    assert not holds()


def test_a_pytorch_tensor_that_comptime_reads():
    weights = pytest.importorskip("torch").ones(2, requires_grad=True)
    holds = guards_hold(lambda: gw.comptime(weights.tolist())[0])
    assert holds()
    weights.data[0] = 2
    assert not holds()


def test_what_a_static_argument_holds():
    class Options:
        scale = 1

        def get(self):
            return self.scale

    options = Options()
    holds = guards_hold(lambda get: gw.comptime(get()), options.get)
    assert holds()
    Options.scale = 2
    assert not holds()


def test_a_change_that_does_not_reach_the_result_compiles_nothing():
    state = {"radius": 2, "step": 0}
    holds = guards_hold(in_python(lambda key="radius": state[key]))
    for state["step"] in range(3):
        assert holds()
    state["radius"] = 3
    assert not holds()


def test_the_codes_own_effects_do_not_run_it_again():
    calls = []

    def double(n):
        calls.append(n)
        return 2 * n

    @gw.kernel
    def kernel(out, n: gw.Static[int]):
        out[0] = gw.comptime(double(n))

    with gw.DeviceContext("check"):
        assert [first_of(kernel, n) for n in (1, 2, 3) * 2] == [2, 4, 6] * 2
    assert calls == [1, 2, 3]


def test_a_large_array_is_not_compared(monkeypatch):
    monkeypatch.setattr(reads, "MOST_BYTES", 1000)
    data, calls = np.ones(1000), []

    def size():
        calls.append(0)
        return len(data) + data.shape[0]

    for_size, for_sum = guards_hold(in_python(size)), guards_hold(in_python(data.sum))
    assert for_sum()
    data[-1] = 2
    assert for_size() and len(calls) == 1 and not for_sum()


def test_comptime_sees_a_field_that_the_kernel_changes():
    counter = dataclasses.make_dataclass("Counter", ["n"])

    @gw.kernel
    def kernel(out):
        own = counter(0)
        for _ in gw.unroll(range(3)):
            own.n += 1
            out[0] += gw.comptime(own.n)

    assert first_of(kernel) == 6


def test_a_global_in_an_annotation(monkeypatch):
    def rounded(x: "REAL"):
        return x

    holds = guards_hold(lambda: rounded(0.1))
    assert holds()
    monkeypatch.setitem(globals(), "REAL", gw.f64)
    assert not holds()


def test_a_kernels_own_defaults():
    def fill(out, n=1):
        out[0] = n

    kernel = gw.kernel(fill)
    assert {first_of(kernel) for _ in range(10)} == {1}
    fill.__defaults__ = (2,)
    assert first_of(kernel) == 2


def test_a_method_of_a_tensors_elements():
    class Point(NamedTuple):
        x: gw.f32

        def size(self):
            return self.x

    points = gw.DeviceContext("check").zeros(1, Point)
    kernel = gw.kernel(lambda out, points: out.fill(points[0].size()))
    assert first_of(kernel, points) == 0
    Point.size = lambda self: self.x + 1
    assert first_of(kernel, points) == 1


def test_map_with_a_partial(ctx):
    scale = functools.partial(lambda x, by: x * by, by=2)
    x = ctx.tensor(np.float32([1]))
    assert gw.ops.map(scale, x).item() == 2
    scale.keywords["by"] = 3
    assert gw.ops.map(scale, x).item() == 3
