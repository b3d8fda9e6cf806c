"""Random functions with state, effects, changing numbers and aliasing, each called several times.

The reference is the same function without `gw.graph`, on the same device. Everything must be equal to the last bit.
"""

import contextlib
import dataclasses
import io
import linecache
import traceback
import warnings

import numpy as np
from comparing import Verdict

import gridwork as gw

_START = """\
import collections, dataclasses, math, random, types
import numpy as np
import gridwork as gw
from family_graphs import add_into, halve, outcome

@dataclasses.dataclass
class State:
    v: object
    k: float

class Box:
    shared = 2.0
    def scaled(self, v): return v * self.k
    @property
    def twice(self): return self.k * 2

def story(wrap, t):
    global G, H
    G, H, cell, held = 2.0, t(1), 3.0, t(2)
    box, table, items = Box(), collections.OrderedDict(v=t(3), k=0.5), [t(4), 0.1]
    box.v, box.k, box.flag, log, array, chance = t(5), 3.0, True, [], np.float32([1, 2, 3]), random.Random(0)
    p, q, whole, host, given = t(6), t(7), t(8, 4), np.float32([4, 5, 6]), State(t(9), 0.5)
    mixed = State(np.float32([7, 8, 9]), 2.0)
    inner = wrap(lambda v: v + held)

    @wrap
    def f(x, y, n, s):
"""
_WORLD = "G, H, cell, held, vars(box), table, items, log, array, p, q, whole, host, given, mixed"
_TENSORS = ("H", "held", "box.v", "table['v']", "items[0]", "s.v")
_NUMBERS = ("G", "cell", "box.k", "table['k']", "items[1]", "s.k")
_VALUES = ("0.5", "2.0", "3.0", "0.1", "-1.0", "0.0")
_ARGUMENTS = ("p", "q", "p", "q", "p[::-1]", "whole[1:]", "whole[:3]", "host", "array", "held", "box.v")
_WRITES = ("{0}[1:] = {1}[:-1]", "{0}.fill({2})", "{0}[0] = 1", *["add_into[1, 32]({0}, {1}, {2})"] * 2)
PURE, STATEFUL, ANYTHING = range(3)


@gw.kernel
def add_into(out, x, k):
    for i in gw.grid.range(len(x)):
        out[i] += k


@gw.op("fuzzing.halve")
def halve(x, log):
    log.append(x.numpy())
    x *= 0.5
    return x[::-1]


class _Function:
    def __init__(self, choices):
        self.choices, self.level = choices, choices.pick(PURE, PURE, STATEFUL, ANYTHING)
        self.locals = ["x", "y"]

    def one_of(self, *options):
        """Each is a function of no arguments, with the least level that has it."""
        return self.choices.pick(*(make for level, make in options if level <= self.level))()

    def number(self):
        pick = self.choices.pick
        text = self.one_of(
            *[(PURE, lambda: pick(*_NUMBERS, "box.twice", "box.shared"))] * 3,
            *[(PURE, lambda: pick("n * 0.5", "n + 0.1", "1 / n", "0.5 ** n", "math.sqrt(n)", "float(n > 1)"))] * 2,
            (PURE, lambda: pick(*_VALUES)),
            (STATEFUL, lambda: "float(len(log))"),
            (ANYTHING, lambda: pick("chance.random()", "float(array[0])", f"float({self.name()}[1])")),
        )
        return self.choices.or_simply(f"({text})", "2.0")

    def name(self):
        return self.choices.pick(*self.locals[-3:], self.choices.pick(*_TENSORS))

    def tensor(self):
        pick = self.choices.pick
        text = self.one_of(
            *[(PURE, lambda: f"{self.name()} + {self.name()}"), (PURE, lambda: f"{self.name()} * {self.number()}")] * 5,
            *[(PURE, lambda: pick("{}", "{}[::-1]", "box.scaled({})", "inner({})").format(self.name()))] * 4,
            (
                PURE,
                lambda: pick("{0} + {0}.max()", "{0}.copy()", "gw.ops.map(lambda a: a * cell, {0})").format(
                    self.name()
                ),
            ),
            *[(ANYTHING, lambda: f"{self.name()} + {pick('array', '(array * 2)', 'np.zeros(3, np.float32)')}")] * 3,
            (ANYTHING, lambda: f"halve({self.name()}, log)"),
        )
        return self.choices.or_simply(text, "x")

    def condition(self):
        return self.one_of(
            (PURE, lambda: self.choices.pick("box.flag", "n > 1", "x is y", "isinstance(n, int)", "len(table) > 2")),
            (PURE, lambda: f"{self.number()} > 1"),
            (ANYTHING, lambda: f"{self.name()}[0] > 4"),
        )

    def simple(self):
        pick = self.choices.pick
        return self.one_of(
            *[(PURE, lambda: f"{pick(*self.locals)} = {self.tensor()}")] * 2,
            (PURE, lambda: f"{self.name()}[...] = {self.tensor()}"),
            (PURE, lambda: f"{pick(*self.locals, 's.v' * (self.level > PURE) or 'x')} += {self.name()}"),
            (PURE, lambda: pick(*_WRITES).format(self.name(), self.name(), self.number())),
            *[(STATEFUL, lambda: f"{pick(*_TENSORS)} = {self.tensor()}")] * 2,
            (STATEFUL, lambda: f"{pick(*_NUMBERS)} = {self.number()}"),
            (STATEFUL, lambda: pick(f"log.append({self.tensor()})", "box.flag = not box.flag", "table['n'] = n")),
            (ANYTHING, lambda: pick("array[0] += 1", "array[:] *= 0.5", f"gw.ops.add({self.name()}, x, out=array)")),
            (
                ANYTHING,
                lambda: pick(f"print({self.name()}[0], n)", "table.pop('n')", f"array[:] = {self.name()}.numpy()"),
            ),
        )

    def statement(self):
        kind = self.choices.weighted({"new": 5, "simple": 8, "if": 3, "for": 1, "try": 1})
        if kind == "new":
            name, value = self.choices.fresh("v"), self.tensor()
            self.locals.append(name)
            return [f"{name} = {value}"]
        if kind == "simple":
            lines = [self.simple()]
        elif kind == "try":
            lines = ["try:", f"    {self.simple()}", "except (ZeroDivisionError, KeyError):", f"    {self.simple()}"]
        else:
            lines = [f"if {self.condition()}:" if kind == "if" else "for _ in range(2):", f"    {self.simple()}"]
        return self.choices.or_simply(lines, [])

    def lines(self):
        body = [line for _ in range(self.choices.between(1, 4)) for line in self.statement()]
        results = [self.choices.pick(self.tensor, self.name, self.name, self.number)() for _ in range(2)]
        shape = self.choices.pick("{0}", "{0}", "{0}, {1}", "[{0}, {{'k': {1}}}]", "State({0}, {1})", "None")
        return ["global G, H", "nonlocal cell, held", *body, f"return {shape.format(*results)}"]


