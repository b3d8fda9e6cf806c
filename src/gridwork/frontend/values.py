"""The values that exist only while a kernel is compiled. Anything else in a variable is a plain Python object."""

from __future__ import annotations

import ast
import inspect
import operator
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gridwork.core.arithmetic import from_bits
from gridwork.core.dtypes import DType, bool_
from gridwork.core.layout.symbolic import Symbolic, known
from gridwork.core.promotion import NumberType, number_type, type_of_constant
from gridwork.frontend import registry
from gridwork.ir.nodes import Value, next_serial


def storage_of(dtype: DType) -> DType:
    """The IR type that holds a number of this type, or one part of it."""
    return dtype.unsigned if dtype.is_float and dtype.bits < 32 else dtype.real


def _forward(function: Callable[..., Any]) -> Any:
    return lambda *operands: registry.replacements[id(function)](*operands)


def _both_ways(function: Callable[..., Any]) -> tuple[Any, Any]:
    return _forward(function), lambda self, other: registry.replacements[id(function)](other, self)


class Scalar(Symbolic):
    """A number in a kernel. A weak one or a bool that is known while compiling is a Python number instead."""

    __slots__ = ("imaginary", "type", "value")
    __array_priority__ = 1000

    def __init__(self, value: Value, type: NumberType, imaginary: Value | None = None) -> None:
        self.value = value
        self.type = type
        self.imaginary = imaginary

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def parts(self) -> list[Value]:
        return [self.value] if self.imaginary is None else [self.value, self.imaginary]

    def _known(self) -> Any:
        number = self.value.constant
        if number is None:
            return None
        if self.imaginary is not None:
            return None if self.imaginary.constant is None else complex(number, self.imaginary.constant)
        return number if self.value.type is self.dtype else decode(number, self.dtype)

    def _select(self, if_true: Any, if_false: Any) -> Any:
        return registry.replacements[id(Symbolic._select)](self, if_true, if_false)

    def _extreme(self, other: Any, greatest: bool) -> Any:
        return registry.replacements[id(max if greatest else min)](self, other)

    def _as_index(self) -> Any:
        return registry.replacements[id(Symbolic._as_index)](self)

    def __bool__(self) -> bool:
        return bool(self._require_known())

    def __index__(self) -> int:
        return operator.index(self._require_known())

    def _require_known(self) -> Any:
        number = self._known()
        if number is None:
            raise TypeError(
                "This needs a value known while compiling, but got one that is known only at run time. "
                "Use a constant, a `gw.Static[...]` parameter or `gw.static(...)`."
            )
        return number

    def __repr__(self) -> str:
        number = self._known()
        return "?" if number is None else repr(number)

    # With these, code that CPython runs, such as a `Layout`'s, can compute with run-time values.
    __add__, __radd__ = _both_ways(operator.__add__)
    __sub__, __rsub__ = _both_ways(operator.__sub__)
    __mul__, __rmul__ = _both_ways(operator.__mul__)
    __truediv__, __rtruediv__ = _both_ways(operator.__truediv__)
    __floordiv__, __rfloordiv__ = _both_ways(operator.__floordiv__)
    __mod__, __rmod__ = _both_ways(operator.__mod__)
    __pow__, __rpow__ = _both_ways(operator.__pow__)
    __and__, __rand__ = _both_ways(operator.__and__)
    __or__, __ror__ = _both_ways(operator.__or__)
    __xor__, __rxor__ = _both_ways(operator.__xor__)
    __lshift__, __rlshift__ = _both_ways(operator.__lshift__)
    __rshift__, __rrshift__ = _both_ways(operator.__rshift__)
    __eq__ = _forward(operator.eq)
    __ne__ = _forward(operator.ne)
    __lt__ = _forward(operator.lt)
    __le__ = _forward(operator.le)
    __gt__ = _forward(operator.gt)
    __ge__ = _forward(operator.ge)
    __neg__ = _forward(operator.neg)
    __pos__ = _forward(operator.pos)
    __invert__ = _forward(operator.invert)
    __hash__ = object.__hash__


def decode(bits: int, dtype: DType) -> Any:
    """The Python number that `bits` stand for."""
    if storage_of(dtype) is dtype:
        return from_bits(bits, dtype)
    return float(dtype.unsigned(bits).view(dtype.dtype))


def scalar(value: Value, dtype: DType | None = None, weak: bool = False) -> Any:
    """Wrap an IR value."""
    if value.constant is not None and (weak or value.type is bool_):
        return value.constant
    return Scalar(value, number_type(dtype or value.type, weak))


NUMBERS = (Scalar, int, float, complex)


