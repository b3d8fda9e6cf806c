"""Random expressions of tiles. Each has a bound that keeps it exact, so that the order of a sum does not matter."""

import math
from typing import NamedTuple

# The largest whole number that each type may be asked to hold.
EXACT = {"f32": 1 << 22, "f16": 2048, "bf16": 256, "i32": 1 << 22, "f64": 1 << 22, "i64": 1 << 22, "i8": 127, "f8": 16}
WIDE = ("f32", "i32", "f64", "i64")
SMALL = 4  # The bound of what is in memory, and of what has been wrapped.
_ROUND, _ODD = (16, 32, 16, 32, 64, 8, 48, 128), (1, 2, 3, 5, 7, 12, 17, 24, 33, 40, 100)
_MOST_ELEMENTS = 8192


class Tile(NamedTuple):
    text: str
    shape: tuple
    dtype: str
    bound: int = SMALL


def _with(shape, axis, *extents):
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def converted(tile, dtype, most=math.inf):
    """The tile in that type, wrapped if it might be too large."""
    if tile.bound > min(EXACT[dtype], most):
        tile = Tile(f"({converted(tile, 'i32').text} & 3)", tile.shape, "i32")
    return tile if tile.dtype == dtype else tile._replace(text=f"{tile.text}.astype({dtype})", dtype=dtype)


