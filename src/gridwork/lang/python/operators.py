"""Python's operators: on numbers, on objects with special methods, and on containers."""

from __future__ import annotations

import dataclasses
import enum
import operator
from collections.abc import Callable
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.dtypes import bool_
from gridwork.core.layout.symbolic import known
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate import calls, foreign, iteration
from gridwork.frontend.evaluate.attributes import get_attribute, special_method
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.objects import is_users_dataclass
from gridwork.frontend.registry import builtin
from gridwork.frontend.session import active
from gridwork.frontend.state import Cell
from gridwork.frontend.values import NUMBERS, Scalar, Text, describe, is_run_time, to_python, type_of
from gridwork.lang.math import remainders
from gridwork.lang.numbers import arithmetic
from gridwork.lang.numbers.comparison import compare
from gridwork.lang.numbers.conversion import cast, expect_integer, expect_number

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>", "matmul": "@"}
_SYMBOLS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_ON_NUMBERS = arithmetic.BINARY | {
    operator.floordiv: arithmetic.floor_division("floordiv", "//", remainders.floor_divide),
    operator.mod: arithmetic.floor_division("mod", "%", remainders.modulo),
}


def _try_methods(a: Any, b: Any, name: str, reflected: str) -> Any:
    attempts = [(special_method(a, name), a, b), (special_method(b, reflected), b, a)]
    if type(b) is not type(a) and isinstance(b, type(a)) and attempts[1][0] is not special_method(a, reflected):
        attempts.reverse()  # As in Python, a subclass's own method comes first.
    for method, owner, other in attempts:
        if method and (result := call(method, owner, other)) is not NotImplemented:
            return result
    return NotImplemented


def _unsupported(name: str, a: Any, b: Any) -> TypeError:
    advice = "Use numbers, or a struct that defines it."
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        advice = "Index a tensor to get an element."
    elif hasattr(type(a), "x") or hasattr(type(b), "x"):
        advice = "Use one of its parts, such as `.x`."
    elif name == "matmul":
        advice = "Use tensors, or `*` for numbers."
    return TypeError(f"`{_SYMBOLS[name]}` is not defined between {describe(a)} and {describe(b)}. {advice}")


def _binary(name: str) -> None:
    function = getattr(operator, f"__{name}__")
    on_numbers = _ON_NUMBERS.get(function)

    @builtin(function)
    def rule(a: Any, b: Any) -> Any:
        if not (isinstance(a, NUMBERS) and isinstance(b, NUMBERS)):
            result = _try_methods(a, b, name, f"r{name}")
            return _on_containers(name, function, a, b) if result is NotImplemented else result
        if on_numbers is None:
            raise _unsupported(name, a, b)
        if not isinstance(a, Scalar) and not isinstance(b, Scalar):
            if (result := arithmetic.on_constants(function, a, b)) is not None:
                return result
            a = arithmetic.in_dtype(type_of(a + 0).dtype, a)
        return on_numbers(a, b)

    @builtin(getattr(operator, f"__i{name}__"))
    def in_place(a: Any, b: Any) -> Any:
        if (method := special_method(a, f"i{name}")) and (result := call(method, a, b)) is not NotImplemented:
            return result
        if isinstance(a, list):
            replace_items(a, rule(a, iteration.items_of(b) if name == "add" else b))
            return a
        return rule(a, b)


