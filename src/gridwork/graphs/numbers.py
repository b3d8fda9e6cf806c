"""A graph's number arguments. Arithmetic on one is done again at each call, so a new value needs no new trace."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any


class Number:
    __array_ufunc__ = None  # So that NumPy's scalars leave arithmetic to this class.

    def __init__(
        self, example: Any, function: Callable[..., Any] | None, operands: tuple[Any, ...], used: set[int]
    ) -> None:
        """With no function, it is the argument whose place and name are `operands`. `used` gains each place whose
        value the traced function looks at, since the graph is then right only for that value.
        """
        self.example, self._function, self._operands, self._used = example, function, operands, used

    def value(self, arguments: Sequence[Any]) -> Any:
        if self._function is None:
            return arguments[self._operands[0]]
        return self._function(*(value_of(operand, arguments) for operand in self._operands))

    def settled(self) -> Any:
        if self._function is None:
            self._used.add(self._operands[0])
        for operand in self._operands:
            settled(operand)
        return self.example

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(f"{type(self.example).__name__!r} object has no attribute {name!r}")
        return getattr(self.example if name in ("dtype", "ndim", "shape") else self.settled(), name)

    def __repr__(self) -> str:
        if self._function is None:
            return self._operands[1]
        return f"{self._function.__name__}({', '.join(map(repr, self._operands))})"


def value_of(number: Any, arguments: Sequence[Any]) -> Any:
    return number.value(arguments) if type(number) is Number else number


def example_of(number: Any) -> Any:
    return number.example if type(number) is Number else number


def settled(number: Any) -> Any:
    return number.settled() if type(number) is Number else number


def _deferred(function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: Number, *others: Any) -> Any:
        if not all(isinstance(other, numbers.Number) for other in others):
            return NotImplemented if hasattr(others[0], "_memory") else _at_once(function, is_reflected)(self, *others)
        operands = (*others, self) if is_reflected else (self, *others)
        return Number(function(*map(example_of, operands)), function, operands, self._used)

    return method


def _at_once(function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: Number, *others: Any) -> Any:
        if others and hasattr(others[0], "_memory"):  # A tensor, which knows what to do with this.
            return NotImplemented
        return function(*map(settled, (*others, self) if is_reflected else (self, *others)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(Number, f"__{_name}__", _deferred(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _deferred(getattr(operator, f"__{_name}__"), is_reflected=True))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Number, f"__{_name}__", _deferred(getattr(operator, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "index"):
    setattr(Number, f"__{_name}__", _at_once(getattr(operator, _name)))
for _function in (bool, int, float, complex, round, hash, format, divmod):
    setattr(Number, f"__{_function.__name__}__", _at_once(_function))
numbers.Number.register(Number)
