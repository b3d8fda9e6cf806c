"""Writes small kernels of `f64` that are free of races, for `family_gradients.py`.

`x` is only read. A thread has a row of `y` and of `z`, which may overlap, and `w[i]` in a `gw.grid.range`. Threads add
to `sums`. Between two barriers, a block's `room` and rows of `y` may be read by all of its threads, or added to by all.
"""

from typing import NamedTuple

_LAUNCHES = ((1, 1), (1, 1), (1, 3), (2, 2), (1, 4), (2, 3), (1, (2, 2))) * 5 + ((1, 34),)
_FLOATS = ("a", "b", "c")
_FORMS = (
    *("{} * {}", "{} * {}", "{} * {}", "({} + {})", "({} - {})", "{} * {} * 0.5", "{} / (2 + ({}) ** 2)"),
    *("max({}, {})", "abs({}) * {}", "np.minimum({}, {})"),
)
_SCOPE_CALLS = ("sum({})", "max({})", "min({})", "scan({})", "broadcast({})", "reduce({}, lambda p, q: p * q)")
_WARP_CALLS = ("shuffle_xor({}, 1)", "shuffle_down({}, 1)", "shuffle_up({}, 2)", "shuffle({}, n)")
_TILE_FORMS = (
    *("tile * {}", "tile * tile[::-1] + {}", "tile.cumsum(1) * {}", "tile @ tile.T * {}", "np.maximum(tile, {})"),
    *("tile * tile.sum(axis=0) + {}", "tile.max(axis=1, keepdims=True) * tile + {}", "tile.T - {}"),
)


class _Place(NamedTuple):
    """What a statement may do where it stands."""

    depth: int = 0
    counters: tuple[str, ...] = ()
    jumps: tuple[str, ...] = ()
    is_uniform: bool = True  # Whether a block's threads all get here, and may wait for each other.
    waits_later: bool = False  # Then they may jump only together.
    phase: str = "own"  # Or "read", or "add".
    has_element: bool = False  # Of `w`.


def _indented(lines):
    return [f"    {line}" for line in lines or ["pass"]]


