"""Assignments among views that may overlap, in every kind of memory, against NumPy.

Each thread has its own part of two arguments, which may alias. A bound or an extent is a literal, an argument or a
number that the thread loads, so that each of the compiler, the launch and the kernel gets to decide on overlap.
"""

import math
from typing import NamedTuple

import numpy as np
from comparing_tensors import compare

__all__ = ["compare", "write_program"]


class Number(NamedTuple):
    text: str
    most: int


class Base(NamedTuple):
    """A tensor that views are taken of."""

    text: str
    shape: tuple[int, ...]


ONE = Number("1", 1)


class Writer:
    def __init__(self, choices):
        self.choices = choices
        self.threads, self.launches = choices.pick(1, 1, 3), choices.pick(1, 1, 1, 2)
        self.size = choices.weighted({"small": 30, "medium": 3, "large": 1})
        self.shape = self.choose_shape()
        self.dtype = self.choose_dtype()
        self.is_dense = not choices.one_in(3)
        self.loaded, self.passed = [], []  # For each number, its value by launch, and if loaded, by thread.
        self.first, self.last = ["x, y = a[p], b[p]"], []
        self.bases = [Base("x", self.shape)] * 3 + [Base("y", self.shape)] * 2
        self.elementwise, self.whole = [], []  # What the statement that is being written reads.

    def choose_shape(self):
        between = self.choices.between
        if self.size == "small":
            return tuple(between(2, 6) for _ in range(self.choices.pick(1, 2, 2, 2, 3)))
        if self.size == "medium":
            return self.choices.pick((between(65, 300),), (between(9, 20), between(9, 20)))
        return self.choices.pick((between(520, 1300),), (between(24, 34), between(24, 50)), (between(520, 600), 3))

    def choose_dtype(self):
        return self.choices.pick("np.int32", "np.int32", "np.int64", "np.float64")

    def number(self, low, high):
        between, kind = self.choices.between, self.choices.pick("literal", "literal", "passed", "loaded")
        if kind == "literal" or low == high:
            return Number(str(number := between(low, high)), number)
        if kind == "passed":
            self.passed.append(values := [between(low, high) for _ in range(self.launches)])
            return Number(f"n{len(self.passed) - 1}", max(values))
        self.loaded.append(values := [[between(low, high) for _ in range(self.threads)] for _ in range(self.launches)])
        return Number(f"k{len(self.loaded) - 1}", max(map(max, values)))

    # Memory.

    def add_memory(self, kinds=("local", "shared", "workspace", "swizzled", "registers", "chosen", "flat")):
        kind, shape = self.choices.pick(*kinds), self.shape
        made = {
            "local": f"gw.local(DTYPE, {shape})",
            "shared": f"gw.shared(DTYPE, {(self.threads, *shape)})[p]",
            "workspace": f"gw.workspace(DTYPE, {(self.threads, *shape)})[p]",
            "swizzled": f"swizzled(DTYPE, {(self.threads, *shape)})[p]",
        }
        if kind == "registers" and math.prod(shape) <= 16:
            made[kind] = f"gw.array({np.zeros(shape, int).tolist()}, DTYPE)"
        if kind in made:
            self.first += [f"z = {made[kind]}", "z[...] = x"]
            self.last.append("x[...] = z")
            self.bases = [Base("z", shape)] * 4 + [Base("y", shape)]
        elif kind == "chosen":
            self.first.append(f"z = x if {self.number(0, 1).text} else y")
            self.bases += [Base("z", shape)] * 4
        elif self.is_dense:
            self.first.append("z = x.reshape(-1)")
            self.bases += [Base("z", (math.prod(shape),))] * 3

    # Views.

    def extents(self, base, rank):
        """A shape that fits in `base`."""
        axes = self.some_axes(len(base.shape), rank)
        lows = [1 if self.size == "small" else base.shape[axis] * self.choices.pick(4, 9, 9) // 10 for axis in axes]
        return [self.number(low, base.shape[axis]) for low, axis in zip(lows, axes, strict=True)]

    def some_axes(self, count, wanted):
        axes = list(range(count))
        return [axes.pop(self.choices.below(len(axes))) for _ in range(wanted)]

    def view(self, extents, bases=None):
        """Some view of this shape."""
        bases = bases or self.bases
        for _ in range(40):
            base = self.choices.pick(*bases)
            if base.text == "z" and "z = x.reshape(-1)" in self.first and len(extents) == 2:
                if extents[0].most * extents[1].most <= base.shape[0]:
                    return self.window(base, extents)
            if len(extents) <= len(base.shape):
                axes = self.some_axes(len(base.shape), len(extents))
                if all(extent.most <= base.shape[axis] for extent, axis in zip(extents, axes, strict=True)):
                    return self.sliced(base, dict(zip(axes, extents, strict=True)))
        raise LookupError

    def window(self, base, extents):
        rows, columns = (extent.most for extent in extents)
        pitch = self.choices.between(columns, base.shape[0] // rows)
        start = self.number(0, base.shape[0] - (rows - 1) * pitch - columns)
        return f"window({base.text}, {start.text}, ({extents[0].text}, {extents[1].text}), ({pitch}, 1))"

    def sliced(self, base, extents):
        keys = []
        for axis, length in enumerate(base.shape):
            if axis not in extents:
                keys.append(self.number(0, length - 1).text)
                continue
            count, step = extents[axis], self.choices.pick(1, 1, 1, 2, 3)
            step = step if (count.most - 1) * step < length else 1
            start = self.number(0, length - (count.most - 1) * step - 1).text
            if count.text == str(length):
                keys.append(":")
            else:
                keys.append(f"{start}:{start} + {count.text}" + f" * {step}:{step}" * (step > 1))
        text, kept = f"{base.text}[{', '.join(keys)}]", sorted(extents)
        if list(extents) != kept:
            order = [kept.index(axis) for axis in extents]
            text = f"{text}.T" if order == sorted(order)[::-1] else f"permuted({text}, {order})"
        if extents and self.choices.one_in(4):
            text += f"[{', '.join(self.choices.pick('::-1', '::-1', ':') for _ in extents)}]"
        return text

    # Expressions.

    def operand(self, extents, reads):
        if len(extents) > 1 and self.choices.one_in(4):
            axis = self.choices.below(len(extents))
            key = ", ".join("None" if place == axis else ":" for place in range(len(extents)))
            text = f"{self.view(extents[:axis] + extents[axis + 1 :])}[{key}]"
        else:
            text = self.view(extents)
        reads.append(text)
        return text

    def expression(self, extents, depth):
        kind = self.choices.weighted({"view": 6, "binary": 3 * depth, "matmul": 2, "along": 2, "total": 1})
        if kind == "binary":
            left, right = (self.expression(extents, depth - 1) for _ in range(2))
            form = self.choices.pick("({} + {})", "({} - 2 * {})", "np.maximum({}, {})", "np.where({0} > 0, {1}, 1)")
            return self.choices.or_simply(form.format(left, right), left, right)
        if kind == "matmul" and len(extents) <= 2 <= len(self.shape) and self.size != "large":
            inner = self.number(1, min(*self.shape, 4))
            left, right = self.view([extents[0], inner]), self.view([inner, *extents[1:]])
            self.whole += [left, right]
            return f"({left} @ {right})"
        if kind == "along" and len(self.shape) > 1:
            kept = extents[1:] if len(extents) == len(self.shape) else extents
            self.whole.append(reduced := self.view([self.number(1, min(*self.shape, 4)), *kept]))
            return f"{reduced}.{self.choices.pick('sum', 'max')}(axis=0)"
        text = self.operand(extents, self.elementwise)
        return f"({text} - {self.view(extents)}.min())" if kind == "total" else text

    # Statements.

    def target(self, bases=None):
        base = self.choices.pick(*bases or self.bases)
        extents = self.extents(base, max(len(base.shape) - self.choices.pick(0, 0, 1), 1))
        return extents, self.view(extents, bases)

    def assignment(self):
        (extents, view), self.elementwise, self.whole = self.target(), [], []
        source = self.expression(extents, self.choices.pick(0, 0, 1, 1, 1, 2) if self.size == "small" else 1)
        form = self.choices.pick("{}[...] = {}", "{}[...] = {}", "{}[...] += {}", "np.subtract({1}, {0}, out={0})")
        reads = f"[{', '.join(self.elementwise)}], [{', '.join(self.whole)}]"
        return [f"if IN_NUMPY: oracle.assigns({view}, {reads})", form.format(view, f"value({source})")]

    def swap(self, bases=None):
        extents, first = self.target(bases)
        views = [first, *(self.view(extents, bases) for _ in range(self.choices.pick(1, 1, 2)))]
        targets, values = (
            ", ".join(map(form.format, items))
            for form, items in [("{}[...]", views), ("value({})", [*views[1:], first])]
        )
        return [f"if IN_NUMPY: oracle.swaps({', '.join(views)})", f"{targets} = {values}"]

    def product_in_place(self):
        if len(self.shape) < 2 or self.size == "large":
            raise LookupError
        rows, side = self.number(1, min(self.shape)), self.number(1, min(*self.shape, 4))
        name = self.choices.fresh("m")
        return [f"{name} = {self.view([rows, side])}", f"{name} @= value({self.view([side, side])})"]

    def kinds(self):
        return {self.assignment: 10, self.swap: 3, self.product_in_place: 1}

    def statement(self):
        while True:
            try:
                lines = self.choices.weighted(self.kinds())()
                break
            except LookupError:  # The shape that was chosen fits nowhere else.
                continue
        if self.size == "small" and self.choices.one_in(12):
            return ["for _ in range(2):", *(f"    {line}" for line in [*lines, "x, y = y, x"])]
        if self.choices.one_in(12):
            return [f"if {self.number(0, 2).text}:", *(f"    {line}" for line in lines)]
        return lines

    # The program.

    def placement(self, start):
        """Where an argument starts in a thread's row, and its strides."""
        order = range(len(self.shape))[::-1] if self.is_dense else self.some_axes(len(self.shape), len(self.shape))
        strides, step = [0] * len(self.shape), 1 if self.is_dense else self.choices.pick(1, 1, 2)
        for axis in order:
            strides[axis], step = step, step * self.shape[axis]
            if not self.is_dense and self.choices.one_in(4):
                start, strides[axis] = start + step - strides[axis], -strides[axis]
        return start, tuple(strides)

    def launch(self, number):
        size = math.prod(self.shape)
        first = self.placement(size)
        apart = self.choices.pick(0, 1, -1, self.shape[-1], 2 * size, 2 * size)
        second = (first[0] + apart, first[1]) if self.choices.one_in(2) else self.placement(size + apart)
        table = [[values[number][thread] for values in self.loaded] for thread in range(self.threads)]
        numbers = [values[number] for values in self.passed]
        return {"seed": self.choices.below(1000), "tensors": [first, second], "table": table, "numbers": numbers}

    def program(self):
        if self.choices.one_in(3):
            self.add_memory()
        count = 1 + (self.size == "small" and self.choices.one_in(8))
        body = [line for _ in range(count) for line in self.choices.or_simply(self.statement(), [])]
        loads = [f"k{place} = table[p, {place}]" for place in range(len(self.loaded))]
        lines = ["p = gw.thread_idx.x", *loads, *self.first, *body, *self.last]
        kind = f": gw.Tensor[DTYPE, gw.DYNAMIC, {', '.join(map(str, self.shape))}]" * self.choices.one_in(4)
        parameters = [f"a{kind}", f"b{kind}", "table", *(f"n{place}" for place in range(len(self.passed)))]
        return _TEMPLATE.format(
            settings=(self.threads, self.shape, 5 * math.prod(self.shape), not self.choices.one_in(4)),
            dtype=self.dtype,
            launches=[self.launch(number) for number in range(self.launches)],
            parameters=", ".join(parameters),
            body="\n    ".join(lines),
        )


_TEMPLATE = """\
import numpy as np

import gridwork as gw

THREADS, SHAPE, ROOM, CHECKED = {settings}
DTYPE = {dtype}
LAUNCHES = {launches}


def permuted(t, axes):
    return t.permute(axes) if hasattr(t, "permute") else t.transpose(axes)


def kernel({parameters}):
    {body}
"""


def write_program(choices):
    return Writer(choices).program()
