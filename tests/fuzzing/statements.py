"""Writes random statements, as lists of lines. Threads wait for each other only where all of them get to."""

import re

from expressions import INTEGERS, PARTS, REALS, Expressions
from scope import BLOCK, THREAD, WARP, Memory, Name, Scope

MOST_REPEATS = 30
_WIDE_INTEGERS = ("i32", "u32", "i64", "u64")
_RANGES = (
    "range({k})", "range({a} % {k})", "range({a} & 3, {b} & 7)", "range({a}, {a} + {k})", "range(n % 6)",
    "range({a}, {a} + {b} % 9, {s})", "range({a}, {a} - {b} % 9, -{s})", "reversed(range({a} % 3, {k}, {s}))",
    "range({a} % 8, {k}, {b} % 3 + 1)", "range({a} % 5, {b} % 5, ({b} & 2) - 1)", "range({a} % 64, 70, 32)",
    "gw.unroll(range({a} % 7), by=2)", "(gw.i64(0), {a})",
)  # fmt: skip
_REPORT = "trace[me] = h"  # `h` is a hash of what a thread has observed.


def indented(lines):
    return ["    " + line for line in lines or ["pass"]]


def mentions(lines, name):
    return re.search(rf"(?<![\w.]){name}\b", "\n".join(lines)) is not None