class _Body:
    """That of a function of `a` and `b`, which may read `x`."""

    def __init__(self, choices, callees, budget):
        self.choices, self.callees, self.budget = choices, callees, budget
        self.has_local, self.has_vector, self.has_long_loop = choices.one_in(3), choices.one_in(6), False

    def index(self, place, extent):
        choices = self.choices
        forms = [str(choices.below(extent)), f"n % {extent}", f"m % {extent}"]
        for name in place.counters[-2:]:
            forms += [f"{name} % {extent}", f"({name} + 1) % {extent}"] if name[0] != "k" else [name, f"{name} + 1"] * 2
        return choices.or_simply(choices.pick(*forms), "0")

    def cells(self, place):
        """What the thread may read and write."""
        return [f"own[{self.index(place, 4)}]"] * 3 * self.has_local + [f"v[{self.index(place, 4)}]"] * self.has_vector

    def readable(self, place):
        return [f"x[{self.index(place, 4)}]"]

    def term(self, place):
        return self.choices.pick(*_FLOATS, *_FLOATS, *self.cells(place), *self.readable(place))

    def number(self, place, depth=0):
        choices = self.choices
        if depth > 1 or choices.below(4) < 1 + 2 * depth:
            return choices.or_simply(self.term(place), "a")
        first, second = self.number(place, depth + 1), self.number(place, depth + 1)
        forms = [*_FORMS, *["math.sqrt(1 + ({}) ** 2) * {}", "math.sin({}) * {}"] * choices.one_in(8)]
        forms.append(f"({{}} if {self.condition(place)} else {{}})")
        return choices.or_simply(choices.pick(*forms).format(first, second), first, second)

    def condition(self, place, is_uniform=False):
        forms = ["n > 1", "n % 2", *(f"{name} == 1" for name in place.counters if name != "i")]
        if not is_uniform:
            forms += ["m % 2", "m < 2", f"{self.term(place)} > 0", f"{self.term(place)} < {self.term(place)}"]
        return self.choices.pick(*forms)

    def block(self, place, most=2):
        lines = []
        for _ in range(self.choices.between(1, most)):
            lines += self.choices.or_simply(self.statement(place), [])
        return lines

    def weights(self, place):
        nests = place.depth < 3 and self.budget > 0
        weights = {"assign": 8, "branch": 2 * nests, "loop": 6 * nests, "jump": 3 * bool(place.depth and place.jumps)}
        weights["count"] = 1
        return weights | {"vector": 2 * self.has_vector, "swap": self.has_local, "call": 8 * bool(self.callees)}

    def statement(self, place):
        self.budget -= 1
        return getattr(self, self.choices.weighted(self.weights(place)))(place)

    def assign(self, place):
        target = self.choices.pick(*_FLOATS, *self.cells(place))
        return [f"{target} {self.choices.pick('=', '=', '+=', '+=', '*=', '-=')} {self.number(place)}"]

    def count(self, place):
        return [f"m = (m + 1 + ({self.term(place)} > 0)) % 4"]

    def vector(self, place):
        forms = ("v = v * {}", "v += v[::-1] * {}", "c = v @ v * {}", "v[1:] = v[:3] * {}", "b = v.max() * {}")
        return [self.choices.pick(*forms).format(self.term(place))]

    def swap(self, place):
        fresh = ["own = gw.local(gw.f64, 4)", "own[0], own[1], own[2], own[3] = c, b, a, b"]
        return self.choices.pick(["own, spare = spare, own"], ["a, b = b, a"], *[fresh] * (not place.depth))

    def call(self, place):
        name, arguments = self.callees.pop(), f"{self.term(place)}, {self.term(place)}, x, n, m"
        forms = ("{}({})", "gw.grad({})({})", "gw.grad({}, 1)({})", "gw.vjp(lambda p: {}(p * {}), c)[1](b)[0]")
        return [f"{self.choices.pick(*_FLOATS)} += {self.choices.pick(*forms).format(name, arguments)}"]

    def _inside(self, place, is_uniform, **changes):
        return place._replace(depth=place.depth + 1, is_uniform=place.is_uniform and is_uniform, **changes)

    def _keeps_together(self, place):
        return place.is_uniform and place.waits_later and not self.choices.one_in(3)

    def branch(self, place):
        is_uniform = self._keeps_together(place)
        inner = self._inside(place, is_uniform, jumps=place.jumps * (is_uniform or not place.waits_later))
        inner = inner._replace(waits_later=inner.waits_later and is_uniform)
        body = self.block(inner)
        lines = [f"if {self.condition(place, is_uniform)}:", *_indented(body)]
        return [*lines, "else:", *_indented(self.block(inner))] if self.choices.one_in(2) else lines

    def jump(self, place):
        jump = self.choices.pick(*place.jumps)
        ending = self.ending(place) if jump == "return" else [jump]
        before = self.choices.or_simply(self.assign(place) * self.choices.one_in(3), [])
        return [f"if {self.condition(place, place.waits_later)}:", *_indented(before + ending)]

    def loop(self, place):
        choices, is_uniform = self.choices, self._keeps_together(place)
        kind = choices.weighted({"short": 5, "any": 4, "while": 2, "long": int(not (place.depth or is_uniform))})
        name, stop = choices.fresh("k" if kind == "short" else "j"), choices.pick("n", *["m"] * (not is_uniform))
        returns = ("return",) * ("return" in place.jumps and (is_uniform or not place.waits_later))
        inner = self._inside(place, is_uniform, counters=(*place.counters, name), waits_later=is_uniform)
        body = self.block(inner._replace(jumps=("break", "continue", *returns)), 3)
        if kind == "while":
            test = choices.pick(f"{name} < {stop}", "True", f"{name} < 3 and ({self.condition(place, is_uniform)})")
            leave = [f"if {name} > {stop}:", "    break"] * (test == "True")
            return [f"{name} = 0", f"while {test}:", *_indented([f"{name} += 1", *leave, *body])]
        if kind == "long":  # For more turns than one chunk of checkpoints holds. The numbers must stay small.
            body = ["a, b = a / (1 + a * a) + 0.1 * b, b / (1 + b * b)", *body]
            return [f"for {name} in range(33 + n):", *_indented(body)]
        short = ("3", "2", stop, f"1, {stop}", "2, -1, -1", f"{stop} - 1, -1, -1", "0, 3, 2", f"{stop}, 3")
        outer = [f"{x} % 3" for x in place.counters[-1:] if x != "i"]
        others = (f"{stop} + 1", f"{stop}, 6, 2", f"-2, {stop}", f"0, 4, {stop} + 1", f"4, 0, -1 - {stop}", *outer)
        lines = [f"for {name} in range({choices.pick(*short if kind == 'short' else others)}):", *_indented(body)]
        return [*lines, "else:", *_indented(self.assign(place))] if choices.one_in(8) and not is_uniform else lines

    def ending(self, place):
        return [f"return {self.choices.pick('a * b + c', 'a + b * c', 'a + b + c')} + {self.term(place)}"]

    def beginning(self):
        return ["c = a - b"]

    def lines(self, place):
        body = [*self.block(place), *self.block(place)]
        while self.callees:
            body += self.choices.or_simply(self.call(place), [])
        body += self.ending(place)
        text, lines = "\n".join(body), self.beginning()
        for name in ("own", "spare") if "spare" in text else ("own",) * ("own" in text):
            lines += [f"{name} = gw.local(gw.f64, 4)", f"{name}[0], {name}[1], {name}[2], {name}[3] = a, b, c, 0.5"]
        return _indented(lines + ["v = gw.array([a, b, c, a])"] * self.has_vector + body)


