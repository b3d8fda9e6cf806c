"""Assignments in which a view, or a reference to a struct, stands where its value is meant.

`a[i], a[j] = a[j], a[i]` holds two references, so its stores wait until the statement ends, and are made together.

`tmp = a[i]; a[i] = a[j]; a[j] = tmp` loses `a[i]`, as in NumPy, and is refused. For that, an assignment marks each
variable that refers to just what it overwrites. It is then an error to store that variable back. If it is a struct
that was overwritten by another, or if the assignment itself bound the variable, so is any read.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gridwork.core.dtypes import bool_
from gridwork.core.layout.symbolic import known
from gridwork.core.structs import Record, StructType
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import registry
from gridwork.frontend.evaluate.calls import call_in_cpython
from gridwork.frontend.objects import field_names
from gridwork.frontend.registry import builtin
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.state import Cell
from gridwork.frontend.values import NUMBERS, Scalar, type_of
from gridwork.ir.nodes import walk
from gridwork.lang.tensors import freshness, index_arrays, overlap
from gridwork.lang.tensors import storage as tensors
from gridwork.lang.tensors.access import on_parts
from gridwork.lang.tensors.assignment import assign_together, tensors_in
from gridwork.lang.tensors.values import Expression, Registers, expect_fresh, with_own_registers

_OUT_OF_ORDER = (
    "This assignment has rows or structs on its right, so its stores are made together at its end; but on the way it "
    "also uses that tensor in another way. Work out the indices first, or take a `.copy()` of each row or struct."
)

_current: SessionVar[_Unpacking | None] = SessionVar(lambda: None)  # The tuple assignment that is under way.


class _Store(NamedTuple):
    view: Tensor
    value: Any
    through: Tensor  # The tensor that was indexed.


def store(view: Tensor, value: Any, through: Tensor | None = None) -> None:
    """`view[...] = value`."""
    unpacking = _current.get()
    one = _Store(view, value, view if through is None else through)
    if unpacking and unpacking.region is active().builder.region:
        unpacking.add(one)
    else:
        _store_together([one])


@builtin(Tensor.__setitem__)
def _set_item(tensor: Any, key: Any, value: Any) -> None:
    if isinstance(tensor, Tensor) and index_arrays.has_arrays(key):
        index_arrays.assign(tensor, key, value, store)
        return
    view, _ = tensor._pick(key)
    store(view, value, tensor)


def _store_together(stores: list[_Store], bound: Any = ()) -> None:
    outer = _current.get()
    _current.set(None)
    for view, value, _ in stores:
        for source in tensors_in(value):
            if (
                not isinstance(source, Expression)
                and source._storage.overwritten is not False
                and _is_storing_back(view, source)
            ):
                freshness.refuse_reference(source._storage.overwritten)
    assign_together([(view, value) for view, value, _ in stores])
    for one in stores:
        _mark_variables(one, bound)
    _current.set(outer)


# Tuple assignment.


class _Unpacking:
    def __init__(self) -> None:
        self.region = active().builder.region
        self.start = self.first_wait = len(self.region.ops)
        self.items: list[Tensor] = []
        self.registers: dict[int, Any] = {}  # What each tensor in registers held when the statement began.
        self.waiting: list[_Store] = []
        self.made: list[range] = []  # The operations of the stores that did not have to wait.

    def take(self, items: list[Tensor]) -> None:
        self.items += items
        for item in items:
            expect_fresh(item)
            if isinstance(address := item._storage.address, Registers):
                self.registers.setdefault(id(address), with_own_registers(item)._storage.address)

    def add(self, one: _Store) -> None:
        one, ops = one._replace(value=_mapped(self._as_it_was, one.value)), self.region.ops
        met = [read.tensor for item in self.items for read in overlap.reads(item)]
        if any(overlap.may_alias(one.view, other) for other in (*met, *(earlier.view for earlier in self.waiting))):
            self.first_wait = self.first_wait if self.waiting else len(ops)
            self.waiting.append(one)
            return
        start = len(ops)
        _store_together([one])
        self.made.append(range(start, len(ops)))

    def _as_it_was(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Expression):
            return tensor.refreshed()
        address = self.registers.get(id(tensor._storage.address))
        return tensor if address is None else _changed(tensor, address=address)

    def finish(self) -> None:
        """An index, or a user's `__setitem__`, may have used the memory in between."""
        read = _pointers([read.tensor for item in self.items for read in overlap.reads(item)])
        written = _pointers([one.view for one in self.waiting])
        for index in range(self.start, len(self.region.ops)):
            between = [] if any(index in made for made in self.made) else [self.region.ops[index]]
            for op in (op for op in walk(between) if op.name in ("load", "store", "atomic", "red")):
                is_late = index >= self.first_wait and op.operands[1] in written
                if is_late or (op.name != "load" and op.operands[1] in read):
                    raise active().error(_OUT_OF_ORDER)
        stores = [one._replace(value=_mapped(self._as_it_was, one.value)) for one in self.waiting]
        stored = {id(source) for one in self.waiting for source in tensors_in(one.value)}
        _store_together(stores, {id(item) for item in self.items} - stored)


