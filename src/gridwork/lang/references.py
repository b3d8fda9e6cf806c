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

from gridwork.core.structs import Record, StructType
from gridwork.core.symbolic import known
from gridwork.core.tensor import Tensor
from gridwork.frontend import registry
from gridwork.frontend.calls import run_native
from gridwork.frontend.registry import builtin
from gridwork.frontend.session import Frame, active
from gridwork.frontend.state import Cell
from gridwork.frontend.values import NUMBERS
from gridwork.ir.nodes import Region
from gridwork.lang import freshness, overlap, tensors
from gridwork.lang.tensor_access import on_parts
from gridwork.lang.tensor_assignment import assign_together, tensors_in
from gridwork.lang.tensor_values import Expression, Registers, expect_fresh, with_own_registers

_OUT_OF_ORDER = (
    "This assignment has rows or structs on its right, so its stores are made together at its end; but on the way it "
    "also uses that tensor in another way. Work out the indices first, or take a `.copy()` of each row or struct."
)


class _Store(NamedTuple):
    view: Tensor
    value: Any
    through: Tensor  # The tensor that was indexed.


def store(view: Tensor, value: Any, through: Tensor | None = None) -> None:
    """`view[...] = value`."""
    unpacking = active().memo.get("unpacking")
    one = _Store(view, value, view if through is None else through)
    if unpacking and unpacking.region is active().builder.region:
        unpacking.add(one)
    else:
        _store_together([one])


@builtin(Tensor.__setitem__)
def _set_item(tensor: Any, key: Any, value: Any) -> None:
    view, _ = tensor._pick(key)
    store(view, value, tensor)


def _store_together(stores: list[_Store], bound: Any = ()) -> None:
    memo = active().memo
    outer, memo["unpacking"] = memo.get("unpacking"), None
    for view, value, _ in stores:
        for source in tensors_in(value):
            if not source._parts and source._memory.overwritten is not False and _is_storing_back(view, source):
                freshness.refuse_reference(source._memory.overwritten)
    assign_together([(view, value) for view, value, _ in stores])
    for one in stores:
        _mark_variables(one, bound)
    memo["unpacking"] = outer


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
            if isinstance(address := item._memory.address, Registers):
                self.registers.setdefault(id(address), with_own_registers(item)._memory.address)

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
        address = self.registers.get(id(tensor._memory.address))
        return tensor if address is None else on_parts(tensor, lambda part: _changed(part, address=address))

    def finish(self) -> None:
        """An index, or a user's `__setitem__`, may have used the memory in between."""
        read = _pointers([read.tensor for item in self.items for read in overlap.reads(item)])
        written = _pointers([one.view for one in self.waiting])
        for place in range(self.start, len(self.region.ops)):
            (between := Region()).ops = [] if any(place in made for made in self.made) else [self.region.ops[place]]
            for op in (op for op in between.walk() if op.name in ("load", "store", "atomic")):
                is_late = place >= self.first_wait and op.operands[1] in written
                if is_late or (op.name != "load" and op.operands[1] in read):
                    raise active().error(_OUT_OF_ORDER)
        stores = [one._replace(value=_mapped(self._as_it_was, one.value)) for one in self.waiting]
        stored = {id(source) for one in self.waiting for source in tensors_in(one.value)}
        _store_together(stores, {id(item) for item in self.items} - stored)


def _pointers(views: list[Tensor]) -> set[Any]:
    return {view._memory.address.value for view in views}


@contextmanager
def _unpacking(values: list[Any]) -> Iterator[None]:
    session, items = active(), tensors_in(values)
    outer = session.memo.get("unpacking")
    is_nested = outer and outer.region is session.builder.region
    if not items or is_nested:
        if items:
            outer.take(items)  # type: ignore[union-attr]
        yield
        return
    session.memo["unpacking"] = unpacking = _Unpacking()
    try:
        unpacking.take(items)
        yield
    finally:
        session.memo["unpacking"] = outer
    run_native(unpacking.finish)


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value`, or an equal one, with each tensor and each reference in it changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Record):
        return value if (element := change(value._element)) is value._element else type(value)(element)
    if not isinstance(value, tuple | list):
        return value
    items = [_mapped(change, item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return tuple.__new__(type(value), items) if isinstance(value, tuple) else items


def _changed(tensor: Tensor, **fields: Any) -> Tensor:
    return tensor._view(tensor.layout, dataclasses.replace(tensor._memory, **fields))


# Variables.


def _mark_variables(one: _Store, bound: Any) -> None:
    view, value, through = one
    is_struct = isinstance(view.dtype, StructType) and not view.ndim
    if view._parts or (not is_struct and (not view.ndim or (isinstance(value, NUMBERS) and not bound))):
        return
    source = value._element if isinstance(value, Record) else value
    wholes = tensors.wholes().values()
    # A slice of a variable has its memory, and a store to all of that slice is made through the variable.
    is_all = type(through) is Tensor and overlap.is_same_view(through, view) is True
    named_memory = through._memory if is_all else None

    def mark(held: Tensor) -> Tensor:
        if held._parts or any(held is whole for whole in wholes):
            return held
        if held is through or held._memory is named_memory:
            is_whole = held._memory.overwritten is not False and overlap.is_same_view(held, view) is True
            return unmarked(held) if is_whole else held
        is_lost = overlap.is_same_view(held, view)
        if is_lost is not False and isinstance(source, Tensor) and not source._parts:
            is_lost = known(is_lost & (overlap.is_same_view(view, source) ^ True))
        if is_lost is False or held is source:
            return held
        is_unreadable = is_lost if isinstance(value, Record) or id(held) in bound else False
        memory = held._memory
        return _changed(held, overwritten=memory.overwritten | is_lost, unreadable=memory.unreadable | is_unreadable)

    session, mark_once = active(), functools.cache(mark)  # Variables that hold one object still do.
    for frame in _users_frames():
        for name, old in list(frame.variables.items()):
            if isinstance(old, Tensor | Record | tuple) and (new := _mapped(mark_once, old)) is not old:
                session.state.write(Cell(frame.variables, name), new)


def _users_frames() -> Iterator[Frame]:
    frame = active().frame
    while frame:
        yield from [] if frame.source.is_library else [frame]
        frame = frame.calling or frame.parent


def unmarked(view: Tensor) -> Tensor:
    """A view that is written through is plainly meant as a view."""
    if view._parts or view._memory.overwritten is False:
        return view
    return _changed(view, overwritten=False, unreadable=False)


def _is_storing_back(view: Tensor, source: Tensor) -> bool:
    """A store to a tensor that is only ever written cannot be part of a swap."""
    return overlap.has_same_base(view, source) or freshness.was_loaded(view._memory)


registry.unpacking = _unpacking