class _KernelBody(_Body):
    def __init__(self, choices, callees, waits, size):
        super().__init__(choices, callees, choices.between(2, 5))
        self.waits, self.size = waits, size
        self.has_room, self.has_tile = waits and choices.one_in(2), waits and choices.one_in(10)
        self.has_rows, self.is_square = choices.one_in(5), choices.one_in(3)
        self.may_have_returned = self.returns_early = not (self.has_room or self.has_tile) and choices.one_in(6)

    def cells(self, place):
        cells = super().cells(place) + ["w[i]"] * 4 * place.has_element
        if place.phase == "own":
            cells += [f"{name}[g, {self.index(place, 4)}]" for name in "yyz"] + ["room[t]"] * 3 * self.has_room
            cells += [f"row[{self.index(place, 4)}]"] * 3 * self.has_rows
        return cells

    def _anyones(self, place):
        thread = self.choices.pick(f"(t + 1) % {self.size}", "0", f"{self.size - 1} - t", self.index(place, 4))
        thread = f"({thread}) % {self.size}"
        return ("room", thread) if self.has_room else ("y", f"(g - t + {thread}, {self.index(place, 4)})")

    def readable(self, place):
        others = ["{}[{}]".format(*self._anyones(place))] * 8 * (place.phase == "read")
        return [*super().readable(place), "s", "x[g]" if self.size <= 2 else "x[g % 4]", *others]

    def weights(self, place):
        waits = place.waits_later and place.is_uniform
        weights = {"add": 12 if place.phase == "add" else 1, "share": int(not (place.depth or self.may_have_returned))}
        weights |= {"phase": 8 * (waits and place.phase == "own" and self.budget > -2), "collective": 4 * waits}
        weights["rows"] = 4 * (self.has_rows and place.phase == "own")
        return super().weights(place) | weights | {"tiles": 12 * (waits and self.has_tile)}

    def add(self, place):
        array, index = self._anyones(place) if place.phase == "add" else ("sums", self.index(place, 4))
        if place.phase == "own" and self.choices.one_in(3):
            array, index = "y", f"(g, {self.index(place, 4)})"
        return [f"gw.atomic.{self.choices.pick('add', 'add', 'sub')}({array}, {index}, {self.number(place)})"]

    def count(self, place):
        return self.choices.pick(super().count(place), ["m, counts[g] = counts[g], (m + 1) % 4"], ["m = counts[g]"])

    def rows(self, place):
        forms = ("row, other = other, row", "row = y[g] if {1} else z[g]", "row[1:] = other[:3] * {0}", "row *= {0}")
        return [self.choices.pick(*forms).format(self.choices.pick(*_FLOATS), self.condition(place))]

    def share(self, place):
        inner = self._inside(place, False, counters=("i",), jumps=("continue",), waits_later=False, has_element=True)
        flat, square = ["for i in gw.grid.range(len(w)):"], ["for u, i in gw.grid.range((2, 3)):", "    i += 3 * u"]
        return [*(square if self.is_square else flat), *_indented(self.block(inner, 3))]

    def phase(self, place):
        inner = place._replace(phase=self.choices.pick("read", "read", "add"), jumps=())
        barrier = self.choices.pick("gw.barrier()", "gw.block.sync()")
        return [barrier, *self.block(inner), barrier]

    def collective(self, place):
        rarer = ["grid"] * self.choices.one_in(6) + ["warp.split(2)"] * (self.size % 2 == 0)
        scope = self.choices.pick("block", "warp", "warp", *rarer)
        calls = _SCOPE_CALLS[:3] if scope == "grid" else _SCOPE_CALLS + _WARP_CALLS * (scope == "warp")
        call = self.choices.pick(*calls).format(self.term(place))
        return [f"{self.choices.pick(*_FLOATS)} {self.choices.pick('=', '+=', '*=')} gw.{scope}.{call}"]

    def tiles(self, place):
        mine, choices = "tiles[gw.block.index]", self.choices
        change = f"tile = {choices.pick(*_TILE_FORMS).format(choices.pick('s', '0.5', 'x[1]'))}"
        move = choices.pick(
            f"gw.block.store({mine}, tile)", f"tile += gw.block.load({mine}, (2, 2))", "c += tile[1, 0]"
        )
        return [change, move]

    def beginning(self):
        lines = ["t, g = gw.block.rank, gw.grid.rank", "a, b, c, m = x[g % 4], y[g, 0], s, counts[g]"]
        lines += [f"room = gw.shared(gw.f64, {self.size})", "room[t] = a"] * self.has_room
        lines += ["row, other = y[g], z[g]"] * self.has_rows
        lines += ["if t == 1:", "    counts[g] = 0", "    return"] * self.returns_early
        return lines + ["tile = gw.block.load(x.reshape(2, 2), (2, 2))"] * self.has_tile

    def ending(self, place):
        self.may_have_returned = True
        total = self.choices.pick("a * b + c", "a + b * c", "a + b + c", "a")
        return [f"y[g, 3] {self.choices.pick('=', '+=')} {total} + {self.term(place)}", "return"]

    def lines(self, place):
        if self.waits and self.choices.one_in(3):  # Once the barriers are over, any thread may return.
            ending, after = self.ending, self.block(place._replace(waits_later=False, depth=1))
            self.ending = lambda at: [*after, *ending(at)] if at is place else ending(at)
        return super().lines(place)


