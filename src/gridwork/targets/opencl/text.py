"""OpenCL C as text: types, literals, and indented lines."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gridwork.core.arithmetic import to_bits
from gridwork.core.dtypes import DType, bool_

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}


def c_type(dtype: DType) -> str:
    if dtype is bool_:
        return "bool"
    if dtype.is_float:
        return "float" if dtype.bits == 32 else "double"
    return "u" * (dtype.kind == "u") + _INTEGERS[dtype.bits]


def stored_type(dtype: DType) -> str:
    """The C type of an element in memory. OpenCL gives `bool` no size."""
    return "uchar" if dtype is bool_ else c_type(dtype)


def literal(number: Any, dtype: DType) -> str:
    if dtype is bool_:
        return "true" if number else "false"
    if dtype.is_float:
        if not math.isfinite(number):
            return f"as_{c_type(dtype)}({to_bits(number, dtype):#x}{'u' if dtype.bits == 32 else 'ul'})"
        text = repr(float(number)) if dtype.bits == 64 else f"{dtype.dtype.type(number)!s}f"
    elif dtype.bits < 32:
        return f"({c_type(dtype)}){number}"
    else:
        suffix = "u" * (dtype.kind == "u") + "l" * (dtype.bits == 64)
        text = f"{number + 1}{suffix} - 1" if number == dtype.min and number else f"{number}{suffix}"
    return f"({text})" if text.startswith("-") else text


class Lines:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1

    def add(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    @contextmanager
    def braces(self, heading: str = "") -> Iterator[None]:
        self.add(f"{heading} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")