class Statements(Expressions):
    def __init__(self, choices, types, faults, budget, focus):
        super().__init__(choices, types, faults)
        self.budget = budget  # How many more statements to write.
        self.focus = focus  # The kinds of statement that this kernel has most of.
        self.helpers = {}

    def block(self, scope, most=3):
        lines = self.statement(scope)
        for _ in range(self.choices.below(most)):
            lines += self.statement(scope) if self.budget > 0 else []
        return lines

    def statement(self, scope):
        self.budget -= 1
        forms = {form: weight * (8 if form.__name__ in self.focus else 1) for form, weight in self.forms(scope).items()}
        return self.choices.or_simply(self.choices.weighted(forms)(scope), [])

    def forms(self, scope):
        """How likely each kind of statement is here."""
        nests = self.budget > 0 and scope.can_nest
        loops = nests and scope.repeats < MOST_REPEATS
        acts, in_kernel = not scope.is_pure, scope.result is None
        return {
            self.observe: 4,
            self.assign: 8,
            self.store: 6 * acts,
            self.atomic: 2 * acts,
            self.use_structs: 2 * in_kernel,
            self.move_window: 2 * in_kernel,
            self.jump: 8 if scope.level <= scope.loop_level else 1,
            self.branch: 6 * nests,
            self.match: 1 * nests,
            self.counted_loop: 6 * loops,
            self.while_loop: 3 * (loops and not self.may_fault),
            self.weak_start: 1 * loops,
            self.adaptive_total: 1 * loops,
            self.bound_on_one_path: 1 * nests,
            self.slice: 1 * nests,
            self.scratch: 1 * nests,
            self.closure: 1 * nests,
            self.call_together: 2 * (nests and acts),
            self.between_lanes: 3 * (scope.level <= WARP),
            self.reduce: 1 * (scope.level <= WARP and not self.may_fault),  # It may hold a `while`.
            self.write_shared: 3 * (scope.level == BLOCK),
        }

    def level_within(self, scope):
        return max(scope.level, self.choices.pick(THREAD, BLOCK, THREAD, WARP, BLOCK))

    def _variable(self, scope):
        return self.choices.pick(*(name for name in scope.names if name.is_variable and name.level >= scope.level))

    # Simple statements.

    def hashed(self, text, type):
        if type in PARTS:
            return self.hashed(f"{text}.real", PARTS[type]) + self.hashed(f"{text}.imag", PARTS[type])
        return [f"h = h * 31 + {f'bits_of({text})' if type in REALS else f'gw.i64({text})'}"]

    def observe(self, scope):
        type = self.choices.pick(*self.types, "bool")
        return self.hashed(self.value(scope, type, depth=3), type)

    def assign(self, scope):
        choices, target = self.choices, self._variable(scope)
        if target.type == "i64" and choices.one_in(2):
            step = self.index(scope, "i64", choices.pick(BLOCK, target.level), 0)
            return [f"{target.text} {choices.pick('+=', '-=', '=', '*=')} {step}"]
        value = self.value(scope, target.type, target.level)
        if target.type != "bool" and choices.one_in(3):
            return [f"{target.text} {choices.pick('+=', '-=')} {value}"]
        if choices.one_in(4) and (other := self._variable(scope)) != target:
            return [f"{target.text}, {other.text} = {value}, {self.value(scope, other.type, other.level, 1)}"]
        return [f"{target.text} = {value}"]

    def guarded(self, guard, lines):
        return [f"if {guard}:", *indented(lines)] if guard else lines

    def store(self, scope, memory=None):
        memory = memory or self.choices.pick(*scope.having("output", "local"))
        index, guard = self.place(scope, memory)
        if memory.type in _WIDE_INTEGERS and memory.role == "output" and self.choices.one_in(4):
            kind = self.choices.pick("exchange", "add", "max", "compare_exchange")
            values = [self.value(scope, memory.type, depth=1) for _ in range(1 + (kind == "compare_exchange"))]
            update = f"gw.atomic.{kind}({memory.name}, ({index}), {', '.join(values)})"
            return self.guarded(guard, self.hashed(update, memory.type))
        type = self.real_type() if self.choices.one_in(4) else memory.type
        sign = "+=" if type == memory.type != "bool" and self.choices.one_in(3) else "="
        return self.guarded(guard, [f"{memory.name}[{index}] {sign} {self.value(scope, type)}"])

    def atomic(self, scope):
        memory = self.choices.pick(*scope.having("total"))
        return self._update(scope, memory, memory.name.removeprefix("total_"))

    def _update(self, scope, memory, kind):
        """The old value goes unused, and floats are small and whole, so the order of threads does not matter."""
        index, guard = self.place(scope, memory, self.choices.pick(THREAD, BLOCK))
        value = self.value(scope, memory.type) if memory.type in INTEGERS else f"{self.index(scope)} % 16 - 5"
        return self.guarded(guard, [f"gw.atomic.{kind}({memory.name}, ({index}), {value})"])

    def use_structs(self, scope):
        first, second = (name.type for name in scope.names if name.text.startswith("pair."))
        a, b = self.value(scope, first, depth=1), self.value(scope, second, depth=1)
        forms = [f"pair = Pair({a}, {b})", f"pair = pair + Pair(second={b}, first={a})", f"cell.push({a})"]
        forms += [
            f"cell = Cell({a}, pair.first)",
            f"cell.newer, _ = pair if {self.value(scope, 'bool')} else Pair({a}, {b})",
        ]
        if scope.level <= WARP:
            forms.append(f"pair = gw.warp.shuffle(pair, {self.index(scope)})")
        return [self.choices.pick(*forms)]

    # Control flow.

    def jump(self, scope):
        level, ways = self.level_within(scope), []
        if scope.level <= scope.loop_level and not self.choices.one_in(5):
            level, ways = min(level, scope.loop_level), [["break"], ["continue"]]
        elif scope.level <= scope.return_level:
            level, ways = min(level, scope.return_level), [self.leave(scope)]
        if not ways:
            return self.observe(scope)
        condition = self.value(scope, "bool", level)
        if scope.result is None and self.may_fault and self.choices.one_in(10):
            return [_REPORT, f"assert {condition}"]
        before = self.statement(scope.inside(level)) if self.choices.one_in(3) else []
        return self.guarded(condition, before + self.choices.pick(*ways))

    def leave(self, scope):
        if scope.result is None:
            return [_REPORT, "return"]
        return [f"return {self.value(scope, scope.result, depth=1)}, h"]

    def _ending(self, scope):
        """A block that may end by jumping, whatever happens in it."""
        lines = self.block(scope)
        if scope.level <= scope.loop_level and self.choices.one_in(4):
            lines += self.choices.or_simply([self.choices.pick("break", "continue")], [])
        return lines

    def branch(self, scope):
        choices, level = self.choices, self.level_within(scope)
        condition, inner = self.value(scope, "bool", level), scope.inside(level)
        if level == THREAD and choices.one_in(6) and (target := self._variable(inner)).type not in PARTS:
            condition += f" {choices.pick('and', 'or')} ({target.text} := {self.value(scope, target.type)}) > 1"
        body = self._ending(inner)
        lines = [f"if {condition}:", *indented(body)]
        if choices.one_in(4):
            lines += choices.or_simply(
                [f"elif {self.value(scope, 'bool', level)}:", *indented(self._ending(inner))], []
            )
        if choices.one_in(2):
            lines += choices.or_simply(["else:", *indented(self._ending(inner))], [])
        return choices.or_simply(lines, body)

    def bound_on_one_path(self, scope):
        flag, type = self.choices.fresh("flag"), self.choices.pick(*self.types)
        name = self.choices.fresh("maybe")
        lines = [f"{flag} = {self.value(scope, 'bool')}", *self.guarded(flag, [f"{name} = {self.value(scope, type)}"])]
        return lines + self.statement(scope) + self.guarded(flag, self.hashed(name, type))

    def weak_start(self, scope):
        """In 32 bits or more, where a weak start takes just the type that joins it."""
        choices, level = self.choices, self.level_within(scope)
        total, counter = choices.fresh("sum"), Name(choices.fresh("i"), "i64", level)
        type = choices.pick(*_WIDE_INTEGERS, "f32", "f64")
        inner = scope.inside(level, counter, repeats=scope.repeats * 4)
        update = f"{total} {choices.pick('+=', '-=', '=')} {self.value(inner, type)}"
        body = self.guarded(self.value(inner, "bool") if choices.one_in(2) else "", [update])
        lines = [f"{total} = {choices.pick(0, 1, 100)}", f"for {counter.text} in {self._range(scope, level)}:"]
        return [*lines, *indented(body), *self.hashed(f"gw.{type}({total})", type)]

    def adaptive_total(self, scope):
        """Two floats from integers that a loop carries. All of one is seen, and the other is exact in `f32`."""
        choices, level = self.choices, self.level_within(scope)
        seen, exact, counter = choices.fresh("seen"), choices.fresh("exact"), Name(choices.fresh("i"), "i64", level)
        inner = scope.inside(level, counter, repeats=scope.repeats * 4)
        updates = [f"{exact} += ({self.index(inner)} & 15) / 4", f"{seen} += {self.adaptive(inner, THREAD, 1)}"]
        updates += choices.pick([], [f"{seen} -= {exact}"])
        body = self.guarded(self.value(inner, "bool") if choices.one_in(2) else "", updates)
        lines = [f"{seen} = {exact} = 0.5", f"for {counter.text} in {self._range(scope, level)}:", *indented(body)]
        return [*lines, *self.hashed(f"gw.f32({exact})", "f32"), *self.hashed(f"gw.i64({seen} * 1024)", "i64")]

    def match(self, scope):
        level = self.level_within(scope)
        patterns = ("0", "1 | 3", "2", "_")[self.choices.below(2) : self.choices.between(3, 4)]
        cases = [line for case in patterns for line in [f"case {case}:", *indented(self._ending(scope.inside(level)))]]
        return [f"match {self.index(scope, 'i64', level)} % 5:", *indented(cases)]

    def _loop(self, scope, header, level, *known, first=()):
        """The body may be left by fewer threads at a time than agree on the header."""
        level = max(level, self.level_within(scope))
        inner = scope.inside(level, *known, loop_level=level, repeats=scope.repeats * 4)
        lines = [header, *indented([*first, *self.block(inner, 4)])]
        if self.choices.one_in(4):
            lines += self.choices.or_simply(["else:", *indented(self._ending(scope.inside(level)))], [])
        return lines

    def _range(self, scope, level):
        choices = self.choices
        form = choices.pick(*_RANGES)
        a, b = self.index(scope, "i64", level, 0), self.index(scope, "i64", choices.pick(level, BLOCK), 0)
        return form.format(a=a, b=b, k=choices.between(1, 5), s=choices.between(1, 4))

    def counted_loop(self, scope):
        level = self.level_within(scope)
        span, counter = self._range(scope, level), Name(self.choices.fresh("i"), "i64", level)
        if self.choices.one_in(5):
            counter = Name("x", "i64")  # It lives on after the loop.
        return self._loop(scope, f"for {counter.text} in {span}:", level, counter)

    def while_loop(self, scope):
        level = self.level_within(scope)
        fuel = Name(self.choices.fresh("w"), "i64", level)
        start = f"{fuel.text} = {self.index(scope, 'i64', level, 0)} % 6"
        condition, first = f"{fuel.text} > 0", [f"{fuel.text} -= {self.choices.between(1, 2)}"]
        if self.choices.one_in(3):
            condition += f" and {self.value(scope, 'bool', level)}"
        elif self.choices.one_in(3):
            condition, first = "True", [*first, f"if {fuel.text} < 0:", "    break"]
        return [start, *self._loop(scope, f"while {condition}:", level, fuel, first=first)]

    # Memory that a statement brings into scope.

    def _cuts(self, scope, memory, level):
        def bound():
            return self.choices.pick("", "", "1", "-2", f"{self.index(scope, 'i64', level, 0)} % 9 - 3")

        return ", ".join(f"{bound()}:{bound()}:{self.choices.pick(1, 2, -1, -3, 'n % 2 + 1')}" for _ in memory.indices)

    def slice(self, scope):
        choices, memory = self.choices, self.choices.pick(*scope.having("input"))
        level = max(memory.level, self.level_within(scope))
        view = memory._replace(name=choices.fresh("view"), may_be_empty=True, level=level)
        lines = [f"{view.name} = {memory.name}{choices.pick('', '.T')}[{self._cuts(scope, memory, level)}]"]
        if len(view.indices) == 1 and choices.one_in(2):
            item = Name(choices.fresh("item"), view.type, level)
            return lines + self._loop(scope, f"for {item.text} in {view.name}[:4]:", level, item)
        return lines + self.block(scope.with_memory(view)) + self.look_at(scope, view)

    def move_window(self, scope):
        """A variable that holds a tensor, so that threads may differ in which memory they read."""
        (window,) = (memory for memory in scope.memories if memory.name == "window")
        source = self.choices.pick("a", "twin", "window", f"(a if {self.value(scope, 'bool')} else twin)")
        return [f"window = {source}[{self._cuts(scope, window, self.level_within(scope))}]"]

    def scratch(self, scope):
        memory = Memory(self.choices.fresh("scratch"), self.choices.pick(*self.types), "local", ("{}",), level=THREAD)
        lines = [f"{memory.name} = gw.local(gw.{memory.type}, 3)", f"{memory.name}.fill({self.index(scope)})"]
        return lines + self.store(scope, memory) + self.block(scope.with_memory(memory)) + self.look_at(scope, memory)

    def look_at(self, scope, memory):
        return self.hashed(self.element(scope, memory, memory.type, THREAD), memory.type)

    # Helpers.

    def _helper(self, scope, stem, type, level, is_pure):
        """A call of a new helper, which takes the memory that it uses. It returns a value and its own `h`."""
        choices, name = self.choices, self.choices.fresh(stem)
        parameters = [Name("x", "i64", THREAD, True), Name("y", choices.pick(*self.types), THREAD, True)]
        arguments = [self.value(scope, parameter.type, depth=1) for parameter in parameters]
        inner = Scope(
            tuple(parameters), scope.memories, level, -1, level, type, is_pure, (), scope.depth + 1, scope.repeats
        )
        body = ["h = gw.i64(0)", *self.block(inner), *self.leave(inner)]
        offered = ("n", "m", "far", "one", "me", *(memory.name for memory in scope.memories))
        passed = [text for text in offered if mentions(body, text)]
        self.helpers[name] = [f"def {name}({', '.join([*passed, 'x', 'y'])}):", *indented(body)]
        return f"{name}({', '.join([*passed, arguments[0], 'y=' + arguments[1]])})"

    def closure(self, scope):
        """It changes the variables around it, and may return early."""
        name = self.choices.fresh("closure" if scope.is_pure else "together_closure")
        target = self._variable(scope.but(level=THREAD))
        names = tuple(other._replace(is_variable=other in (target, scope.names[0])) for other in scope.names)
        inner = scope.inside(THREAD, names=names, loop_level=-1, return_level=THREAD, result=target.type)
        changed = ", ".join(dict.fromkeys(("h", "x", target.text)))
        body = [f"nonlocal {changed}", *self.block(inner), *self.leave(inner)]
        call = self.hashed("returned", target.type)
        return [f"def {name}():", *indented(body), f"returned, _ = {name}()", *call]

    def call(self, scope, type):
        call = self._helper(scope, "helper", type, THREAD, is_pure=True)
        return f"{call}[1]" if type == "i64" and self.choices.one_in(2) else f"{call}[0]"

    def call_together(self, scope):
        target = self._variable(scope.but(level=THREAD))
        call = self._helper(scope, "together", target.type, self.level_within(scope), is_pure=False)
        return [f"{target.text}, seen = {call}", "h ^= seen"]

    # Cooperation.

    def between_lanes(self, scope):
        choices, target = self.choices, self._variable(scope.but(level=THREAD))
        kind = choices.pick("shuffle", "shuffle_up", "shuffle_down", "shuffle_xor", "ballot")
        if kind == "ballot":
            ballot = f"gw.i64(gw.warp.ballot({self.value(scope, 'bool')}))"
            return [f"{'per_warp' if scope.result is None else 'x'} = {ballot}", *["gw.warp.sync()"] * choices.below(2)]
        lane = self.index(scope, "i64", choices.pick(THREAD, BLOCK), 0)
        lane = choices.pick(str(choices.between(0, 31)), lane if kind == "shuffle" else f"{lane} % 32")
        return [f"{target.text} = gw.warp.{kind}({self.value(scope, target.type, depth=1)}, {lane})"]

    def reduce(self, scope):
        """Of integers, which give one answer in any order."""
        choices, group = self.choices, self.choices.pick("warp", "block" if scope.level == BLOCK else "warp")
        kind = choices.pick("sum", "min", "max", "any", "all", "scan")
        type = "bool" if kind in ("any", "all") else choices.pick(*_WIDE_INTEGERS)
        return self.hashed(f"gw.{group}.{kind}({self.value(scope, type, depth=1)})", type)

    def write_shared(self, scope):
        choices, (memory,), blind = self.choices, scope.having("shared"), scope.without("shared")
        if choices.one_in(4):
            return ["gw.barrier()"]
        if memory.type in _WIDE_INTEGERS and choices.one_in(3):
            lines = self._update(blind, memory, choices.pick("add", "min", "max", "xor"))
        else:
            own = choices.pick("{r}", "(gw.block.size - 1 - {r})", "({r} ^ 5)", "(2 * {r} + 1)", "({r} - n % 4)")
            own = own.format(r="gw.block.rank")
            indices = (own,) if len(memory.indices) == 1 else (f"({own} // 8)", f"({own} % 8)")
            lines = self.store(blind, memory._replace(indices=indices))
        return ["gw.barrier()", *lines, "gw.barrier()", *self.look_at(scope, memory)]
