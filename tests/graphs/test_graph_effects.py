"""A graph does all that its function does, at every call, whatever has changed in between."""

import collections
import concurrent.futures
import contextlib
import copy
import dataclasses
import enum
import functools
import io
import itertools
import json
import math
import operator
import random
import sys
import threading
import types

import numpy as np
import pytest
from graph_scenarios import assert_same_story, outcome, stories

import gridwork as gw
from gridwork import ops

pytestmark = [pytest.mark.no_ptxas, pytest.mark.filterwarnings("ignore:.*has been compiled again")]
SCALE, CALLS, TOTAL = 1.0, 0, None


@gw.kernel
def add_into(out, x, k=1.0):
    for i in gw.grid.range(len(x)):
        out[i] += x[i] * k * SCALE


class Slots:
    __slots__ = ("inner", "k")


class Derived:
    base = 1.0

    @property
    def k(self):
        return self.base * 2

    def __call__(self, x):
        return x * self.base

    def __getitem__(self, key):
        return self.base

    @classmethod
    def made(cls):
        return cls().base


class Mode(enum.Enum):
    ONE, TWO, THREE = 1.0, 2.0, 3.0


def _places():
    """Ways to read a number, each with a way to change it."""
    box, slots, derived, module = types.SimpleNamespace(k=1.0), Slots(), Derived(), types.ModuleType("settings")
    slots.inner, slots.k, module.k, cell = types.SimpleNamespace(k=1.0), 1.0, 1.0, 1.0
    exec("def helper(): return k", vars(module))
    subclass, mode = type("Subclass", (Derived,), {}), [Mode.ONE]
    fallback = type("Fallback", (), {"__getattr__": lambda self, name: box.k})()

    def set_cell(k):
        nonlocal cell
        cell = k

    def with_default(k=1.0, *, j=1.0):
        return k * j

    def matched():
        match box:
            case types.SimpleNamespace(k=found):
                return found

    def imported():
        import test_graph_effects

        return test_graph_effects.SCALE

    def generated():
        yield box.k

    set_box, set_global = functools.partial(setattr, box, "k"), functools.partial(operator.setitem, globals(), "SCALE")
    for read in (lambda: SCALE, imported, lambda: globals()["SCALE"], lambda: sys.modules[__name__].SCALE):
        yield read, set_global
    yield (lambda: cell), set_cell
    for read in (
        *(lambda: box.k, matched, lambda: getattr(box, "K".lower()), lambda: vars(box)["k"], lambda: box.__dict__["k"]),
        *(lambda: float("{0.k}".format(box)), lambda: fallback.anything, lambda: next(generated())),  # noqa: UP030, UP032
        *(functools.partial(operator.attrgetter("k"), box), lambda: copy.copy(box).k, lambda: eval("b.k", {"b": box})),
        *(lambda: float(repr(box)[12:-1]), functools.singledispatch(lambda _=0: box.k).dispatch(int)),
    ):
        yield read, set_box
    yield (lambda: slots.k), functools.partial(setattr, slots, "k")
    yield (lambda: slots.inner.k), lambda k: setattr(slots, "inner", types.SimpleNamespace(k=k))
    for read in (lambda: derived.k, lambda: derived[0], lambda: derived(1.0), functools.partial(derived.__call__, 1.0)):
        yield read, functools.partial(setattr, derived, "base")
    for read in (lambda: subclass.base, lambda: subclass().k, subclass.made):
        yield read, functools.partial(setattr, subclass, "base")
    for read in (lambda: module.k, module.helper, lambda: module.helper()):
        yield read, functools.partial(setattr, module, "k")
    yield (lambda: module.helper()), lambda k: setattr(module, "helper", lambda: k)
    yield with_default, lambda k: setattr(with_default, "__defaults__", (k,))
    yield with_default, lambda k: with_default.__kwdefaults__.update(j=k)
    yield (lambda: with_default.k), functools.partial(setattr, with_default, "k")
    yield (lambda: mode[0].value), lambda k: mode.__setitem__(0, Mode(k))
    for items in (
        *({0: 1.0}, [1.0], collections.OrderedDict({0: 1.0}), collections.defaultdict(float), collections.deque([1.0])),
        *(collections.UserDict(), collections.ChainMap(), collections.Counter(), [1.0] * 2000, np.ones(1)),
    ):
        yield (lambda items=items: float(items[0])), functools.partial(items.__setitem__, 0)
    members, table = set(), {}
    yield (lambda: float(len(members))), lambda k: members.symmetric_difference_update([k])
    get, view = table.get, table.values()
    for read in (lambda: get(0), lambda: sum(view)):
        yield read, functools.partial(table.__setitem__, 0)