def _change(choices):
    pick = choices.pick
    places = [name.replace("s.", "given.") if name.startswith("s.") else name for name in (*_TENSORS, *_NUMBERS)]
    return pick(
        *["pass"] * 5,
        *[f"{pick(*places[6:], 'box.shared', 'mixed.k')} = {pick(*_VALUES)}"] * 2,
        f"{pick(*places[:6])} = {pick('t(11)', 't(12)', 'p', 'whole[1:]', 'held')}",
        pick("box.flag = not box.flag", "array[1] += 1", "host[1] += 1", "p.fill(2)", "table['n'] = 1", "log.clear()"),
    )


def write_program(choices):
    lines = [f"    {line}" for line in _Function(choices).lines()]
    arguments = ["p", "q", "1", "given"]
    for _ in range(choices.between(4, 7)):
        place = choices.below(7)
        options = [_ARGUMENTS, _ARGUMENTS, ("2", "3", "0", "1", "2.0"), ("2", "3", "4"), ("given", "mixed")]
        arguments[[0, 1, 2, 2, 3, 0, 0][place]] = choices.pick(*options[place]) if place < 5 else arguments[0]
        call = f"yield outcome(f, {', '.join(arguments)}), {_WORLD}"
        lines += choices.or_simply([choices.or_simply(_change(choices), "pass"), call], [])
    return _START + "".join(f"    {line}\n" for line in [*lines, "yield"])


def outcome(function, *args):
    try:
        return function(*args)
    except (ZeroDivisionError, KeyError) as error:
        return repr(error)


def _with_tensors(function):
    """As a graph does, this passes tensors for the arrays in its arguments."""

    def call(*args):
        *arrays, last = args
        is_mixed = isinstance(getattr(last, "v", None), np.ndarray)
        views = {id(x): gw.Tensor(x) for x in (*arrays, getattr(last, "v", None)) if isinstance(x, np.ndarray)}
        if is_mixed:
            last.v = views[id(last.v)]
        try:
            return function(*(views.get(id(x), x) for x in args))
        finally:
            if is_mixed:
                last.v = next((view._storage.owner for view in views.values() if view is last.v), last.v)

    return call


def _seen(value, tensors):
    """As plain data. Each tensor is numbered, so that it shows which are the same."""
    if isinstance(value, gw.Tensor | np.ndarray):
        array = value if isinstance(value, np.ndarray) else value.numpy()
        number = tensors.setdefault(id(value), len(tensors))
        return type(value).__name__, number, str(array.dtype), repr(array.tolist())
    if isinstance(value, list | tuple | dict) or dataclasses.is_dataclass(value):
        items = (
            enumerate(value)
            if isinstance(value, list | tuple)
            else (value if isinstance(value, dict) else vars(value)).items()
        )
        return type(value).__name__, [(key, _seen(item, tensors)) for key, item in items]
    return repr(value)


def _told(code, wrap, ctx):
    namespace, printed = {"__name__": "story"}, io.StringIO()
    exec(code, namespace)

    def t(seed, size=3):
        return ctx.tensor(np.float32([seed, 0.5 - seed, 0.3, 2][:size]))

    with ctx, contextlib.redirect_stdout(printed), warnings.catch_warnings(action="ignore"):
        return [(_seen(step, {}), printed.getvalue()) for step in namespace["story"](wrap, t)]


def compare(source, devices):
    name = f"<story {hash(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    code = compile(source, name, "exec")
    for device in devices:
        ctx = gw.DeviceContext(device)
        expected = _told(code, _with_tensors, ctx)
        try:
            found = _told(code, gw.graph, ctx)
        except Exception as error:
            return Verdict(f"{type(error).__name__} on {device}", traceback.format_exc())
        for call, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            if ours != theirs:
                pairs = zip([*ours[0][1], ours[1]], [*theirs[0][1], theirs[1]], strict=True)
                details = "".join(f"{a}\nshould be {b}\n" for a, b in pairs if a != b)
                return Verdict(f"wrong result on {device}", f"At call {call}:\n{details}")
    return Verdict("agreed")
