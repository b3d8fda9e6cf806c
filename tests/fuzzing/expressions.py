"""Writes random expressions. Each has the type asked for, and is the same in all threads of the level asked for."""

from oracle_numbers import TYPES
from scope import BLOCK, THREAD, WARP

INTEGERS = ("i64", "i32", "u32", "u64", "i8", "u8", "i16", "u16")
REALS = ("f32", "f64", "f16", "bf16")
PARTS = {"c64": "f32", "c128": "f64"}
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_SMALL = (1, 2, 0, 3, 4, 5, 7, 8, 15, 16, 31, 32, 33, 63, 64, 100)
_FLOATS = ("1.0", "0.0", "-0.0", "0.5", "-2.5", "0.1", "3", "255.5", "1e-7", "65520.0", "2147483648.0", "1e30", "1e-40")
_INDICES = {
    BLOCK: ("n", "m", "n", "far", "gw.block_idx.x", "gw.block.index", "gw.block_dim.x", "gw.grid_dim.y"),
    WARP: ("(gw.block.rank // 32)", "(gw.block.rank >> 6)"),
    THREAD: (
        *("gw.thread_idx.x", "gw.global_idx.x", "gw.block.rank") * 2,
        *("gw.thread_idx.y", "gw.thread_idx.z", "gw.global_idx.y", "gw.warp.rank", "me"),
    ),
}  # fmt: skip


