"""Writes LLVM IR that works on CPython's objects. Whatever it does not expect, it leaves to the next launcher."""

from __future__ import annotations

import sys
from typing import Any

from gridwork.jit.launch.native import library
from gridwork.jit.launch.native.words import api
from gridwork.targets.llvm.text import Code, Operand, word

NULL = Operand("ptr", "null")
SELF = Operand("ptr", "%self")  # A tuple of `Writer.kept`.
DONE, DECLINE, FAIL = "done", "decline", "fail"  # Labels.
_TYPE_FIELD, _SIZE_FIELD = object.__basicsize__ - 8, object.__basicsize__
_EQUALS = 2


def pointer(address: int) -> Operand:
    return Operand("ptr", f"inttoptr (i64 {address} to ptr)")


def small(number: int) -> Operand:
    return Operand("i32", str(number))


class Writer(Code):
    def __init__(self) -> None:
        super().__init__()
        self.kept: list[Any] = []
        self._owned: list[Operand] = []

    def constant(self, value: Any) -> Operand:
        self.kept.append(value)
        return pointer(id(value))

    def helper(self, value: Any) -> Operand:
        """An object made for this launcher. The text does not show its address, so equal launchers have equal text."""
        self.kept.append(value)
        return self.item(SELF, len(self.kept) - 1)

    def c_call(self, type: str, function: str | int, *arguments: Operand) -> Operand:
        """Call an address, or a function of CPython's by its name."""
        address = getattr(api, function) if isinstance(function, str) else function
        text = f"call {type} {pointer(address).name}({', '.join(map(str, arguments))})"
        if type != "void":
            return self.emit(type, text)
        self.do(text)
        return NULL

    def library(self, function: Any, *arguments: Operand) -> Operand:
        return self.c_call("i64", library.address_of(function), *arguments)

    def expect(self, a: Operand, predicate: str, b: Operand | int, otherwise: str = DECLINE) -> None:
        self.jump_unless(self.test(a, predicate, b), otherwise)

    def test(self, a: Operand, predicate: str, b: Operand | int) -> Operand:
        return self.compare(f"icmp {predicate}", a, Operand(a.type, str(b)) if isinstance(b, int) else b)

    def expect_between(self, number: Operand, least: int, most: int) -> None:
        self.expect(self.binary("sub", number, word(least)), "ule", most - least)

    def expect_is(self, found: Operand, value: Any) -> None:
        self.expect(found, "eq", self.constant(value))

    def expect_type(self, found: Operand, kind: type) -> None:
        self.expect_is(self.field("ptr", found, _TYPE_FIELD), kind)

    def expect_tuple(self, found: Operand, example: tuple[Any, ...]) -> list[Operand]:
        """The items of a tuple that has the example's type and length."""
        self.expect_type(found, type(example))
        self.expect(self.field("i64", found, _SIZE_FIELD), "eq", len(example))
        return [self.item(found, place) for place in range(len(example))]

    def expect_equal(self, found: Operand, value: Any) -> None:
        answer = self.c_call("i32", "PyObject_RichCompareBool", found, self.constant(value), small(_EQUALS))
        self.expect(answer, "eq", 1)

    def expect_true(self, function: Operand, argument: Operand) -> None:
        self.expect_is(self.own(self.python_call(function, argument)), True)

    def at(self, base: Operand, offset: int) -> Operand:
        return self.element(base, "i8", word(offset))

    def field(self, type: str, base: Operand, offset: int) -> Operand:
        return self.load(type, self.at(base, offset))

    def words(self, start: Operand, count: int) -> list[Operand]:
        return [self.field("i64", start, 8 * place) for place in range(count)]

    def item(self, of_tuple: Operand, place: int) -> Operand:
        return self.field("ptr", of_tuple, tuple.__basicsize__ + 8 * place)

    def attribute(self, owner: Operand, name: str) -> Operand:
        return self.own(self.c_call("ptr", "PyObject_GetAttr", owner, self.constant(sys.intern(name))))

    def integer(self, number: Operand) -> Operand:
        overflow = self.scratch("i32")
        value = self.c_call("i64", "PyLong_AsLongLongAndOverflow", number, overflow)
        with self.only_if(self.test(value, "eq", -1)):
            self.expect(self.load("i32", overflow), "eq", 0)
            self.expect(self.c_call("ptr", "PyErr_Occurred"), "eq", NULL)
        return value

    def array(self, values: list[Operand]) -> Operand:
        """Stack memory with each value in a word of its own."""
        start = self.alloca(f"[{len(values)} x i64]", 64)
        for place, value in enumerate(values):
            self.store(value, self.at(start, 8 * place))
        return start

    def python_call(self, function: Operand, *arguments: Operand) -> Operand:
        """A new reference, or null."""
        given = self.array(list(arguments))
        return self.c_call("ptr", "PyObject_Vectorcall", function, given, word(len(arguments)), NULL)

    def own(self, reference: Operand, if_null: str = DECLINE) -> Operand:
        """Take a new reference, which `release` drops."""
        place = self.alloca("ptr")
        self.entry.append(f"store ptr null, {place}")
        self._owned.append(place)
        self.store(reference, place)
        self.expect(reference, "ne", NULL, if_null)
        return reference

    def release(self) -> None:
        for place in self._owned:
            self.c_call("void", "Py_DecRef", self.load("ptr", place))