def story_of_numbers_that_are_reached(wrap, t):
    x = t(1, 2)
    for read, change in _places():
        step = wrap(lambda x: x * read())
        for k in (1.0, 1.0, 2.0, 2.0, 3.0, 1.0):
            change(k)
            yield step(x)


def story_of_arguments_that_change(wrap, t):
    @dataclasses.dataclass
    class Options:
        k: float = 1.0
        extra = 1.0

    x, options = t(1, 2), Options()
    for argument, read, change in [
        (options, lambda a: a.k, lambda a, k: setattr(a, "k", k)),
        (options, lambda a: a.extra, lambda a, k: setattr(a, "extra", k)),
        (Derived(), lambda a: a.k, lambda a, k: setattr(a, "base", k)),
        (collections.OrderedDict(), lambda a: a["k"], lambda a, k: a.update(k=k)),
        (
            collections.OrderedDict({1.0: 0, 2.0: 0, 3.0: 0}),
            lambda a: next(iter(a)),
            lambda a, k: a.move_to_end(k, False),
        ),
        (collections.deque(), lambda a: a[-1], lambda a, k: a.append(k)),
        (set(), max, lambda a, k: (a.clear(), a.add(k))),
        ([Slots()], lambda a: a[0].k, lambda a, k: setattr(a[0], "k", k)),
    ]:
        step = wrap(lambda x, a: x * read(a))
        for k in (1.0, 1.0, 2.0, 3.0, 3.0, 1.0):
            change(argument, k)
            yield step(x, argument), step(x, a=argument)


def story_of_tensors_that_are_rebound(wrap, t):
    class Layer:
        @wrap
        def __call__(self, x):
            return x * self.weights + self.rest["bias"]

    layers, x = [Layer(), Layer()], t(1, 2)
    for k in range(4):
        for layer in layers:
            layer.weights, layer.rest = [t(k, 1), x, np.float32([k, 2]), x[::-1]][k], {"bias": t(k)}
            yield layer(x), layer(x), layer(t(5, 6))


def story_of_assignments(wrap, t):
    global CALLS, TOTAL
    CALLS, TOTAL, count, log, queue = 0, t(0), 0, [], collections.deque(maxlen=2)
    box, slots, x = types.SimpleNamespace(h=t(0), done=False), Slots(), t(1)

    def to_globals(x):
        global CALLS, TOTAL
        CALLS, TOTAL = CALLS + 1, TOTAL + x

    def to_a_closure(x):
        nonlocal count
        count += 1
        return x * count

    def to_attributes(x):
        box.h, slots.k = box.h + x, (x * 2)[::-1]

    def to_a_flag(x):
        box.done = True

    def to_items(x):
        log.append(x * 2), queue.append(len(log))

    for function in (to_globals, to_a_closure, to_attributes, to_a_flag, to_items):
        step = wrap(function)
        for call in range(4):
            box.done, slots.k = call == 1, None
            yield step(x), CALLS, TOTAL, count, vars(box), slots.k, log, list(queue)


def story_of_assignments_to_arguments(wrap, t):
    @dataclasses.dataclass
    class State:
        h: object
        steps: int = 0

    @wrap
    def step(table, items, state, x):
        table["sum"], table[len(table)] = table["sum"] + x, table.pop("old", None)
        items.append(items.pop(0) + x)
        state.h, state.steps, state.last = state.h + x, state.steps + 1, x

    swap = wrap(lambda items: items.reverse())
    for make in (t, lambda k: np.float32([k])):
        table, items, state = {"old": 5, "sum": make(0), "kept": make(7)}, [make(1), make(2)], State(make(3))
        kept = table["kept"]
        for _ in range(3):
            yield step(table, items, state, t(1)), swap(items), table, items, state, table["kept"] is kept


