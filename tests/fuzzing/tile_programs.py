"""Random programs of tiles. `work` runs in each scope of a kernel, and in NumPy as it is."""

import math

from tile_expressions import EXACT, SMALL, Expressions, Tile, converted

_ROUND_BLOCKS, _ODD_BLOCKS = (
    ((128,), (128,), (128,), (256,), (32,), (64,)),
    ((1,), (48,), (96,), (384,), (16, 4), (7, 5)),
)
_LARGEST_ADDEND = 4096


def _indented(lines):
    return [f"    {line}" for line in lines or ["pass"]]


class Writer:
    def __init__(self, choices):
        self.choices, self.make = choices, Expressions(choices)
        self.grid = choices.pick(1, 1, 1, 2)
        self.block = choices.pick(*_ROUND_BLOCKS, *_ODD_BLOCKS * (not self.make.is_tidy))
        warps, kind = -(-math.prod(self.block) // 32), choices.weighted({"block": 8, "warp": 1, "warps": 1})
        first = choices.below(warps)
        self.scope = (
            f"gw.block.warps({first}, {choices.between(first + 1, warps)})" if kind == "warps" else f"gw.{kind}"
        )
        self.scopes = self.grid * (warps if kind == "warp" else 1)
        self.suits_wgmma = kind == "block" and self.make.is_tidy and not choices.one_in(3)
        if self.suits_wgmma:
            self.block, self.make.narrow = (
                choices.pick((128,), (128,), (256,)),
                choices.pick("f16", "bf16", "f16", "f8", "i8"),
            )
        if kind != "block" or math.prod(self.block) < 32:  # Few threads take long to simulate.
            self.make.extents = [min(extent, 32) for extent in self.make.extents]
        self.budget, self.totals, self.loops = choices.between(2, 7), [], 0

    def _variable(self, stem, tile):
        self.make.variables.append(tile._replace(text=self.choices.fresh(stem)))
        return self.make.variables[-1]

    def _define(self):
        make = self.make
        tile = make.tile(make.shape(), make.dtype(), self.choices.between(0, 2))
        return [f"{self._variable('t', tile).text} = {tile.text}"]

    def _total(self):
        """A variable that is only added to, so that its bound holds however often that is."""
        make, dtype = self.make, {"i8": "i32", "f64": "f64"}.get(self.make.narrow, "f32")
        shape = make.shape(2)
        start = make.tile((64, shape[1]) if self.suits_wgmma else shape, dtype, 0, SMALL)
        self.totals.append(total := self._variable("total", start._replace(bound=EXACT[dtype])))
        return [f"{total.text} = {self.choices.pick(f's.zeros({start.shape}, {dtype})', start.text)}"]

    def _output(self, tile):
        make, dtype = self.make, self.choices.pick(tile.dtype, "f32", "f64")
        adds = tile.bound <= _LARGEST_ADDEND and dtype in ("f32", "i32", "f64") and self.choices.one_in(2)
        extents, key, options = make.window(tile.shape, is_store=not adds)
        view = make.array("y", dtype, (self.scopes, *extents))
        if self.loops and not adds:
            view = f"{make.array('y', dtype, (6, self.scopes, *extents))}[{make.numbers[-1]} % 6]"
        return [f"s.{'atomic_add' if adds else 'store'}({view}[w]{key}, {tile.text}{options})"]

    def _store(self):
        return self._output(self.make.tile(self.make.shape(), self.make.dtype(), 2))

    def _assign(self):
        make, choices = self.make, self.choices
        if not (free := [tile for tile in make.variables if tile not in self.totals]):
            return self._add()
        target = choices.pick(*free)
        others = [tile for tile in free if tile[1:] == target[1:] and tile != target]
        if others and choices.one_in(2):
            other = choices.pick(*others)
            return [f"{target.text}, {other.text} = {other.text}, {target.text}"]
        value, other = (make.tile(target.shape, target.dtype, depth, target.bound) for depth in (choices.below(3), 0))
        return [f"{target.text} = {value.text}" + f" if {self._test()} else {other.text}" * choices.one_in(4)]

    def _add(self):
        if not self.totals:
            return self._store()
        make, total = self.make, self.choices.pick(*self.totals)
        product = converted(
            make._product(total.shape, total.dtype, self.choices.below(2)), total.dtype, _LARGEST_ADDEND
        )
        signs = f"np.sign({make.tile((total.shape[0], 1), total.dtype, 1).text})"
        form = self.choices.pick("{0} += {1}", "{0} = {1} + {0}", "{0} = {0} * {2} + {1}")
        return [form.format(total.text, product.text, signs)]

    def _write(self):
        """To memory that loads may read: as a tile, or by each thread."""
        if not self.make.scratch:
            return self._store()
        make, item = self.make, self.choices.pick(*self.make.scratch)
        if self.choices.one_in(3):
            index = ", ".join(f"k * {axis + 1} % {extent}" if axis else "k" for axis, extent in enumerate(item.shape))
            assignment = f"{item.text}[{index}] = (k + {make.number()}) % 3"
            return ["s.sync()", f"for k in s.range({item.shape[0]}): {assignment}", "s.sync()"]
        tile = make.tile(self.choices.pick(item.shape, make.shape(len(item.shape))), item.dtype, 1, SMALL)
        return [f"s.store({item.text}, {tile.text}, at=({make.number()} - 1,{' 0,' * (len(item.shape) - 1)}))"]

    def _test(self):
        make = self.make
        if self.choices.one_in(4):
            return f"{make.tile(make.shape(), 'i32', 0, 64).text}.sum() % 2 == 0"
        return f"{make.number()} {self.choices.pick('>', '==', '<')} {self.choices.between(1, 4)}"

    def _jump(self):
        return [f"if {self._test()}: {self.choices.pick(*['break', 'continue', 'break'] * self.loops, 'return')}"]

    def _if(self):
        lines = [f"if {self._test()}:", *_indented(self._region())]
        return [*lines, "else:", *_indented(self._region())] if self.choices.one_in(2) else lines

    def _steps(self):
        count = self.make.number()
        return self.choices.pick(f"range({count})", "range(5)", f"range({count}, 0, -1)", f"range(0, 6, {count} + 1)")

    def _in_loop(self, counter, first=()):
        self.loops += 1
        self.make.numbers.append(counter)
        lines = self._region(first)
        if self.choices.one_in(6):  # The threads part, once the step's work on tiles is done.
            count = f"{self.make.array('y', 'i32', (self.scopes,))}[w] += 1"
            lines += self.choices.or_simply(["if s.rank != 0: continue", count], [])
        self.make.numbers.pop()
        self.loops -= 1
        return _indented(lines)

    def _for(self):
        counter = self.choices.fresh("step")
        return [f"for {counter} in {self._steps()}:", *self._in_loop(counter)]

    def _pipeline(self):
        make, choices, counter = self.make, self.choices, self.choices.fresh("step")
        shapes = [make.shape() for _ in range(choices.between(1, 2))]
        if self.totals and not choices.one_in(4):
            (m, n), k = choices.pick(*self.totals).shape, choices.pick(*make.extents)
            shapes = [(m, k), choices.pick((k, n), (n, k))] + shapes[:1] * choices.one_in(3)
        steps, outer, make.numbers = (
            self._steps(),
            make.numbers,
            [counter, counter, counter, *make.numbers[-1:], counter],
        )
        loads = [make.load(shape, choices.pick(*[make.narrow] * 5, make.dtype())) for shape in shapes]
        make.numbers, tiles = outer, [tile._replace(text=choices.fresh("got")) for tile in loads]
        fetch = f"lambda {counter}: ({', '.join(tile.text for tile in loads)},)"
        head = f"s.pipeline({steps}, {fetch}, {choices.pick(None, None, 1, 2, 3, 4)})"
        names = ", ".join(tile.text for tile in tiles)
        return [f"for {counter}, ({names},) in {head}:", *self._in_loop(counter, tiles)]

    def _products(self):
        """A pipeline like those of a matrix product or of attention, whose products may overlap its steps."""
        if not self.totals:
            return self._pipeline()
        make, choices, counter = self.make, self.choices, self.choices.fresh("step")
        steps, fetched, lines, before = self._steps(), {}, [], []

        def operand(shape):
            kind, order = choices.weighted({"fetched": 8, "outer": 2, "chained": 3}), choices.pick(1, -1)
            if kind == "chained" and len(fetched) < 3:
                k = choices.pick(16, 32)
                product = Tile(f"({operand((shape[0], k))} @ {operand((k, shape[1]))})", shape, "f32", EXACT["f32"])
                if choices.one_in(2):  # A small stage, which the threads read.
                    view, signs = make.array("x", "f32", (6, shape[1])), choices.fresh("got")
                    fetched[signs] = None, f"s.load({view}[{counter}], {shape[1]})"
                    product = product._replace(text=f"({product.text} * np.sign({signs}))")
                lines.append(f"{(name := choices.fresh('t'))} = {converted(product, make.narrow, SMALL).text}")
                return name
            name, again = choices.fresh("got"), [x for x, (own, _) in fetched.items() if own == shape[::order]]
            if kind == "outer":
                before.append(f"{name} = {make.tile(shape[::order], make.narrow, 0, SMALL).text}")
            elif again and choices.one_in(2):
                name = choices.pick(*again)
            else:
                view = make.array("x", make.narrow, (6, *shape[::order]))
                fetched[name] = (
                    shape[::order],
                    f"s.load({view}[{choices.pick(counter, f'p[{counter}]')}], {shape[::order]})",
                )
            return name + ".T" * (order < 0)

        for total in [choices.pick(*self.totals) for _ in range(choices.pick(1, 1, 2))]:
            (m, n), k = total.shape, choices.pick(32, 32, 16, 64)
            start = choices.pick(total.text, f"{total.text} * np.sign({make.tile((m, 1), total.dtype, 0).text})")
            lines.append(f"{total.text} = {start} + {operand((m, k))} @ {operand((k, n))}")
        fetched = fetched or {"_": (None, "s.arange(1)")}
        fetch = f"lambda {counter}: ({', '.join(text for _, text in fetched.values())},)"
        head = f"for {counter}, ({', '.join(fetched)},) in s.pipeline({steps}, {fetch}, {choices.pick(None, 2, 3, 4)}):"
        tiles = [Tile(name, shape, make.narrow) for name, (shape, _) in fetched.items() if shape]
        parts = [_indented(lines), self._in_loop(counter, tiles) if choices.one_in(2) else []]
        first, second = parts[:: choices.pick(1, 1, -1) if "continue" not in "".join(parts[1]) else 1]
        return [*before, head, *first, *second]

    def _statements(self, count):
        lines = []
        for _ in range(count):
            self.budget -= 1
            kinds = {"define": 3, "assign": 3, "add": 12 if self.loops else 1, "store": 1, "write": 2}
            kinds |= {"jump": 2} if self.loops else {}
            if self.budget > 0:
                kinds |= {"if": 2} | ({"for": 2, "pipeline": 2 if self.loops else 9} if self.loops < 2 else {})
                kinds |= {"products": 15} if self.make.is_tidy and self.loops < 2 else {}
            made = getattr(self, f"_{(kind := self.choices.weighted(kinds))}")()
            lines += made if kind == "define" else self.choices.or_simply(made, [])
        return lines

    def _region(self, first=()):
        known = len(self.make.variables)
        self.make.variables += first
        lines = self._statements(self.choices.between(1, 3))
        return lines + self._close(known)

    def _close(self, known):
        """Store the variables made since there were `known`, and forget them."""
        made, lines = self.make.variables[known:], []
        for tile in made:
            if known == 0 or self.choices.one_in(4 if tile.text.startswith("got") else 2):
                lines += self.choices.or_simply(self._output(tile), [])
        del self.make.variables[known:]
        return lines

    def _scratch(self):
        make, choices, name = self.make, self.choices, self.choices.fresh("m")
        shape, dtype = make.shape(), choices.pick("f32", "f16", "i32")
        view = f"{make.array('y', dtype, (self.scopes, *shape))}[w]"
        make.scratch.append(Tile(name, shape, dtype))
        if self.scope == "gw.warp" or math.prod(shape) > 2048 or choices.one_in(2):
            return [f"{name} = {view}"]
        return [f"{name} = gw.shared({dtype}, {shape})", f"s.store({name}, s.load({view}, {shape}))"]

    def source(self):
        choices = self.choices
        body = self._scratch() if choices.one_in(3) else []
        body += [line for _ in range(choices.pick(1, 1, self.suits_wgmma, 2)) for line in self._total()]
        body += [line for _ in range(choices.between(not self.totals, 2)) for line in self._define()]
        body += choices.or_simply(self._products(), []) if self.suits_wgmma else []
        body += self._statements(choices.between(1, 3) - self.suits_wgmma) + self._close(0)
        words = set("".join(x if x.isalnum() else " " for x in " ".join(body)).split())
        arrays = {name: about for name, about in self.make.arrays.items() if name in words}
        parameters = ", ".join(["p", "order", "n", *arrays])
        number = "gw.warp.index" if self.scope == "gw.warp" else "gw.block_idx.x"
        guard = "if 0 <= s.rank < s.size: " * ("warps" in self.scope)
        return "\n".join([
            "import ml_dtypes, numpy as np, gridwork as gw",
            "f16, f32, f64, i8, i32, i64 = np.float16, np.float32, np.float64, np.int8, np.int32, np.int64",
            "bf16, f8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn",
            f"LAUNCH, SCOPES = {(self.grid, self.block)}, {self.scopes}",
            f"ARRAYS = {{{', '.join(f'{name!r}: ({x[0]}, {x[1]}, {x[2]!r})' for name, x in arrays.items())}}}",
            "def compose(a, b): return a[0] * b[0] % 101, (a[1] * b[0] + b[1]) % 101",
            f"def work(s, w, {parameters}):",
            *_indented(body),
            f"@gw.kernel(checked={not choices.one_in(3)})",
            f"def kernel({parameters}):",
            f"    s = {self.scope}",
            f"    {guard}work(s, {number}, {parameters})",
            "",
        ])  # fmt: skip
