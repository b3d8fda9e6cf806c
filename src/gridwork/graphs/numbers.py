"""Stand-ins for numbers that change from call to call, and a tape of what is done with them."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.guards import same

_ANY: Any = object()


class Tape:
    """Python's arithmetic on some inputs, and each answer that the code went by. It can be done again for others."""

    def __init__(self, examples: Sequence[Any]) -> None:
        self.inputs = [Number(self, place, example, f"${place}") for place, example in enumerate(examples)]
        self._steps: list[tuple[Callable[..., Any], tuple[Any, ...], type, Any]] = []

    def compute(self, function: Callable[..., Any], *operands: Any) -> Number:
        """Note a call. The tape then suits only inputs for which it succeeds, and gives the same type."""
        example = function(*map(example_of, operands))
        self._steps.append((function, operands, type(example), _ANY))
        label = f"{function.__name__}({', '.join(map(label_of, operands))})"
        return Number(self, len(self.inputs) + len(self._steps) - 1, example, label if len(label) < 200 else "...")

    def decide(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Note a call whose answer must stay the same, and give that answer."""
        answer = function(*map(example_of, operands))
        self._steps.append((function, operands, type(answer), answer))
        return answer

    def run(self, inputs: Sequence[Any]) -> list[Any] | None:
        """The value of each `Number`, by its place; or None, if the code would have gone another way or failed."""
        values = list(inputs)
        try:
            for function, operands, kind, expected in self._steps:
                value = function(*[values[x.place] if type(x) is Number else x for x in operands])
                if type(value) is not kind or (expected is not _ANY and not same(value, expected)):
                    return None
                values.append(value)
        except Exception:  # Running the code itself raises it again, from the right line.
            return None
        return values


class Number:
    def __init__(self, tape: Tape, place: int, example: Any, label: str) -> None:
        self.tape, self.place, self.example, self.label = tape, place, example, label

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self.example)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(f"{type(self.example).__name__!r} object has no attribute {name!r}")
        return getattr(self.example if name in ("dtype", "ndim", "shape") else settled(self), name)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if any(isinstance(operand, Tensor) for operand in operands):
            return NotImplemented
        if method == "__call__" and not options and ufunc.nout == 1 and all(map(_is_number, operands)):
            return self.tape.compute(ufunc, *operands)
        return getattr(ufunc, method)(*map(settled, operands), **options)


def value_of(number: Any, values: Sequence[Any]) -> Any:
    return values[number.place] if type(number) is Number else number


def example_of(number: Any) -> Any:
    return number.example if type(number) is Number else number


def label_of(number: Any) -> str:
    return number.label if type(number) is Number else repr(number)


def settled(number: Any) -> Any:
    """The value, which must then stay the same."""
    return decide(_itself, number)


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, which is a `Number` if one of them is."""
    tape = next((operand.tape for operand in operands if type(operand) is Number), None)
    return function(*operands) if tape is None else tape.compute(function, *operands)


def decide(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, which must stay the same for other values of the `Number`s."""
    tape = next((operand.tape for operand in operands if type(operand) is Number), None)
    return function(*operands) if tape is None else tape.decide(function, *operands)


def _itself(number: Any) -> Any:
    return number


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number)


def _method(note: Callable[..., Any], function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: Number, *others: Any) -> Any:
        operands = (*others, self) if is_reflected else (self, *others)
        if all(map(_is_number, others)):
            return note(function, *operands)
        return NotImplemented if isinstance(others[0], Tensor) else function(*map(settled, operands))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(Number, f"__{_name}__", _method(compute, getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _method(compute, getattr(operator, f"__{_name}__"), is_reflected=True))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Number, f"__{_name}__", _method(compute, getattr(operator, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "index"):
    setattr(Number, f"__{_name}__", _method(decide, getattr(operator, _name)))
for _function in (bool, int, float, complex, round, hash, format, divmod, repr, str, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _method(decide, _function))