def story_of_identity(wrap, t):
    x, y, table = t(1), t(2), {"x": t(3)}

    @wrap
    def step(a, b, given):
        doubled, fresh = a * 2, []
        return a, doubled, doubled, a * 2, a is b, a is x, given is table, given, fresh, fresh, doubled[:]

    previous = None
    for a, b, given in [(x, y, table), (x, y, table), (y, y, table), (y, x, dict(table)), (y, x, dict(table))] * 2:
        found = step(a, b, given)
        yield found, found[0] is a, found[1] is found[2], found[7] is given, found[8] is found[9]
        yield previous is not None and previous[8] is found[8], found[1] is found[10]
        found[1].fill(9), found[8].append(1)
        yield (previous := found)
    plain = wrap(lambda a: (a * 2, a[:], {"k": [a]}))
    for a in (x, x, y):
        found = plain(a)
        found[1].fill(4), found[2]["k"].append(1)
        yield found, a, found[2]["k"][0] is a


def story_of_a_container_of_numpy_arrays_that_is_kept(wrap, t):
    box, history, state = types.SimpleNamespace(), [], {"a": np.float32([1])}

    @wrap
    def step(state, history):
        box.state = state
        history.append(state)
        state["calls"] = len(history)

    for _ in range(2):
        yield step(state, history), box.state is state, history[-1] is state, state


def story_of_a_kernels_default(wrap, t):
    total = t(0)
    add_to_total = gw.kernel(lambda x, out=total: out.fill(out[0] + x[0]))
    step, x = wrap(lambda x: (total * 2, add_to_total[1, 1](x), total * 2)), t(1)
    yield [step(x) for _ in range(4)]


def story_of_an_argument_that_is_also_captured(wrap, t):
    array, table = np.float32([1, 2]), {"a": np.float32([1, 2])}

    @wrap
    def through_numpy(x, one):
        before = one * x
        array[:] += 1
        after = one * x
        ops.add(x, one, out=x)
        return before, after, float(array[0])

    @wrap
    def through_a_dict(given, one):
        table["b"] = one * given["a"]
        return given["b"]

    for _ in range(3):
        yield through_numpy(array, t(1, 1)), array, through_a_dict(table, t(2, 2))


def story_of_output_and_chance(wrap, t):
    text, ticks, x = io.StringIO(), itertools.count(), t(1)
    chance, generator, batches = random.Random(0), np.random.default_rng(0), iter([t(k) for k in range(9)])
    random.seed(1), np.random.seed(1)
    for function in (
        lambda x: print(x * 2, (x + 1)[0], f"{x.sum().item():.1f}", file=text),
        lambda x: x * random.random(),
        lambda x: x * chance.random(),
        lambda x: x * np.random.rand(),
        lambda x: x + generator.random(1, np.float32),
        lambda x: x * float(next(ticks)),
        lambda x: x + next(batches),
        lambda x: json.dump(x.numpy().tolist(), text),
    ):
        step = wrap(function)
        yield [step(x) for _ in range(3)], text.getvalue()


def story_of_numpy_between_the_steps(wrap, t):
    for size in (2, 300_000):  # One is copied for the step that reads it, and the other is too large.
        buffer, x = np.zeros(size, np.float32), t(1)

        @wrap
        def step(x):
            buffer[:] += 1
            first = x + buffer[::-1][:2] * 2
            whole = x + buffer
            buffer[:] *= 2
            ops.add(buffer[:2], x, out=buffer[:2])
            scratch = np.zeros(2, np.float32)
            second = x + scratch
            scratch += buffer[0]
            add_into[1, 32](scratch, second)
            return first, whole[:2], second, scratch, float(buffer.sum())

        if size == 2 or x.ctx.device.kind != "check":
            yield [step(x) for _ in range(3)]


def story_of_memory_that_numpy_was_lent(wrap, t):
    with gw.DeviceContext("cpu") as cpu:
        x = cpu.zeros(2)
        alias = np.asarray(x)
        views = itertools.repeat(alias)

        def before_and_after(x, alias):
            x += 1
            doubled = x * 2
            alias[0] += 10
            return doubled, float(alias[1])

        for function in (
            lambda x: before_and_after(x, alias),
            lambda x: before_and_after(x, np.asarray(x)),
            lambda x: before_and_after(y := x * 2, np.from_dlpack(y)),
            lambda x: before_and_after(x, next(views)),
        ):
            step = wrap(function)
            yield [step(x) for _ in range(3)], x