def _pointers(views: list[Tensor]) -> set[Any]:
    return {view._storage.address.value for view in views}


@contextmanager
def _unpacking(values: list[Any]) -> Iterator[None]:
    session, items = active(), tensors_in(values)
    outer = _current.get()
    is_nested = outer and outer.region is session.builder.region
    if not items or is_nested:
        if items:
            outer.take(items)  # type: ignore[union-attr]
        yield
        return
    with _current.holding(unpacking := _Unpacking()):
        unpacking.take(items)
        yield
    call_in_cpython(unpacking.finish)


def _mapped(change: Callable[[Tensor], Tensor], value: Any, in_lists: bool = True) -> Any:
    """`value`, or an equal one, with each tensor and each reference in it changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Record):
        return value if (element := change(value._element)) is value._element else type(value)(element)
    if not (isinstance(value, tuple) or (in_lists and isinstance(value, list))):
        return value
    items = [_mapped(change, item, in_lists) for item in _items(value)]
    if all(new is old for new, old in zip(items, _items(value), strict=True)):
        return value
    return tuple.__new__(type(value), items) if isinstance(value, tuple) else items


def _items(container: Any) -> list[Any]:
    """A tuple's or a list's items. A NamedTuple may have its own `__iter__`, which is kernel code."""
    return list(tuple.__iter__(container)) if isinstance(container, tuple) else container


def _changed(tensor: Tensor, **fields: Any) -> Tensor:
    return on_parts(tensor, lambda part: part._view(part.layout, dataclasses.replace(part._storage, **fields)))


# Variables.


def _mark_variables(one: _Store, bound: Any) -> None:
    view, value, through = one
    is_struct = isinstance(view.dtype, StructType) and not view.ndim
    if not is_struct and (not view.ndim or (isinstance(value, NUMBERS) and not bound)):
        return
    source = value._element if isinstance(value, Record) else value
    wholes = tensors.wholes.get().values()
    # A slice of a variable has its memory, and a store to all of that slice is made through the variable.
    is_all = isinstance(through, Tensor) and overlap.is_same_view(through, view) is True

    @functools.cache  # Variables that hold one object still do.
    def mark(held: Tensor) -> Tensor:
        if any(held is whole for whole in wholes) or (is_lost := overlap.is_same_view(held, view)) is False:
            return held
        if held is through or (is_all and held._storage is through._storage):
            return unmarked(held) if is_lost is True else held
        if isinstance(source, Tensor):
            is_lost = known(is_lost & (overlap.is_same_view(view, source) ^ True))
        if is_lost is False or held is source:
            return held
        is_unreadable = is_lost if id(held) in bound or (is_struct and _is_another_struct(value, view)) else False
        memory = held._storage
        return _changed(held, overwritten=memory.overwritten | is_lost, unreadable=memory.unreadable | is_unreadable)

    for cell in _users_cells():
        if (new := _mapped(mark, old := cell.get(), in_lists=False)) is not old:
            active().state.write(cell, new)


def _is_another_struct(value: Any, view: Tensor) -> bool:
    """Whether `value` is a reference, or was just loaded from the tensor that `view` is in."""
    if isinstance(value, Record):
        return True
    numbers = [item for item in view.dtype.values_of(value) if isinstance(item, NUMBERS)]  # type: ignore[attr-defined]
    ops = [isinstance(item, Scalar) and item.value.op for item in numbers if type_of(item).dtype is not bool_]
    return bool(ops) and all(op and op.name == "load" and op.operands[1] is view._storage.address.value for op in ops)


def _users_cells() -> list[Cell]:
    """The variables of the user's functions that are running, and the lists and objects' fields that those reach."""
    session, cells, seen = active(), [], set()
    frame = session.frame
    while frame:
        cells += [] if frame.source.is_library else [Cell(frame.variables, name) for name in frame.variables]
        frame = frame.calling or frame.parent
    for cell in cells:  # It grows.
        held = cell.get()
        for item in _items(held) if isinstance(held, tuple) else [held]:
            if session.state.owns(item) and id(item) not in seen:
                seen.add(id(item))
                cells += [Cell(item, key) for key in ([None] if isinstance(item, list) else field_names(item))]
    return cells


def unmarked(view: Tensor) -> Tensor:
    """A view that is written through is plainly meant as a view."""
    return view if view._storage.overwritten is False else _changed(view, overwritten=False, unreadable=False)


def _is_storing_back(view: Tensor, source: Tensor) -> bool:
    """A store to a tensor that is only ever written cannot be part of a swap."""
    return overlap.has_same_base(view, source) or freshness.was_loaded(view._storage)


registry.unpacking = _unpacking
