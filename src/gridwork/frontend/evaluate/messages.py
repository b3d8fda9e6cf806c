"""Strings with run-time numbers in them, for `print` and `assert`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from gridwork.core.plan import MAX_RECORD_VALUES, Field
from gridwork.core.promotion import NumberType
from gridwork.core.structs import Record
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import objects
from gridwork.frontend.evaluate import attributes, calls, foreign, iteration
from gridwork.frontend.libraries import is_gridworks
from gridwork.frontend.session import active
from gridwork.frontend.values import Formatted, Scalar, Text, describe, subject, to_python, type_of

Pieces = list[str | Formatted]
_CONVERTERS: dict[str, Any] = {"": lambda value: value, "s": str, "r": repr, "a": ascii}


def format_value(value: Any, conversion: str = "", spec: str = "") -> Pieces:
    """What `f"{value!conversion:spec}"` gives."""
    if isinstance(value, Scalar) and value.dtype.is_integer:
        value = to_python(value)
    if isinstance(value, Scalar):
        example = {"b": True, "f": 0.0, "c": 0j}.get(type_of(value).dtype.kind, 0)
        _format_now(example, conversion, spec)  # A bad format is found here, not when the output is read.
        return [Formatted(value, conversion, spec)]
    pieces = _format_by_method(value, conversion, spec)
    if pieces is not None:
        return pieces
    pieces = _format_container(value)
    if pieces is None:
        foreign.watch_what_python_reads(value)
        return [_format_now(value, conversion, spec)]
    if all(isinstance(piece, str) for piece in pieces):
        return [_format_now("".join(map(str, pieces)), "", spec)]
    if spec:
        raise active().error(f"The format `{spec}` cannot be applied to {describe(value)}. Format each number.")
    return pieces


def _format_by_method(value: Any, conversion: str, spec: str) -> Pieces | None:
    """What a user's `__format__`, `__str__` or `__repr__` gives."""
    if is_gridworks(type(value).__module__) or isinstance(value, type):
        return None
    for name in {"": ("format", "str", "repr"), "s": ("str", "repr")}.get(conversion, ("repr",)):
        if method := attributes.special_method(value, name):
            if name == "format":
                return format_value(calls.call(method, value, spec))
            return format_value(calls.call(method, value), "", spec)
    return None


def _format_now(value: Any, conversion: str, spec: str) -> str:
    try:
        return format(_CONVERTERS[conversion](value), spec)
    except (TypeError, ValueError, OverflowError):
        problem = f"{subject(value)} like this cannot be shown" + f" in the format `{spec}`" * bool(spec)
        raise active().error(f"{problem}. Use a format that suits its type, as in Python.") from None


def _format_container(value: Any) -> Pieces | None:
    name = type(value).__name__
    if isinstance(value, Text):
        return list(value.pieces)
    if isinstance(value, Record):
        return format_value(value.copy())
    if isinstance(value, dict):
        return _listing("{", ((f"{key!r}: ", item) for key, item in value.items()), "}")
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _listing(f"{name}(", zip((f"{key}=" for key in value._fields), value, strict=True), ")")
    if objects.is_users_dataclass(value):
        shown = [field.name for field in dataclasses.fields(value) if field.repr]
        fields = [(f"{key}=", attributes.get_attribute(value, key)) for key in shown]
        return _listing(f"{name}(", fields, ")")
    if isinstance(value, tuple):
        return _listing("(", (("", item) for item in value), ",)" if len(value) == 1 else ")")
    if isinstance(value, Tensor) and not value.ndim:
        return format_value(value[()])
    if isinstance(value, list | Tensor):
        return _listing("[", (("", item) for item in iteration.items_of(value)), "]")
    return None


def _listing(opening: str, entries: Iterable[tuple[str, Any]], closing: str) -> Pieces:
    pieces: Pieces = [opening]
    for index, (prefix, item) in enumerate(entries):
        pieces += [", " * (index > 0) + prefix, *format_value(objects.lift(item), "r")]
    return [*pieces, closing]


def as_string(pieces: Pieces) -> str | Text:
    return "".join(map(str, pieces)) if all(isinstance(piece, str) for piece in pieces) else Text(tuple(pieces))


def emit_message(operation: str, error: type[Exception] | None, pieces: Pieces) -> None:
    """Emit a `print` or a `fail`."""
    session = active()
    numbers = [piece.number for piece in pieces if isinstance(piece, Formatted)]
    values = [part for number in numbers for part in number.parts]
    if len(values) > MAX_RECORD_VALUES:
        problem = f"One message can hold {MAX_RECORD_VALUES} numbers, and this one has {len(values)}"
        raise session.error(f"{problem}. Print them in a loop.")
    message = [piece if isinstance(piece, str) else _field(piece.number.type, piece) for piece in pieces]
    session.emit(operation, values, site=session.add_site(error, *message))


def _field(number: NumberType, piece: Formatted) -> Field:
    return Field(number.dtype, piece.conversion, piece.spec)