def story_of_values_that_are_read(wrap, t):
    @wrap
    def step(x):
        y = x * 2
        while y.sum() < 20:
            y = y * 2
        with y.map_to_host() as array:
            array[0] += 1
        y.ctx.synchronize()
        return y if x[0] > 1 else y + x, x[0], type(x[0]), [float(item) for item in y], x[: int(x[0])]

    yield [step(t(*values)) for values in [(1, 2), (1, 2), (2, 9), (1, 2)]]


def story_of_number_arguments(wrap, t):
    x = t(1, 2)
    for function in (
        lambda x, k: x * 2 if isinstance(k, float) else x,
        lambda x, k: x * 2 if type(k) is int and k > 2 else x,
        lambda x, k: (str(k), f"{k:>6}", repr(k), hash(k), {1: "one"}.get(k), k in (2, 3), "%s" % k),  # noqa: UP031
        lambda x, k: (k**40, k // 2, -k % 3, divmod(k, 2), round(k / 3), math.floor(k), k.real, max(k, 2), 2**-k),
        lambda x, k: (1 / k, x * 2)[1],
        lambda x, k: x * (1 / k) if k != 3 else x,
        lambda x, k: (np.sqrt(k), np.float32(2) * k, [0] * int(k), x * math.sqrt(k), np.maximum(x, k)),
        lambda x, k: x[k:],
    ):
        step = wrap(function)
        yield [outcome(step, x, k) for k in (1, 2, 2, 3, 0, 4, 1.0, 2.5, 0.0, -0.0, 3.0, True, np.float32(2), 1)]


def story_of_numbers_that_decide_types(wrap, t):
    small = t(1, 2).astype(gw.u8)
    for function in (
        lambda x, k: x + k,
        lambda x, k: x.ctx.full(1, k, gw.u8),
        lambda x, k: x.astype(gw.f32) ** (k % 5),
    ):
        step = wrap(function)
        yield [outcome(step, small, k) for k in (4, 1, 2, 255, 256, -1, 2**70, 1)]


def story_of_exceptions(wrap, t):
    box = types.SimpleNamespace(h=t(0), reached=0)

    @wrap
    def step(x, fail):
        x += 1
        box.h = box.h + x
        fail(x)
        box.reached += 1
        x += 1

    @wrap
    def recovering(x):
        try:
            add_into[1, 32](x)
        except gw.LaunchError:
            x += 1
        return x * 2

    x, read_only = t(0), np.broadcast_to(np.float32(1), 1)
    for fail in (
        *(lambda x: None, lambda x: 1 / 0, lambda x: x + x.ctx.zeros((2, 3)) + x.ctx.zeros(2), lambda x: x[5]),
        *(lambda x: add_into[1, 32](x, "text"), lambda x: add_into[1, 32](read_only, x), lambda x: ops.sort(x, 3)),
        lambda x: add_into[1, 32](np.zeros(0, np.float32), np.ones(1, np.float32)),
    ):
        yield outcome(step, x, fail), x, vars(box), recovering(x)


def story_of_kernels_whose_inputs_change(wrap, t):
    global SCALE
    x, box = t(1, 2), types.SimpleNamespace(k=1.0)

    def launching(x):
        add_into[1, 32](out := x * 2, x)
        return out

    def changing_a_global(x):
        global SCALE
        old, SCALE = SCALE, 2.0
        add_into[1, 32](out := x * 2, x)
        mapped = ops.map(lambda a: a * SCALE, out)
        SCALE = old
        return mapped + x

    def in_a_loop(x):
        for k in (1.0, 2.0):
            x = ops.map(lambda a: a * k, x) + x
        return x

    def scaled_by(k):
        return lambda a: a * k * box.k

    for function in (launching, changing_a_global, in_a_loop, lambda x: ops.map(scaled_by(SCALE), x) + x):
        step = wrap(function)
        for SCALE, box.k in [(1.0, 1.0), (1.0, 1.0), (1.0, 1.0), (2.0, 1.0), (2.0, 2.0), (1.0, 1.0)]:
            yield step(x)


def story_of_users_ops(wrap, t):
    average, given = t(8), []

    @gw.op("tests.graphs.running_average")
    def update(x):
        given.append(x.numpy())
        average[...] = average + x
        return (average * 2, len(given)) if x[0] > 2 else x.numpy()[x.numpy() > 1]

    @gw.implement("gridwork.negative", name="tests.graphs.noting", approximate=True, when=lambda x, out=None: SCALE > 1)
    def noting(x, out=None):
        given.append(x.numpy())
        return x * 2

    global SCALE
    step, negated = wrap(lambda x: (update(x * 2), average * 2)), wrap(lambda x: ops.negative(x * 2))
    yield [step(t(k)) for k in (0, 1, 1, 2)], given
    with ops.use({"gridwork.negative": "tests.graphs.noting"}):
        for SCALE in (1.0, 1.0, 2.0, 2.0, 1.0):
            yield negated(t(1)), given


def story_of_nested_graphs(wrap, t):
    log, box = [], types.SimpleNamespace(k=1.0)
    inner, noting = wrap(lambda x: x * box.k), wrap(lambda x: log.append(x * 2) or x)
    outer, x = wrap(lambda x, f: f(inner(x)) + x), t(1)
    for box.k in (1.0, 1.0, 2.0, 2.0):
        yield outer(x, inner), outer(x, noting), log


def story_of_other_threads(wrap, t):
    box = types.SimpleNamespace()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        @wrap
        def handing_over(x):
            x += 1
            return pool.submit(x.numpy).result(), pool.submit(lambda y: y + x, x * 2).result()

        def looking(_):
            thread = threading.Thread(target=lambda: setattr(box, "seen", (box.h + 1).numpy()))
            thread.start(), thread.join()

        @wrap
        def being_watched(x, interrupt):
            box.h = x * 2
            next(interrupt)

        x = t(1)
        for _ in range(3):
            yield handing_over(x), being_watched(x, map(looking, [0])), box.seen


def story_of_odd_arguments_and_results(wrap, t):
    class Pair(collections.namedtuple("Pair", "a b")):
        def total(self):
            return self.a + self.b

    x, loop, deep = t(1, 2, 3, 4), [np.float32([1])], []
    loop.append(loop)
    for _ in range(3000):
        deep = [deep]
    swizzled = gw.Tensor(x, gw.Layout(((2, 2),), ((1, 2),)))
    for function, argument in [
        (lambda a: a[1][1][0] + x, loop),
        (lambda a: x * float(len(a)), deep),
        (lambda a: a * 2 + x, swizzled),
        (lambda a: x * float(a.sum()), np.ma.array([1, 2], mask=[0, 1])),
        (lambda a: x + a, np.array([1], ">f4")),
        (lambda a: x * float(len(a[0])), np.array(["text"])),
        (lambda a: Pair(a.a * 2, a.b).total(), Pair(x, x)),
        (lambda a: a.ptr[1], x),
        (lambda a: vars(types.SimpleNamespace(y=a * 2)), x),
    ]:
        step = wrap(function)
        yield step(argument), step(argument)
    lazily, later = wrap(lambda x: (x * k for k in (1.0, 2.0))), wrap(lambda x: lambda y=x * 2: y + x)
    yield list(lazily(x)), list(lazily(x)), later(x)(), later(x)()


def story_of_contexts(wrap, t):
    other, here = gw.DeviceContext("cpu"), contextlib.nullcontext()

    @wrap
    def step(x, inside):
        with inside:
            made = ops.cumsum(np.float32([1, 2])), ops.add(np.float32([1]), 1), gw.array([1.0])
        pinned = x.ctx.enqueue_create_host_buffer(gw.f32, 1)
        pinned[...] = x * 2
        return made, [item.ctx is other for item in made], x.to(other) * 2, np.asarray(pinned)

    yield [step(t(1), inside) for inside in (other, here, other)]


@pytest.mark.parametrize("story", stories(globals()), ids=lambda story: story.__name__.removeprefix("story_of_"))
def test_a_graph_does_what_its_function_does(ctx, story):
    assert_same_story(story, lambda *values: ctx.tensor(np.float32(values)))
