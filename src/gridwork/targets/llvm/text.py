"""Writes LLVM IR as text, which LLVM parses faster than Python could build it any other way."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gridwork.core.dtypes import DType, bool_, f32

LIKELY, UNLIKELY = (f', !prof !{{!"branch_weights", i32 {a}, i32 {b}}}' for a, b in ((2000, 1), (1, 2000)))
# Functions that pass vectors to each other must agree on these.
CPU_ATTRIBUTES = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'


class Operand(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


TRUE, FALSE = Operand("i1", "true"), Operand("i1", "false")


def scalar_type(dtype: DType) -> str:
    return ("float" if dtype is f32 else "double") if dtype.is_float else f"i{dtype.bits}"


def literal(number: Any, dtype: DType) -> str:
    if dtype.is_float:
        return "0x" + struct.pack(">d", number).hex()
    return str(bool(number)).lower() if dtype is bool_ else str(dtype.signed.wrap(number))


def word(number: int) -> Operand:
    return Operand("i64", str(number))


def quoted(data: bytes) -> str:
    """A string in which nothing is special to LLVM."""
    return (
        '"' + "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in data) + '"'
    )


class Code:
    """The body of one function, and the module-level text that it needs."""

    def __init__(self) -> None:
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.globals: dict[Any, str] = {}
        self.metadata: list[str] = []
        self.label = "start"
        self._scratch: dict[tuple[str, int], Operand] = {}
        self._shared: dict[str, str] = {}  # The name of the function that has each text.
        self._number = itertools.count().__next__

    def fresh(self, stem: str) -> str:
        return f"{stem}{self._number()}"

    def do(self, text: str) -> None:
        self.lines.append(text)

    def emit(self, type: str, text: str) -> Operand:
        name = f"%v{self._number()}"
        self.lines.append(f"{name} = {text}")
        return Operand(type, name)

    def binary(self, instruction: str, a: Operand, b: Operand) -> Operand:
        return self.emit(a.type, f"{instruction} {a}, {b.name}")

    def compare(self, predicate: str, a: Operand, b: Operand) -> Operand:
        """Compare two operands. `predicate` is such as "icmp eq"."""
        result = a.type.rpartition(" ")[0] + " i1>" if a.type.startswith("<") else "i1"
        return self.emit(result, f"{predicate} {a}, {b.name}")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self.emit(a.type, f"select {condition}, {a}, {b}")

    def convert(self, instruction: str, value: Operand, type: str) -> Operand:
        return value if value.type == type else self.emit(type, f"{instruction} {value} to {type}")

    def call(self, type: str, function: str, *arguments: Any) -> Operand:
        return self.emit(type, f"call {type} @{function}({', '.join(map(str, arguments))})")

    def element(self, pointer: Operand, type: str, index: Operand, flags: str = "") -> Operand:
        lanes = index.type.startswith("<") and not pointer.type.startswith("<")
        result = f"{index.type.rpartition(' ')[0]} {pointer.type}>" if lanes else pointer.type
        return self.emit(result, f"getelementptr {flags}{type}, {pointer}, {index}")

    def alloca(self, type: str, alignment: int = 8) -> Operand:
        name = self.fresh("%slot")
        self.entry.append(f"{name} = alloca {type}, align {alignment}")
        return Operand("ptr", name)

    def scratch(self, type: str, number: int = 0) -> Operand:
        """A slot that is needed only briefly, and so is shared. LLVM is slow to merge thousands of slots."""
        if (type, number) not in self._scratch:
            self._scratch[type, number] = self.alloca(type, 64)
        return self._scratch[type, number]

    def load(self, type: str, pointer: Operand, alignment: int | None = None) -> Operand:
        return self.emit(type, f"load {type}, {pointer}" + (f", align {alignment}" if alignment else ""))

    def store(self, value: Operand, pointer: Operand, alignment: int | None = None) -> None:
        self.do(f"store {value}, {pointer}" + (f", align {alignment}" if alignment else ""))

    def begin(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def jump(self, label: str, suffix: str = "") -> None:
        self.lines.append(f"br label %{label}{suffix}")

    def branch(self, condition: Operand, if_true: str, if_false: str, odds: str = "") -> None:
        self.lines.append(f"br {condition}, label %{if_true}, label %{if_false}{odds}")

    def jump_unless(self, condition: Operand, label: str, odds: str = "") -> None:
        onward = self.fresh("on")
        self.branch(condition, onward, label, odds)
        self.begin(onward)

    def phi(self, incoming: list[tuple[Operand, str]]) -> Operand:
        type = incoming[0][0].type
        return self.emit(type, f"phi {type} " + ", ".join(f"[{value.name}, %{label}]" for value, label in incoming))

    @contextmanager
    def only_if(self, condition: Operand, odds: str = "") -> Iterator[None]:
        end = self.fresh("end")
        self.jump_unless(condition, end, odds)
        yield
        self.jump(end)
        self.begin(end)

    @contextmanager
    def counting(self, count: Operand, may_unroll: bool = False) -> Iterator[Operand]:
        """A loop from 0 up to `count`, which is not 0."""
        counter, head, end = self.alloca("i64"), self.fresh("count"), self.fresh("end")
        self.store(word(0), counter)
        self.jump(head)
        self.begin(head)
        index = self.load("i64", counter)
        yield index
        following = self.binary("add nuw nsw", index, word(1))
        self.store(following, counter)
        self.branch(self.compare("icmp ult", following, count), head, end, self.unroll_hint(None if may_unroll else 1))
        self.begin(end)

    @contextmanager
    def each_bit(self, bits: Operand, may_unroll: bool = False) -> Iterator[Operand]:
        """A loop over the set bits of an `i32`, lowest first. It gives the bit's number as an `i64`."""
        remaining, head, end = self.alloca("i32"), self.fresh("bit"), self.fresh("end")
        self.store(bits, remaining)
        self.jump(head)
        self.begin(head)
        left = self.load("i32", remaining)
        self.jump_unless(self.compare("icmp ne", left, Operand("i32", "0")), end)
        self.store(self.binary("and", left, self.binary("add", left, Operand("i32", "-1"))), remaining)
        yield self.convert("zext", self.call("i32", "llvm.cttz", left, "i1 true"), "i64")
        self.jump(head, self.unroll_hint(None if may_unroll else 1))
        self.begin(end)

    def either(self, condition: Operand, if_true: Any, if_false: Any, odds: str = "") -> Any:
        """The operand, or None, that one of two callbacks emits."""
        if condition == TRUE or condition == FALSE:
            return if_true() if condition == TRUE else if_false()
        other, end = self.fresh("else"), self.fresh("end")
        self.jump_unless(condition, other, odds)
        first = if_true(), self.label
        self.jump(end)
        self.begin(other)
        second = if_false(), self.label
        self.jump(end)
        self.begin(end)
        return first[0] and self.phi([first, second])

    def unroll_hint(self, factor: int | None) -> str:
        """What follows a loop's back edge to have it unrolled `factor` times."""
        if factor is None:
            return ""
        hint = '!{!"llvm.loop.unroll.disable"}' if factor == 1 else f'!{{!"llvm.loop.unroll.count", i32 {factor}}}'
        name = f"!{len(self.metadata)}"
        self.metadata.append(f"{name} = distinct !{{{name}, {hint}}}")
        return f", !llvm.loop {name}"

    def node(self, text: str) -> str:
        """The name of a new piece of metadata."""
        self.metadata.append(f"!{len(self.metadata)} = {text}")
        return f"!{len(self.metadata) - 1}"

    def table(self, data: bytes, space: str = "") -> str:
        """The name of a constant that holds `data`."""
        if data not in self.globals:
            name = self.fresh("@gridwork_table")
            self.globals[data] = f"{name} = private {space} constant [{len(data)} x i8] c{quoted(data)}, align 64"
        return self.globals[data].partition(" ")[0]

    def call_shared(self, write: Callable[..., Operand | None], *inputs: Operand) -> Any:
        """What `write(code, *inputs)` does, as a call to a function that all who write the same lines share."""
        inner, parameters = Code(), [Operand(item.type, f"%p{index}") for index, item in enumerate(inputs)]
        inner.globals, inner.metadata = self.globals, self.metadata
        result = write(inner, *parameters)
        inner.do(f"ret {result or 'void'}")
        inner.globals, inner.metadata = {}, []
        heading = f"internal {result.type if result else 'void'} @?({', '.join(map(str, parameters))})"
        text = inner.function(f"{heading} {CPU_ATTRIBUTES}")
        if text not in self._shared:
            name = self._shared[text] = self.fresh("shared")
            self.globals[name] = text.replace("@?", f"@{name}")
        if result is None:
            return self.do(f"call void @{self._shared[text]}({', '.join(map(str, inputs))})")
        return self.call(result.type, self._shared[text], *inputs)

    def function(self, heading: str) -> str:
        body = [f"define {heading} {{", "entry:", *self.entry, "br label %start", "start:", *self.lines, "}"]
        return "\n".join([*self.globals.values(), *body, *self.metadata, ""])
