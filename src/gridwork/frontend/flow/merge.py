"""What a value becomes where paths meet.

A `Form` says which parts of a value are the same on every path, and which must travel as IR values, with what type.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gridwork.core.dtypes import DType, bool_
from gridwork.core.promotion import NumberType, join, mixes_signs, promote
from gridwork.frontend import objects, registry
from gridwork.frontend.guards import same
from gridwork.frontend.session import active
from gridwork.frontend.state import Cell, Changes
from gridwork.frontend.values import (
    NUMBERS,
    UNBOUND,
    Address,
    Closure,
    Conflict,
    MaybeBound,
    Method,
    Origins,
    Scalar,
    Text,
    TileValue,
    describe,
    own_items,
    public_name,
    scalar,
    storage_of,
    type_of,
)
from gridwork.ir.nodes import Op, PointerType, TileType, Value, constant, identity


class Path(NamedTuple):
    """The state at the end of one path through a region."""

    changes: Changes
    first_serial: int  # What was made at or after this is out of reach once the region ends.

    def read(self, cell: Cell) -> Any:
        return self.changes[cell] if cell in self.changes else cell.get()


@dataclass(eq=False)
class Same:
    value: Any
    path: Path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and _identical(self.value, other.value)


@dataclass(frozen=True)
class Parts:
    kind: type
    keys: tuple[str, ...] | None  # An object's fields.
    children: tuple[Form, ...]
    originals: tuple[Any, ...] = field(default=(), compare=False)
    reader: Any = None  # If some paths have a view or a number, it makes of that a value of this form.


@dataclass(frozen=True)
class Maybe:
    child: Form


Form = Same | NumberType | PointerType | TileType | Parts | Maybe | Conflict


def _identical(a: Any, b: Any) -> bool:
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        return a.type == b.type and list(map(identity, a.parts)) == list(map(identity, b.parts))
    if isinstance(a, Address) and isinstance(b, Address):
        return a.value is b.value
    if isinstance(a, TileValue) and isinstance(b, TileValue):
        return a._value is b._value
    return a == b if isinstance(a, Origins) else same(a, b)


def form_of(value: Any, path: Path) -> Form:
    if isinstance(value, Conflict):
        return value
    if isinstance(value, MaybeBound):
        return _maybe(form_of(value.value, path))
    if isinstance(value, (Scalar, Address)):
        parts = value.parts if isinstance(value, Scalar) else [value.value]
        is_new = any(part.constant is None and part.serial >= path.first_serial for part in parts)
    elif isinstance(value, TileValue):
        is_new = value._value.serial >= path.first_serial
    elif isinstance(value, Closure):
        is_new = value.serial >= path.first_serial
    else:
        is_container = isinstance(value, (tuple, dict, Method, Text)) or registry.find(registry.composites, value)
        is_new = bool(is_container) or active().state.birth(value) >= path.first_serial
        is_new = is_new or getattr(type(value), "holds_run_time_values", False)
    if not is_new:
        return Same(value, path)
    reason = f"{describe(value)} cannot be carried out of a run-time `if` or loop"
    return opened(value, path) or Conflict(reason, "Make it outside, or use it inside.")


def loosened(value: Any, path: Path) -> Form:
    """The form of a variable that a loop will assign to: even its constant numbers are taken to vary."""
    if isinstance(value, NUMBERS):
        return type_of(value)
    if isinstance(value, TileValue):
        return value._value.type
    if isinstance(value, tuple):
        return Parts(type(value), None, tuple(loosened(item, path) for item in own_items(value)))
    return form_of(value, path)


def types_in(value: Any, path: Path) -> Any:
    """Something that is equal for two values if they hold numbers of the same types in the same places."""
    if isinstance(value, NUMBERS):
        return type_of(value)._replace(span=None)
    if isinstance(value, TileValue):
        return value._value.type
    split = (None, (value.value,)) if isinstance(value, MaybeBound) else _split(value, path)
    return type(value), split and (split[0], [types_in(child, path) for child in split[1]])


def as_loose_as(model: Form, value: Any, path: Path) -> Form:
    """The form of `value` in which the numbers vary that vary in `model`, and have the types that they have there."""
    if isinstance(model, Maybe) and isinstance(value, MaybeBound):
        return _maybe(as_loose_as(model.child, value.value, path))
    if isinstance(model, Maybe) and _is_only_numbers(model.child) and value is UNBOUND:
        return model
    if isinstance(model, NumberType | TileType) and isinstance(value, (*NUMBERS, TileValue)):
        return model
    if isinstance(model, Parts) and isinstance(own := opened(value, path), Parts) and _outline(own) == _outline(model):
        pairs = zip(model.children, (_split(value, path) or ((), ()))[1], strict=True)
        return dataclasses.replace(own, children=tuple(as_loose_as(*pair, path) for pair in pairs))
    return form_of(value, path)


def _is_only_numbers(form: Form) -> bool:
    is_tuple = isinstance(form, Parts) and form.kind is tuple and all(map(_is_only_numbers, form.children))
    return is_tuple or isinstance(form, NumberType)


def may_be(forms: Iterable[Form], entry: Path) -> list[Any]:
    """For each list or object in `forms`: which of those made before `entry`, and which of the others, it may be."""
    state = active().state
    candidates = [
        {id(other): other for original in parts.originals for other in (original, *state.aliases(original))}
        for parts in _objects_in(forms)
    ]
    return [
        (
            {key for key, other in own.items() if state.birth(other) < entry.first_serial},
            [not own.keys().isdisjoint(others) for others in candidates],
        )
        for own in candidates
    ]


def _objects_in(forms: Iterable[Form]) -> Iterator[Parts]:
    for form in forms:
        if isinstance(form, Maybe):
            yield from _objects_in([form.child])
        elif isinstance(form, Parts):
            yield from [form] if form.originals else []
            yield from _objects_in(form.children)


def note_choices(form: Form, merged: Any, value: Any, path: Path, condition: tuple[Any, bool]) -> None:
    """Record that the lists and objects in `merged` are those in `value` when `condition` is as given."""
    state = active().state
    if not isinstance(form, Parts) or form.reader or not any(_objects_in([form])):
        return
    if state.owns(merged) and state.owns(value):
        state.note_choice(merged, value, condition, path.first_serial)
    ours, theirs = _split(merged, Path({}, path.first_serial)), _split(value, path)
    for children in zip(form.children, ours[1], theirs[1], strict=True) if ours and theirs else ():
        note_choices(*children, path, condition)


def opened(value: Any, path: Path) -> Form | None:
    if isinstance(value, NUMBERS):
        return type_of(value)
    if isinstance(value, Address):
        return value.value.type
    if isinstance(value, TileValue):
        return value._value.type
    if (split := _split(value, path)) is None:
        return None
    keys, children = split
    originals = (value,) if active().state.owns(value) else ()
    kind = getattr(registry.find(registry.composites, value), "kind", None) or type(value)
    return Parts(kind, keys, tuple(form_of(child, path) for child in children), originals)


def _split(value: Any, path: Path) -> tuple[tuple[str, ...] | None, tuple[Any, ...]] | None:
    session = active()
    if composite := registry.find(registry.composites, value):
        return None, composite.split(value)
    if isinstance(value, Method):
        return None, (value.function, value.owner)
    if isinstance(value, dict):
        return tuple(value), tuple(value.values())
    if isinstance(value, tuple | list):
        items = own_items(value) if isinstance(value, tuple) else path.read(Cell(value, None))
        return None, tuple(item if isinstance(item, Conflict) else objects.lift(item) for item in items)
    if session.state.owns(value):
        keys = objects.field_names(value)
        return keys, tuple(path.read(Cell(value, key)) for key in keys)
    if objects.is_users_dataclass(value):
        keys = objects.field_names(value)
        return keys, tuple(objects.lift(session.guards.attribute(value, key)) for key in keys)
    return None


def unify(a: Form, b: Form) -> Form:
    if isinstance(a, Conflict) or isinstance(b, Conflict):
        return a if isinstance(a, Conflict) else b
    if isinstance(a, Same) and a == b:
        return a
    for one, other in ((a, b), (b, a)):
        if isinstance(one, Same) and one.value is UNBOUND:
            return _maybe(other)
    if isinstance(a, Maybe) or isinstance(b, Maybe):
        return _maybe(unify(a.child if isinstance(a, Maybe) else a, b.child if isinstance(b, Maybe) else b))
    if isinstance(a, Same) and isinstance(b, Same) and isinstance(a.value, Origins):
        return Same(Origins(a.value | b.value), a.path)
    left, right = (opened(form.value, form.path) if isinstance(form, Same) else form for form in (a, b))
    if isinstance(left, NumberType) and isinstance(right, NumberType):
        if mixes_signs(left, right) and (span := (right if left.dtype.kind == "u" else left).span):
            advice = f"Write `gw.u64({span[0]})` if it should wrap, or convert the other with `gw.i64`."
            return Conflict(f"it is a u64 on one path and {span[0]} on another, and no type holds both", advice)
        return join(left, right, active().default_float)
    if isinstance(left, PointerType) and left is right:
        return left
    if isinstance(left, TileType) or isinstance(right, TileType):
        return _unify_tiles(left or a, right or b)
    is_read = any(isinstance(form, Parts) and form.reader for form in (left, right))
    if is_read and (values := registry.meet_as_values(left, right)):
        return values
    if isinstance(left, Parts) and isinstance(right, Parts) and _outline(left) == _outline(right):
        children = tuple(map(unify, left.children, right.children))
        if registry.composites.get(left.kind):
            for child in children:
                if isinstance(child, Conflict):
                    parts = child.reason.rpartition("between paths: ")[2]  # Name only the outermost composite.
                    conflict = Conflict(f"it is {_describe(a)} that differs between paths: {parts}", child.advice)
                    return registry.meet_as_values(left, right) or conflict
        return Parts(left.kind, left.keys, children, left.originals + right.originals, left.reader or right.reader)
    if values := registry.meet_as_values(left, right):
        return values
    first, second = _describe(a), _describe(b)
    second = "a different one" if first == second else second
    return Conflict(f"it is {first} on one path and {second} on another", _advice(a, b))


def _unify_tiles(a: Form, b: Form) -> Form:
    if isinstance(a, TileType) and isinstance(b, TileType) and (a.shape, a.scope) == (b.shape, b.scope):
        return dataclasses.replace(a, dtype=promote(a.dtype, b.dtype))
    for tile, number in ((a, b), (b, a)):
        if isinstance(tile, TileType) and isinstance(number, NumberType):  # As after `total = 0.0`.
            return dataclasses.replace(tile, dtype=join(NumberType(tile.dtype), number, active().default_float).dtype)
    advice = "Give it one shape on every path, starting from `scope.zeros(shape)` or `scope.full(shape, value)`."
    return Conflict(f"it is {_describe(a)} on one path and {_describe(b)} on another", advice)


def _advice(*forms: Form) -> str:
    values = [form.value for form in forms if isinstance(form, Same)]
    if any(value is None for value in values):
        return "Give it a value on every path, with a flag beside it if it may be missing."
    if values and all(isinstance(value, enum.Enum) for value in values):
        return "Use an `IntEnum`, whose members are ints."
    if len(values) == len(forms) and len({describe(value) for value in values}) == 1:
        return "Which one it is must be known while compiling. Use it inside each branch."
    return Conflict.advice


def _maybe(form: Form) -> Form:
    return form if isinstance(form, Maybe | Conflict) else Maybe(form)


def _outline(parts: Parts) -> tuple[Any, ...]:
    return parts.kind, parts.keys, len(parts.children)


def _describe(form: Form) -> str:
    kind = type(form.value) if isinstance(form, Same) else form.kind if isinstance(form, Parts) else None
    if words := getattr(kind, "_described_on_a_path", None):
        return words
    if isinstance(form, Same):
        value = form.value
        if isinstance(value, Address):
            return _describe(value.value.type)
        return repr(value) if isinstance(value, DType | str) else describe(value)
    if isinstance(form, TileType):
        return f"a tile of shape {form.shape} in {form.scope}"
    if isinstance(form, Parts):
        length = f" of {len(form.children)}" if form.kind in (tuple, list) else ""
        return f"a {public_name(form.kind)}{length}"
    return f"in {form.space} memory" if isinstance(form, PointerType) else "a number"


def flatten(form: Form, value: Any, path: Path, is_bound: Any = True) -> list[Value]:
    """The IR values that carry `value` in this form. Conversions and reads are emitted."""
    if isinstance(form, Same | Conflict):
        return []
    if isinstance(form, Maybe):
        bound, inner = (value.bound, value.value) if isinstance(value, MaybeBound) else (value is not UNBOUND, value)
        return flatten(NumberType(bool_), bound, path) + flatten(form.child, inner, path, is_bound & bound)
    if isinstance(form, NumberType):
        number = 0 if value is UNBOUND else value
        if form.weak and isinstance(number, Scalar) and number.dtype is form.dtype:
            return number.parts
        converted = registry.replacements[id(DType.__call__)](form.dtype, number)
        return converted.parts if isinstance(converted, Scalar) else [constant(converted, bool_)]
    if isinstance(form, PointerType):
        return [Value(form, constant=0) if value is UNBOUND else value.value]
    if isinstance(form, TileType):
        return [Value(form, None, 0) if value is UNBOUND else registry.convert_to_tile(form, value)]
    if form.reader and value is not UNBOUND:
        value = form.reader(value, path, is_bound)
    split = None if value is UNBOUND else _split(value, path)
    children = split[1] if split else [UNBOUND] * len(form.children)
    return [part for pair in zip(form.children, children, strict=True) for part in flatten(*pair, path, is_bound)]


def rebuild(form: Form, take: Callable[[Any], Value], as_copy: bool = False) -> Any:
    """The value of this form whose IR values `take` gives, when asked for each by type.

    Unless `as_copy`, a list or an object in it may be any of those that the form was made from.
    """
    if isinstance(form, Same):
        return form.value
    if isinstance(form, Conflict):
        return form
    if isinstance(form, Maybe):
        return MaybeBound(rebuild(NumberType(bool_), take), rebuild(form.child, take))
    if isinstance(form, PointerType):
        return Address(take(form))
    if isinstance(form, TileType):
        return registry.make_tile(take(form))
    if isinstance(form, NumberType):
        value = take(storage_of(form.dtype))
        if form.dtype.is_complex:
            return Scalar(value, form, take(value.type))
        return Scalar(value, form) if value.constant is None or form.adaptive else scalar(value, form.dtype, form.weak)
    children = tuple(rebuild(child, take, as_copy) for child in form.children)
    return _join(dataclasses.replace(form, originals=()) if as_copy else form, children)


def _join(form: Parts, children: tuple[Any, ...]) -> Any:
    kind: Any = form.kind
    if kind in registry.composites:
        return registry.composites[kind].join(children)
    if kind is Method:
        return Method(*children)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, children)
    fields = dict(zip(form.keys or (), children, strict=False))
    if kind is dict:
        return fields
    state = active().state
    copy = state.adopt(list(children)) if kind is list else objects.make_object(kind, fields)
    for original in form.originals:
        state.note_alias(copy, original)
    return copy


def fresh_values(op: Op, into: list[Value]) -> Callable[[Any], Value]:
    """A `take` for `rebuild` that makes new results or parameters of `op`."""

    def take(type: Any) -> Value:
        into.append(Value(type, op))
        return into[-1]

    return take