class Expressions:
    def __init__(self, choices, types, faults):
        self.choices = choices
        self.types = types  # A few, so that a kernel's values meet often.
        self.may_fault = faults != "never"
        self.is_careless = faults == "anywhere"  # Otherwise one bad access does not hide that another went unnoticed.

    def call(self, scope, type):
        """A call of a new helper with no effects."""
        raise NotImplementedError

    def real_type(self):
        type = self.choices.pick(*self.types)
        return PARTS.get(type, type)

    def integer_type(self):
        return self.choices.pick(*(type for type in self.types if type in INTEGERS))

    def literal(self, type):
        """A weak number that `type` can hold."""
        choices = self.choices
        if type == "bool":
            return choices.pick("False", "True")
        if type not in INTEGERS:
            return choices.pick(*_FLOATS)
        cls = TYPES[type]
        if choices.one_in(5):
            edge = choices.pick(cls.most, cls.least, cls.span // 4, 2 ** (cls.bits // 2), 2 ** (cls.bits // 2 - 1))
            return str(int(cls(edge + choices.pick(0, -1, 1, -2, -17, 40))))
        return str(choices.pick(*_SMALL) * (-1 if cls.least and choices.one_in(4) else 1))

    def value(self, scope, type, level=THREAD, depth=2):
        if depth <= 0:
            return self.choices.or_simply(self.leaf(scope, type, level), f"gw.{type}(1)")
        forms = {self.leaf: 3, self.load: 3, self.converted: 2, self.chosen: 1, self.from_integers: 1}
        if type == "bool":
            forms |= {self.comparison: 14, self.logic: 6}
        elif type in INTEGERS:
            forms |= {self.integer_arithmetic: 12, self.mixed: 2, self.index: 10 * (type == "i64")}
        else:
            forms |= {self.real_arithmetic: 10, self.mixed: 2} if type in REALS else {self.complex_arithmetic: 8}
        text = self.choices.weighted(forms)(scope, type, level, depth - 1)
        return self.choices.or_simply(text, self.leaf(scope, type, level), f"gw.{type}(1)")

    def leaf(self, scope, type, level, depth=0):
        choices = self.choices
        for names, odds in ((scope.favourites, 2), (scope.names, 2 if type == "i64" else 6)):
            found = [name.text for name in names if name.type == type and name.level <= level]
            if found and not choices.one_in(odds):
                return choices.pick(*found)
        if choices.one_in(8):
            return f"gw.{type}({self.literal(type)})"
        index = choices.pick(*_INDICES[choices.pick(level, level, BLOCK)])
        return index if type == "i64" else f"gw.{type}({index})"

    def index(self, scope, type="i64", level=THREAD, depth=1):
        """The arithmetic that addresses are made of, which the compiler tries hardest to see through."""
        choices = self.choices
        if depth < 0 or choices.one_in(6):
            return self.leaf(scope, "i64", level)
        a = self.index(scope, type, level, depth - 1)
        form = choices.pick(
            *("({a} + {b})", "({a} + {c})", "({a} - {b})", "({a} - {c})", "({c} - {a})", "({a} * {u} + {b})"),
            *("({a} * {c})", "({a} * {u})", "({a} // {p})", "({a} % {p})", "({a} >> {s})", "({a} << {s})"),
            *("({a} & {c})", "({a} & -{p})", "({a} ^ {c})", "({a} | {c})", "(-{a})", "min({a}, {b})", "max({a}, {c})"),
            *("({a} if {u} > {s} else {b})", "({a} + {u})", "({u} - {a})"),
        )
        makers = {
            "b": lambda: self.index(scope, type, level, depth - 1),
            "c": lambda: self.literal("i64"),
            "u": lambda: self.leaf(scope, "i64", BLOCK),
            "p": lambda: choices.pick(2, 4, 8, 16, 32, 64, 3, 5, 24),
            "s": lambda: choices.between(0, 6),
        }
        return choices.or_simply(form.format(a=a, **_needed(form, makers)), a)

    def integer_arithmetic(self, scope, type, level, depth):
        choices = self.choices
        a = self.value(scope, type, level, depth)
        form = choices.pick(
            *("({a} + {b})", "({a} - {b})", "({a} * {b})", "({a} & {b})", "({a} | {b})", "({a} ^ {b})"),
            *("({a} + {c})", "({a} - {c})", "({c} - {a})", "({a} * {c})", "({a} & {c})", "({a} | {c})"),
            *("({a} // {d})", "({a} % {d})", "({a} // ({b} or {t}(1)))", "({a} % ({b} | 1))", "({a} % max({b}, 1))"),
            *("({a} << {s})", "({a} >> {s})", "({a} << ({b} & {s}))", "({a} >> ({b} & {s}))", "({a} >> max({b}, 0))"),
            *("min({a}, {b})", "max({a}, {b})", "min({a}, {c})", "max({a}, {c})", "(-{a})", "(~{a})", "abs({a})"),
            choices.pick("{t}(gw.clz({a}))", "{t}(gw.ctz({a}))", "gw.mulhi({a}, {b})", "({a} ** 3)", "({a} and {b})"),
        )
        makers = {
            "b": lambda: self.value(scope, type, level, depth - choices.below(2)),
            "c": lambda: self.literal(type),
            "d": lambda: int(self.literal(type)) or 3,
            "s": lambda: choices.pick(1, 2, 3, 7, 8, 15, 31, 32, 63, 64, 127),
        }
        return choices.or_simply(form.format(a=a, t=f"gw.{type}", **_needed(form, makers)), a)

    def real_arithmetic(self, scope, type, level, depth):
        """A product is exact, or is divided by `one`, so that fusing it into a sum cannot change a result."""
        choices = self.choices
        a = self.value(scope, type, level, depth)
        form = choices.pick(
            *("({a} + {b})", "({a} - {b})", "({a} * {b} / one)", "({a} / {b})", "({a} + {c})", "({c} - {a})"),
            *("({a} * {c} / one)", "({c} / {a})", "min({a}, {b})", "max({a}, {b})", "(-{a})", "abs({a})"),
            *("({t}({i} & 15) * {t}({i} % 7) + {a})", "gw.bitcast({w}, {t})", "{t}(gw.{q}({a}))"),
        )
        makers = {
            "b": lambda: self.value(scope, type, level, depth),
            "c": lambda: self.literal(type),
            "i": lambda: self.index(scope, "i64", level, 0),
            "w": lambda: self.value(scope, f"u{TYPES[type].bits}", level, depth),
            "q": lambda: choices.pick("f8e4m3", "f8e5m2"),
        }
        return choices.or_simply(form.format(a=a, t=f"gw.{type}", **_needed(form, makers)), a)

    def complex_arithmetic(self, scope, type, level, depth):
        form = self.choices.pick("({a} + {b})", "({a} - {b})", "(-{a})", "{a}.conjugate()", "{t}(complex({x}, {y}))")
        makers = dict.fromkeys("ab", lambda: self.value(scope, type, level, depth))
        makers |= dict.fromkeys("xy", lambda: self.value(scope, PARTS[type], level, depth))
        return form.format(t=f"gw.{type}", **_needed(form, makers))

    def mixed(self, scope, type, level, depth):
        """An operation on two types, which the oracle promotes for itself."""
        choices = self.choices
        left, right = choices.pick(*INTEGERS), choices.pick(*INTEGERS, *REALS, "bool", "weak")
        a = self.value(scope, left, level, depth)
        b = (
            str(choices.pick(300, -1, -129, 2**31, 2**40))
            if right == "weak"
            else self.value(scope, right, level, depth)
        )
        forms = ["{a} + {b}", "{a} - {b}" if right == "bool" else "{b} - {a}"]  # Python's own bool would give an int.
        if right not in REALS:
            forms += ["{a} * {b}", "{a} ^ {b}"]
        if right not in (*REALS, "bool") and "u64" not in (left, right):
            forms += ["{b} // ({a} | 1)", "{b} % ({a} | 1)", "min({a}, {b})", "max({b}, {a})"]
        return f"gw.{type}({choices.pick(*forms).format(a=a, b=b)})"

    def adaptive(self, scope, level, depth):
        """A finite float that is computed from integers and Python numbers alone."""
        choices = self.choices
        if depth <= 0:
            form = choices.pick("({i} / 3)", "({i} * 0.1)", "({i} / ({j} | 1))", "float({i})", "({i} + 0.5)")
        else:
            form = choices.pick(
                *("({a} + {b})", "({a} - {b})", "({a} * 0.7 + {b})", "({a} * {b} - 1)", "({a} / 7)", "min({a}, {b})"),
                *("max({a}, 2.5)", "abs({a})", "math.sqrt(abs({a}))", "({a} % 2.5)", "({a} // 0.3)", "(-{a})"),
                "({a} if {c} else {b})",
            )
        makers = dict.fromkeys("ab", lambda: self.adaptive(scope, level, depth - 1))
        makers |= dict.fromkeys("ij", lambda: self.value(scope, self.integer_type(), level, 0))
        return form.format(**_needed(form, makers | {"c": lambda: self.value(scope, "bool", level, 0)}))

    def from_integers(self, scope, type, level, depth):
        """An adaptive float whose precision is seen; or one that is exact in `f32`, and may be computed in that."""
        seen = self.adaptive(scope, level, depth)
        if type == "bool":
            other = self.choices.pick(self.adaptive(scope, level, 0), self.leaf(scope, "i64", level), "0.3")
            return f"({seen} {self.choices.pick(*COMPARISONS)} {other})"
        if type in INTEGERS or self.choices.one_in(2):
            return f"gw.{type}({seen if type in INTEGERS else f'gw.f64({seen})'})"
        a, b = (f"({self.index(scope, 'i64', level, 0)} & 63)" for _ in range(2))
        exact = self.choices.pick("{a} / 4 + {b} * 0.5", "min({a} / 8, 3.0) - {b}", "abs(1.5 - {a}) * {b}")
        return f"gw.{type}({exact.format(a=a, b=b)})"

    def converted(self, scope, type, level, depth):
        source = self.choices.pick(*self.types, self.choices.pick(*INTEGERS, *REALS))
        return self._convert(self.value(scope, source, level, depth), source, type)

    def _convert(self, text, source, type):
        if source in PARTS and type not in PARTS:
            text += self.choices.pick(".real", ".imag")
        elif source in REALS and type in INTEGERS and self.choices.one_in(3):
            text = f"gw.i64({self.choices.pick('round', 'math.floor', 'math.ceil')}({text}))"
        return text if source == type else f"gw.{type}({text})"

    def chosen(self, scope, type, level, depth):
        if level == THREAD and scope.depth < 3 and self.choices.one_in(3):
            return self.call(scope, type)
        a, b = (self.value(scope, type, level, depth) for _ in range(2))
        if self.choices.one_in(4):
            return f"({a}, {b}, {self.leaf(scope, type, level)})[{self.index(scope, 'i64', level, 0)} % 3]"
        return self.choices.or_simply(f"({a} if {self.value(scope, 'bool', level, depth + 1)} else {b})", a, b)

    def comparison(self, scope, type, level, depth):
        choices = self.choices
        left = choices.pick("i64", self.real_type())
        a, sign = self.value(scope, left, level, depth + choices.below(2)), choices.pick(*COMPARISONS)
        if left in INTEGERS and choices.one_in(2):
            return f"({a} {sign} {self.literal(left)})"
        b = self.value(scope, self.real_type() if choices.one_in(4) else left, level, depth)
        if choices.one_in(6):
            return f"({a} {sign} {b} {choices.pick(*COMPARISONS)} {self.leaf(scope, left, level)})"
        return f"({a} {sign} {b})"

    def logic(self, scope, type, level, depth):
        a, b = (self.value(scope, "bool", level, max(depth, 1)) for _ in range(2))
        sign = self.choices.pick("and", "or", "&", "|", "^", "and not", "==")
        return self.choices.or_simply(f"({a} {sign} {b})", a, b)

    def load(self, scope, type, level, depth):
        memories = [memory for memory in scope.without("total").memories if memory.level <= level]
        memory = self.choices.pick(*[memory for memory in memories if memory.type == type] or memories)
        return self.element(scope, memory, type, level)

    def element(self, scope, memory, type, level):
        index, guard = self.place(scope, memory, level)
        text = f"{memory.name}[{index}]"
        return self._convert(f"({text} if {guard} else gw.{memory.type}(3))" if guard else text, memory.type, type)

    def place(self, scope, memory, level=THREAD, unguarded=None):
        """An index, and the condition under which to use it. Only a kernel that may fault gets wrong ones."""
        choices, indices, guards = self.choices, [], []
        for axis, pattern in enumerate(memory.indices):
            index, extent = pattern, f"{memory.name}.shape[{axis}]"
            if "{}" in pattern:
                free = self.index(scope.without("shared"), "i64", level, choices.below(3) - 1)
                index = pattern.format(free)
            ways = ["0 <= {i} < {n}", "{i} >= 0 and {n} > {i}", "not ({i} < 0 or {i} > {n} - 1)"]
            if pattern == "{}" and not memory.may_be_empty:
                ways += ["{i} % {n}", "{i} % {n}", "min(max({i}, 0), {n} - 1)", choices.pick("0", "-1")]
            if self.is_careless and choices.one_in(4):
                ways = ["{i}", "{i}", "{i} < {n}", "0 <= {i} <= {n}", "-1 <= {i} < {n}"]
            way = "{i}" if pattern == unguarded else choices.pick(*ways)
            is_guard = "<" in way or ">" in way
            indices.append(index if is_guard else way.format(i=index, n=extent))
            guards += [way.format(i=index, n=extent)] * is_guard
        return ", ".join(indices), " and ".join(guards)


def _needed(form, makers):
    return {key: make() for key, make in makers.items() if f"{{{key}}}" in form}