def _on_containers(name: str, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    sequences = (tuple, list, str)
    if name == "add" and isinstance(a, str | Text) and isinstance(b, str | Text) and Text in (type(a), type(b)):
        return Text((*getattr(a, "pieces", [a]), *getattr(b, "pieces", [b])))
    if name == "mod" and isinstance(a, str | Text):
        if is_run_time((a, b)):
            raise TypeError("`%` cannot format a run-time value. Use an f-string.")
        return calls.call_in_cpython(function, a, to_python(b))
    if name == "mul" and isinstance(a, sequences) != isinstance(b, sequences):
        items, count = (a, known(b)) if isinstance(a, sequences) else (b, known(a))
        if not isinstance(count, int | Scalar):
            raise _unsupported(name, a, b)
        if isinstance(count, Scalar):
            raise TypeError(f"The length of {describe(items)} must be known while compiling. Use `gw.local`.")
        if len(items) * count > iteration.MAX_UNROLLED:
            iteration.check_unrolled(len(items) * count)
        return items * (max(count, 0) if items else 0)
    return _in_python(name, function, a, b)


def _in_python(name: str, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if isinstance(a, Scalar | Tensor | Text) or isinstance(b, Scalar | Tensor | Text):
        raise _unsupported(name, a, b)
    try:
        return function(a, b)
    except (TypeError, ValueError, OverflowError):
        raise _unsupported(name, a, b) from None


def replace_items(items: list[Any], new_items: Any) -> None:
    state = active().state
    if not state.owns(items):
        raise TypeError("A kernel cannot change a list that belongs to the host. Write to a tensor, or to a copy.")
    state.mutate(Cell(items, None), tuple(new_items))


def _comparison(name: str) -> None:
    function = getattr(operator, name)

    @builtin(function)
    def rule(a: Any, b: Any) -> Any:
        if isinstance(a, NUMBERS) and isinstance(b, NUMBERS):
            return compare(_MIRRORED[name], b, a) if name in ("gt", "ge") else compare(name, a, b)
        if (result := _try_methods(a, b, name, _MIRRORED[name])) is not NotImplemented:
            return result
        if name == "ne":
            return logical_not(call(operator.eq, a, b))
        if pair := _as_sequences(name, a, b):
            return _compare_sequences(function, *pair)
        kinds = {type(a), type(b)}
        if name == "eq" and (type(None) in kinds or (Scalar in kinds and Tensor not in kinds)):
            return a is b
        return _in_python(name, function, a, b)


def _as_sequences(name: str, a: Any, b: Any) -> tuple[list[Any], list[Any]] | None:
    if any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list)):
        return iteration.items_of(a), iteration.items_of(b)
    if name == "eq" and isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return iteration.items_of(tuple(a.values())), iteration.items_of(tuple(b[key] for key in a))
    if is_users_dataclass(a) and type(a) is type(b) and calls.is_generated(getattr(type(a), f"__{name}__")):
        names = [field.name for field in dataclasses.fields(a) if field.compare]
        return [get_attribute(a, key) for key in names], [get_attribute(b, key) for key in names]
    return None


def _compare_sequences(function: Any, a: list[Any], b: list[Any]) -> Any:
    return False if function is operator.eq and len(a) != len(b) else call(_compare_in_order, function, a, b)


def _compare_in_order(function: Any, a: list[Any], b: list[Any]) -> Any:
    for left, right in zip(a, b):  # noqa: B905 (the shorter one decides)
        if not left == right:
            return function is not operator.eq and function(left, right)
    return function(len(a), len(b))


def _unary(name: str, symbol: str, on_scalar: Callable[[Scalar], Any]) -> None:
    function = getattr(operator, name)

    @builtin(function)
    def rule(x: Number) -> Any:
        if method := special_method(x, name):
            return call(method, x)
        if isinstance(x, bool) and name == "invert":
            return not x
        if isinstance(x, enum.Flag):
            return calls.call_in_cpython(function, x)
        x = (expect_integer if name == "invert" else expect_number)(x, f"Unary `{symbol}`")
        return on_scalar(x) if isinstance(x, Scalar) else function(x)


@builtin(bool, operator.truth)
def truth(value: Any = False) -> Any:
    if isinstance(value, Scalar):
        return cast(bool_, value)
    if isinstance(value, Tensor):
        raise TypeError("A tensor is neither true nor false. Test one of its elements, or its `len`.")
    for name in ("bool", "len"):
        if method := special_method(value, name):
            return truth(call(method, value))
    return bool(value)


@builtin(operator.not_)
def logical_not(value: Any) -> Any:
    return truth(value) ^ True


@builtin(operator.is_)
def _is(a: Any, b: Any) -> Any:
    if not isinstance(a, Scalar) and not isinstance(b, Scalar):
        return a is b
    if not (isinstance(a, NUMBERS) and isinstance(b, NUMBERS)):
        return False
    kinds = [type_of(x).dtype is bool_ for x in (a, b)]
    if any(kinds) or any(hasattr(x, "_value_") for x in (a, b)):
        return kinds[0] == kinds[1] and compare("eq", a, b)
    raise TypeError("`is` has no meaning between numbers. Use `==`.")


@builtin(operator.is_not)
def _is_not(a: Any, b: Any) -> Any:
    return logical_not(_is(a, b))


@builtin(operator.contains)
def _contains(container: Any, item: Any) -> Any:
    if method := special_method(container, "contains"):
        return truth(call(method, container, item))
    if isinstance(container, str):
        if not isinstance(item, str):
            raise TypeError(f"A string cannot hold {describe(item)}. Look for it in a tuple.")
        return item in container
    if isinstance(container, dict | set | frozenset) and not is_run_time(item):
        return foreign.static_key(item) in container
    if isinstance(container, range) and isinstance(known(item), int):
        return known(item) in container
    source = iteration.as_source(container)
    if source is not None and (method := special_method(source, "contains")):
        return call(method, source, item)
    return call(_search, container, item)


def _search(container: Any, item: Any) -> bool:
    for candidate in container:
        if candidate == item:
            return True
    return False


for _name in _SYMBOLS:
    (_comparison if _name in _MIRRORED else _binary)(_name)
_unary("neg", "-", arithmetic.negate)
_unary("pos", "+", lambda x: x + 0 if x.dtype is bool_ else x)
_unary("invert", "~", arithmetic.invert)