def type_of(number: Any) -> NumberType:
    return number.type if isinstance(number, Scalar) else type_of_constant(number)


def own_items(items: Any) -> Any:
    """What a container holds. A user's tuple may have an `__iter__` of its own, which is kernel code."""
    return items if type(items) is tuple or not isinstance(items, tuple) else tuple(tuple.__iter__(items))


def to_python(value: Any) -> Any:
    """`value` with each known `Scalar` in it as a Python number."""
    if type(value) in (tuple, list):
        return type(value)(map(to_python, value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), map(to_python, own_items(value)))
    if isinstance(value, slice):
        return slice(known(value.start), known(value.stop), known(value.step))
    return known(value)


def is_run_time(value: Any) -> bool:
    """Whether CPython cannot be given `value`, because it is or holds something that only a kernel has."""
    if isinstance(value, tuple | list | dict):
        return any(map(is_run_time, value.values() if isinstance(value, dict) else own_items(value)))
    if isinstance(value, slice):
        return is_run_time((value.start, value.stop, value.step))
    return isinstance(known(value), Scalar | TileValue | Closure | Method | Text | MaybeBound | Conflict)


def describe(value: Any) -> str:
    """What `value` is, for an error message."""
    if isinstance(value, Scalar) and not value.type.weak:
        return f"a number of type {value.dtype}"
    if isinstance(value, Scalar):
        return {"f": "a float", "c": "a complex"}.get(value.dtype.kind, "an int")
    if value is None or isinstance(value, DType):
        return "None" if value is None else f"the type {value}"
    if isinstance(value, type | types.ModuleType):
        return f"the {'class' if isinstance(value, type) else 'module'} `{value.__name__}`"
    if inspect.isroutine(value):
        return "a function"
    if getattr(type(value), "_described_by_repr", False):
        return f"`{value!r}`"
    name = "int" if isinstance(value, NegativeLiteral) else public_name(type(value))
    name = getattr(type(value), "described_as", name)
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def public_name(kind: type) -> str:
    """A class's name. One of the library's own subclasses goes by that of the class that users know."""
    is_ours = kind.__module__.startswith("gridwork.")
    shown = next((base for base in kind.__mro__ if is_ours and base.__module__ == "gridwork"), kind)
    return shown.__name__.lstrip("_")


def subject(value: Any) -> str:
    """`describe`, to begin a sentence."""
    text = describe(value)
    return text[0].upper() + text[1:]


@dataclass(eq=False)
class Address:
    """An IR pointer."""

    value: Value


class TileValue:
    """An IR tile. `lib/tiles/` has the class that users see."""

    described_as = "tile"

    def __init__(self, value: Value) -> None:
        self._value = value

    def _apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """`function` of each element of the tiles among `operands`."""
        raise NotImplementedError


class Origins(frozenset[Any]):
    """Names for messages. Where paths meet, the sets are united."""


class NegativeLiteral(int):
    """An index that was written as `-1`, and so counts from the end."""


class _Unbound:
    def __repr__(self) -> str:
        return "unbound"


UNBOUND: Any = _Unbound()


@dataclass(eq=False)
class MaybeBound:
    """A variable that only some paths have assigned."""

    bound: Any
    value: Any


@dataclass(frozen=True)
class Conflict:
    """A variable that has no one type. It is an error only if it is read."""

    reason: str
    advice: str = "Give it one type on every path, or use two variables."


@dataclass(eq=False)
class Closure:
    """A function or lambda that a kernel defines."""

    node: ast.FunctionDef | ast.Lambda
    frame: Any
    defaults: tuple[Any, ...]
    keyword_defaults: dict[str, Any]
    annotations: dict[str, Any]
    serial: int = field(default_factory=next_serial)

    def __repr__(self) -> str:
        return f"<function {getattr(self.node, 'name', 'lambda')}>"


@dataclass(eq=False)
class Method:
    function: Any
    owner: Any

    def __repr__(self) -> str:
        return "<method>"


@dataclass(eq=False)
class Super:
    """What `super()` gives."""

    after: type
    owner: Any


@dataclass(eq=False)
class Formatted:
    """A run-time number inside a `Text`."""

    number: Scalar
    conversion: str = ""
    spec: str = ""


@dataclass(eq=False)
class Text:
    """A string with run-time numbers in it, which only `print` and `assert` can use."""

    pieces: tuple[str | Formatted, ...]
    described_as = "string with run-time numbers in it"

    def __repr__(self) -> str:
        return repr("".join(piece if isinstance(piece, str) else "?" for piece in self.pieces))


# Messages from outside the frontend, CPython's among them, call a value by the name of its class.
Scalar.__name__, Closure.__name__, Method.__name__ = "number", "function", "method"