def _function(choices, name, callees=()):
    body = _Body(choices, list(callees), choices.between(1, 3))
    return [f"def {name}(a, b, x, n, m):", *body.lines(_Place(jumps=("return",)))]


def _in_a_kernel(choices):
    """The kernel gives a function's value and its gradient."""
    is_nested = choices.one_in(4)
    return [
        *(_function(choices, "inner") if is_nested else []),
        *_function(choices, "outer", ["inner"] * is_nested),
        "@gw.kernel",
        "def differentiate(points, x, counts, n, out):",
        "    g = gw.thread_idx.x",
        "    found = gw.value_and_grad(outer, (0, 1))(points[g, 0], points[g, 1], x, n, counts[g])",
        "    out[g, 0], (out[g, 1], out[g, 2]) = found",
    ]


def _launched(choices):
    (grid, block), has_callee = choices.pick(*_LAUNCHES), choices.one_in(8)
    size, waits = block if isinstance(block, int) else 4, block != 1 and (block == 34 or choices.one_in(2))
    body = _KernelBody(choices, ["inner"] * has_callee, waits, size)
    views = [
        "x, y, z",
        "x, y, z",
        "x, y, y",
        "x, y[:, ::-1], y",
        "x[::-1], y, z[::-1]",
        "gw.ops.broadcast_to(x[1:2], (4,)), y, z",
    ]
    views += ["y[0], y, z", "y[0, ::-1], y, y", "z[0], y[:, ::-1], z"] * (size == 1)
    chosen = choices.or_simply(choices.pick(*views[: 4 if body.has_tile else None]), views[0])
    wanted = choices.pick("x y z w sums tiles s", "x y z w sums tiles s", "x", "y w", "s", "x z")
    return [
        f"LAUNCH, WANTED = {(grid, block)}, {wanted!r}",
        f"def views(x, y, z): return {chosen}",
        *(_function(choices, "inner") if has_callee else []),
        f"@gw.kernel(checked={choices.one_in(2)})",
        "def kernel(x, y, z, w, sums, tiles, s, counts, n):",
        *body.lines(_Place(jumps=("return",), waits_later=waits)),
    ]


def write_program(choices):
    lines = (_in_a_kernel if choices.below(5) < 2 else _launched)(choices)
    return "\n".join(["import math", "import numpy as np", "import gridwork as gw", *lines, ""])
