"""CPython's objects, for the code that `words.py` compiles."""

from __future__ import annotations

import ctypes
import sys

from gridwork.core import settings
from gridwork.jit.launch import placement
from gridwork.jit.launch.native.words import Word, address_of, api, int32, load8, stack

INVALID = -(2**63)
CONTENTS = object.__basicsize__ // 8  # The word at which a number's own bits start.
_TYPE, _SIZE, _TUPLE_ITEMS, _LIST_ITEMS = CONTENTS - 1, CONTENTS, tuple.__basicsize__ // 8, CONTENTS + 1
_BASIC_SIZE = CONTENTS + 2  # Of a type.
BYTES = bytes.__basicsize__ - 1  # The offset of a `bytes`' first.
_getenv = address_of(ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).getenv)
_DEVICE, _LOG = settings.DEVICE_VARIABLE.encode(), settings.LOG_VARIABLE.encode()


def type_of(value: Word) -> Word:
    return value[_TYPE]


def length(sequence: Word) -> Word:
    return sequence[_SIZE]


def item(of_tuple: Word, index: Word) -> Word:
    return of_tuple[_TUPLE_ITEMS + index]


def items_of(sequence: Word) -> Word:
    """The address of a tuple's or a list's first."""
    return sequence + 8 * _TUPLE_ITEMS if type_of(sequence) is tuple else sequence[_LIST_ITEMS]


def basic_words(value: Word) -> Word:
    return type_of(value)[_BASIC_SIZE] // 8


def pop(of_list: Word) -> Word:
    """The last item, with the list's reference to it."""
    of_list[_SIZE] -= 1
    return of_list[_LIST_ITEMS][of_list[_SIZE]]


def shared(value: Word) -> Word:
    api.Py_IncRef(value)
    return value


def integer(number: Word) -> Word:
    """`INVALID` if it is not an int of 64 bits."""
    if type_of(number) is not int:
        return INVALID
    overflow = stack(1)
    value = api.PyLong_AsLongLongAndOverflow(number, overflow)
    return INVALID if int32(overflow[0]) else value


def attribute(owner: Word, name: Word) -> Word:
    """A borrowed reference, for an attribute that its owner keeps; or 0."""
    value = api.PyObject_GetAttr(owner, name)
    api.Py_DecRef(value)
    return value


def integer_attribute(owner: Word, name: Word) -> Word:
    value = api.PyObject_GetAttr(owner, name)
    number = integer(value) if value else INVALID
    api.Py_DecRef(value)
    return number


def call(function: Word, first: Word, second: Word, third: Word) -> Word:
    """With those of the arguments that are not 0. It gives a new reference, or 0."""
    arguments = stack(3)
    arguments[0], arguments[1], arguments[2] = first, second, third
    return api.PyObject_Vectorcall(function, arguments, (first != 0) + (second != 0) + (third != 0), 0)


def answer(function: Word, first: Word, second: Word) -> Word:
    """The result of a call, borrowed, for a function whose results something else keeps."""
    result = call(function, first, second, 0)
    api.Py_DecRef(result)
    return result


def clone(template: Word) -> Word:
    """A new object with the same slots."""
    made = api.PyType_GenericAlloc(type_of(template), 0)
    if made:
        for index in range(basic_words(template) - CONTENTS):
            made[CONTENTS + index] = shared(template[CONTENTS + index])
    return made


def recover() -> Word:
    """Clear an error that Python will meet again, and explain. But Ctrl-C comes only once: then it gives 0."""
    if api.PyErr_Occurred():
        if not int32(api.PyErr_ExceptionMatches(Exception)):
            return 0
        api.PyErr_Clear()
    return 1


def _hash(text: Word) -> Word:
    total = 0
    while text and load8(text):
        total, text = (total ^ load8(text)) * 0x100000001B3, text + 1
    return total


def device_setting() -> Word:
    """A hash of GRIDWORK_DEVICE, which a program may change as it runs."""
    return _hash(_getenv(_DEVICE))


def log_setting() -> Word:
    return _hash(_getenv(_LOG))


def current_queue() -> Word:
    """That of the innermost `with ctx:`, or 0."""
    queues = attribute(placement.current, "queues")
    return queues[_LIST_ITEMS][length(queues) - 1] if queues and length(queues) else 0