class Expressions:
    def __init__(self, choices):
        self.choices, self.is_tidy = choices, choices.one_in(2)  # A tidy program can take the quick paths.
        extents = _ROUND[: 5 + choices.below(4)] if self.is_tidy else _ROUND + _ODD
        self.extents = [choices.pick(*extents) for _ in range(choices.between(1, 3 - self.is_tidy))]
        self.extents += [64] * self.is_tidy  # The rows of a warpgroup.
        self.narrow = choices.pick("f16", "f16", "f16", "bf16", "bf16", "f32", "i8", "f8", "f64")
        self.arrays, self.variables, self.numbers, self.scratch = {}, [], ["n", "p[1]", "w"], []

    def shape(self, rank=None):
        rank = rank or self.choices.weighted({2: 8, 1: 2, 3: 1})
        shape = [self.choices.pick(*self.extents) for _ in range(min(rank, 2))]
        shape[0] //= 2 if math.prod(shape) > _MOST_ELEMENTS else 1
        return (*[self.choices.pick(2, 3, 1)] * (rank == 3), *shape)

    def dtype(self):
        return self.choices.pick("f32", "f32", "i32", self.narrow, self.choices.pick(*EXACT))

    def number(self):
        """One from 0 to 5, on which the scope's threads agree."""
        return f"({self.choices.pick(*self.numbers[::-1][:3], *self.numbers)} % 6)"

    def array(self, stem, dtype, shape):
        untidy = ["shifted", "stepped"] * (not self.is_tidy)
        name = self.choices.fresh(stem)
        self.arrays[name] = dtype, shape, self.choices.pick("plain", "plain", "padded", "turned", *untidy)
        return name

    def window(self, shape, is_store=False):
        """The shape of a view that suits this tile, a key for it, and the options of a load or a store."""
        choices, axis = self.choices, self.choices.below(len(shape))
        spare = (0, 0, 16, -8) if self.is_tidy else (0, 0, 1, -1, 16, -3)
        extents, key, options = [max(extent + choices.pick(*spare), 1) for extent in shape], "", ""
        step = choices.pick(shape[axis], 16, 8) if self.is_tidy else choices.pick(shape[axis], 1, 3)
        if (kind := choices.weighted({"start": 3, "slice": 4, "at": 3, "rows": 2})) in ("slice", "at"):
            extents[axis] += step * choices.pick(5, 3)
            offset = f"{self.number()} * {step}"
            corner = _with(["0"] * len(shape), axis, f"{offset} - {choices.pick(0, step, 1)}")
            key, options = (
                (f"[{':, ' * axis}{offset}:]", "") if kind == "slice" else ("", f", at=({', '.join(corner)},)")
            )
        elif kind == "rows":
            extents[0] = max(extents[0], 8)
            rows = [f"order[{self.number()}:]", f"({extents[0] - 1} - s.arange({extents[0]}))"]
            options = f", rows={choices.pick(*rows, *['p', f's.load(p, {shape[0]})'] * (not is_store))}"
            options += f", at=({self.number()} - 2,{' 0,' * (len(shape) - 1)})" * (
                choices.one_in(4) and shape[0] <= 128
            )
        if choices.one_in(6):
            options += choices.or_simply(f", mask={self.mask(shape, 0)}", "")
        return tuple(extents), key, options

    def load(self, shape, dtype):
        choices, (extents, key, options) = self.choices, self.window(shape)
        options += f", fill={choices.pick('1', '-2', '-0.0' if 'f' in dtype else '2')}" * choices.one_in(8)
        view = self.array("x", dtype, extents)
        written = [item for item in self.scratch if len(item.shape) == len(shape)]
        if written and "rows" not in options and choices.one_in(2):
            item = choices.pick(*written)
            view, dtype = item.text + ".T" * choices.one_in(3), item.dtype
        elif choices.one_in(10):
            view = f"{self.array('x', dtype, (6, *extents))}[p[{self.number()}]]"
        return Tile(f"s.load({view}{key}, {shape}{options})", shape, dtype)

    def index(self, shape):
        axis = self.choices.below(len(shape))
        return f"s.arange({shape[axis]})[{', '.join(_with(['None'] * len(shape), axis, ':'))}]"

    def mask(self, shape, depth):
        choices = self.choices
        if depth and choices.one_in(2):
            return f"({self.tile(shape, 'f32', depth - 1).text} > 0)"
        limit = f"{self.number()} * {choices.pick(1, 7, 30)}"
        other = choices.pick(limit, f"{self.index(shape)} + {limit}", f"{limit} - {self.index(shape)} * 2")
        test = f"({self.index(shape)} {choices.pick('<', '<=', '>', '>=', '!=')} {other})"
        return f"({test} {choices.pick('&', '|', '^')} ~{self.mask(shape, 0)})" if choices.one_in(4) else test

    def tile(self, shape, dtype, depth, most=math.inf):
        kinds = {"variable": 6, "load": 3, "formula": 1}
        if depth > 0 and math.prod(shape) <= 2 * _MOST_ELEMENTS:
            kinds |= {"binary": 5, "where": 2, "view": 4, "join": 1, "reduce": 3, "scan": 2, "sort": 1, "map": 1}
            kinds |= {"product": 6 if len(shape) == 2 else 1}
        found = converted(getattr(self, f"_{self.choices.weighted(kinds)}")(shape, dtype, depth - 1), dtype, most)
        plain = f"s.load({self.array('x', dtype, shape)}, {shape})"
        return found._replace(text=self.choices.or_simply(found.text, plain))

    def _load(self, shape, dtype, depth):
        return self.load(shape, dtype)

    def _variable(self, shape, dtype, depth):
        options = []
        for tile in self.variables:
            if tile.shape == shape:
                options += [tile] * (6 if tile.dtype == dtype else 2)
            if tile.shape[::-1] == shape:
                options += [tile._replace(text=f"{tile.text}.T")] * (6 if tile.dtype == dtype else 1)
            elif math.prod(tile.shape) == math.prod(shape):
                options.append(tile._replace(text=f"{tile.text}.reshape{shape}"))
            elif len(tile.shape) == len(shape) and all(map(int.__ge__, tile.shape, shape)):
                options.append(tile._replace(text=f"{tile.text}[{', '.join(f'-{n}:' for n in shape)}]"))
        return self.choices.pick(*options[::-1])._replace(shape=shape) if options else self.load(shape, dtype)

    def _formula(self, shape, dtype, depth):
        if self.choices.one_in(2):
            return Tile(f"s.full({shape}, {self.number()}, {dtype})", shape, dtype, 5)
        return Tile(f"np.broadcast_to({self.index(shape)} + {self.number()}, {shape})", shape, "i64", max(shape) + 5)

    def _narrower(self, shape):
        """A shape that broadcasts to this one."""
        return self.choices.pick(shape, shape, _with(shape, self.choices.below(len(shape)), 1), shape[-1:])

    def _binary(self, shape, dtype, depth):
        choices, dtype = self.choices, dtype if dtype in (*WIDE, "f16") else "f32"
        most = math.isqrt(EXACT[dtype])
        a, b = (self.tile(own, dtype, depth, most) for own in (shape, self._narrower(shape)))
        texts = [a.text, choices.pick(b.text, b.text, b.text, "2")][:: choices.pick(1, -1)]
        form = choices.pick("({} + {})", "({} - {})", "({} * {})", "np.maximum({}, {})")
        return Tile(form.format(*texts), shape, dtype, a.bound * b.bound if "*" in form else a.bound + b.bound)

    def _where(self, shape, dtype, depth):
        a, b = (self.tile(own, dtype, depth) for own in (shape, self._narrower(shape)))
        form = self.choices.pick("np.where({2}, {0}, {1})", "np.where({2}, {1}, {0})")
        return Tile(form.format(a.text, b.text, self.mask(shape, depth + 1)), shape, dtype, max(a.bound, b.bound))

    def _view(self, shape, dtype, depth):
        choices, axis = self.choices, self.choices.below(len(shape))
        extent, skip, extra = shape[axis], ":, " * axis, choices.pick(16, 8, 1, shape[axis])
        source, form = choices.pick(
            (shape[::-1], "{}.T"),
            (shape[::-1], "{}.T"),
            (choices.pick(shape[::-1], (math.prod(shape),)), f"{{}}.reshape{shape}"),
            (_with(shape, axis, extent + extra), f"{{}}[{skip}{choices.pick(f'{extra}:', f':{extent}')}]"),
            (_with(shape, axis, 2 * extent), f"{{}}[{skip}{choices.pick('::2', '1::2', '::-2')}]"),
            (shape, f"{{}}[{skip}::-1]"),
            (_with(shape, axis, 2, extent), f"{{}}[{skip}{choices.below(2)}]"),
            (_with(shape, axis, 1), f"np.broadcast_to({{}}, {shape})"),
        )
        inner = self.tile(source, dtype, depth)
        return inner._replace(text=form.format(inner.text), shape=shape)

    def _join(self, shape, dtype, depth):
        extent = shape[axis := self.choices.below(len(shape))]
        if extent == 1:
            return self.load(shape, dtype)
        first = self.choices.pick(extent // 2, self.choices.between(1, extent - 1))
        a, b = (self.tile(_with(shape, axis, part), dtype, depth) for part in (first, extent - first))
        is_woven = a.shape == b.shape and self.choices.one_in(2)
        form = (
            f"np.stack([{{}}, {{}}], {axis + 1}).reshape{shape}"
            if is_woven
            else f"np.concatenate([{{}}, {{}}], {axis})"
        )
        return Tile(form.format(a.text, b.text), shape, dtype, max(a.bound, b.bound))

    def _reduce(self, shape, dtype, depth):
        choices, name = self.choices, self.choices.pick("sum", "sum", "max", "min", "argmax", "argmin", "any")
        axis, extent = choices.below(len(shape) + 1), choices.pick(*self.extents)
        dtype = dtype if dtype in WIDE else "f32"
        if len(shape) == 1 and shape[0] * extent <= _MOST_ELEMENTS:
            inner = self.tile((*shape[:axis], extent, *shape[axis:]), dtype, depth, 64)
            text = f"{inner.text}.{name}({axis})"
        else:
            inner = self.tile(shape, dtype, depth, 64)
            text = f"{inner.text}.{name}({axis}, keepdims=True)"
            text = (
                f"np.broadcast_to({text}, {shape})" if axis < len(shape) else f"s.full({shape}, {inner.text}.{name}())"
            )
        return Tile(f"{text}.astype({dtype})", shape, dtype, inner.bound * math.prod(inner.shape))

    def _scan(self, shape, dtype, depth):
        choices, axis, dtype = self.choices, self.choices.below(len(shape)), dtype if dtype in WIDE else "i32"
        if choices.one_in(3):  # `compose` does not commute.
            a, b = (self.tile(shape, "i32", depth, 64).text for _ in range(2))
            return Tile(f"gw.scan((abs({a}), abs({b})), compose, {axis})[1]", shape, "i32", 101)
        inner = self.tile(shape, dtype, depth, 64)
        call = choices.pick(f"cumsum({axis}).astype({dtype})", f"scan(np.maximum, {axis})")
        return Tile(f"{inner.text}.{call}", shape, dtype, inner.bound * shape[axis])

    def _sort(self, shape, dtype, depth):
        axis = self.choices.below(len(shape))
        if math.prod(shape) > 1024:
            return self.load(shape, dtype)
        inner = self.tile(shape, dtype if dtype in WIDE else "f16", depth)
        by_place = Tile(f"np.argsort({inner.text}, {axis})", shape, "i64", shape[axis])
        return self.choices.pick(inner._replace(text=f"np.sort({inner.text}, {axis})"), by_place)

    def _map(self, shape, dtype, depth):
        a, b = (self.tile(own, "i32", depth, 64).text for own in (shape, self._narrower(shape)))
        function = self.choices.pick("a if a > b else b - a", "p[(a + b) % 8]", f"a + b * {self.number()}")
        return Tile(f"{a}.map(lambda a, b: {function}, {b}).astype(i32)", shape, "i32", 400)

    def _product(self, shape, dtype, depth):
        choices, recent = self.choices, [x.shape[1] for x in self.variables[-3:] if x.shape[:-1] == shape[:1]]
        k = choices.pick(*recent * 3, *self.extents)
        kind = choices.pick(*[self.narrow] * 6, "f32", "i32")
        if len(shape) > 3 or math.prod(shape[:-2]) > 3 or k * max(shape) > 2 * _MOST_ELEMENTS:
            return self.load(shape, dtype)
        a, b = (self.tile(own, kind, depth - choices.below(2), 5) for own in ((*shape[:-1], k), (k, shape[-1])))
        total = {"i8": "i32", "i32": "i32", "f64": "f64"}.get(kind, "f32")
        form = choices.pick("({} @ {})", "({} @ {})", "s.dot({}, {}, precision='tf32')")
        return Tile(form.format(a.text, b.text), shape, total, a.bound * b.bound * k)
