"""Gives a function tensors for its arguments' arrays, and its caller tensors for those in its result."""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs import trees
from gridwork.graphs.numbers import Number, Tape
from gridwork.graphs.reach.objects import ATOMS, contents, is_array, is_number, tensor_of
from gridwork.graphs.reach.walk import Reach


class Conversion:
    """A container is passed as it is, unless there is another library's array in it. Then a copy stands in for it."""

    def __init__(self, reach: Reach, copies_all: bool = False, tape: Tape | None = None) -> None:
        """With a tape, its inputs stand in for the numbers."""
        self._reach, self._copies_all = reach, copies_all
        self._numbers = tape and iter(tape.inputs)
        self._made: dict[int, Any] = {}  # By the original's id.
        self._originals: dict[int, Any] = {}  # By the stand-in's.
        self._copies: list[tuple[Any, dict[Any, Any]]] = []  # Each with the parts that it was made with.
        _, keywords, *values = reach.values[0]
        values, count = list(map(self._converted, values)), len(values) - len(keywords)
        self.args, self.kwargs = values[:count], dict(zip(keywords, values[count:], strict=True))
        del values
        self._counts = self._reference_counts()

    def _converted(self, value: Any) -> Any:
        reach, key = self._reach, id(value)
        if key in self._made:
            return self._made[key]
        if self._numbers and is_number(value):
            return next(self._numbers)
        made = reach.arrays.get(reach.places.get(key, 0))
        if made is None and (type(value) is tuple or key in reach.arguments) and key not in reach.shared:
            made = self._copied(value)
        if made is None or made is value or key in reach.keys:
            return value
        if type(value) is not tuple:  # One that is given twice has its numbers taken twice.
            self._made[key] = made
        self._originals[id(made)] = made, value
        return made

    def _copied(self, container: Any) -> Any:
        parts = trees.parts_of(container)
        if parts is None or not (self._copies_all or self._reach.has_foreign_arguments):
            return None
        converted = {key: self._converted(part) for key, part in parts.items()}
        if not self._copies_all and _are_same(converted, parts):
            return None
        self._copies.append((made := trees.copy_with(container, converted), converted))
        return made

    def are_copies_unchanged(self) -> bool:
        return all(_are_same(trees.parts_of(made) or {}, parts) for made, parts in self._copies)

    def write_back(self) -> None:
        """Do to each container what the function did to its copy."""
        for made, before in self._copies:
            if not _are_same(after := trees.parts_of(made) or {}, before):
                original = self.original(made)
                before, after = ({key: self.original(x) for key, x in parts.items()} for parts in (before, after))
                now = trees.parts_of(original) or {}
                if not isinstance(original, list) and not _are_same(now, before):  # Keep the other changes too.
                    changed = {key: x for key, x in after.items() if key not in before or before[key] is not x}
                    after = {key: x for key, x in now.items() if key in after or key not in before} | changed
                trees.set_parts(original, after)

    def take_back_copies(self, root: tuple[Any, ...]) -> None:
        """Where the function has stored a copy, put the container itself."""
        if self._counts == self._reference_counts():
            return
        copies = {id(made): self.original(made) for made, _ in self._copies}
        for holder in Reach(root).values:
            if id(holder) in copies:
                continue
            if type(holder) is types.CellType:
                if id(contents(holder)) in copies:
                    holder.cell_contents = copies[id(holder.cell_contents)]
            elif (parts := trees.parts_of(holder)) and not isinstance(holder, tuple):
                if not copies.keys().isdisjoint(map(id, parts.values())):
                    trees.set_parts(holder, {key: copies.get(id(part), part) for key, part in parts.items()})

    def _reference_counts(self) -> list[int]:
        return [sys.getrefcount(made) for made, _ in self._copies]

    def original(self, value: Any) -> Any:
        return self._originals[id(value)][1] if id(value) in self._originals else value

    def named(self, parameters: Sequence[str]) -> dict[str, Any]:
        """The arguments' tensors, and what stands for their numbers, by names for them."""
        labels = [*parameters[: len(self.args)], *(f"args.{at}" for at in range(len(self.args) - len(parameters)))]
        return dict(self._named(dict(zip(labels, self.args, strict=True)) | self.kwargs, "", set()))

    def _named(self, parts: dict[Any, Any], prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
        for key, part in parts.items():
            is_walked = type(part) is tuple or id(self.original(part)) in self._reach.arguments
            if (is_walked or type(part) is Number) and id(part) not in seen:
                seen.add(id(part))
                inner = part._asdict() if isinstance(part, tuple) and hasattr(part, "_asdict") else trees.parts_of(part)
                yield from [(f"{prefix}{key}", part)] if inner is None else self._named(inner, f"{prefix}{key}.", seen)


def _are_same(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return list(a) == list(b) and all(map(operator.is_, a.values(), b.values()))


def with_tensors(result: Any, reach: Reach, made: dict[int, Any]) -> Any:
    """The result, with tensors for its arrays. A container from before the call is left as it is."""
    key = id(result)
    if type(result) is Tensor or type(result) in ATOMS or key in made:
        return made.get(key, result)
    made[key] = result
    if is_array(result):
        tensor = reach.arrays[reach.places[key]] if reach.places.get(key) in reach.arrays else tensor_of(result)
        made[key] = result if tensor is None else tensor
    elif key not in reach.places and (parts := trees.parts_of(result)) and not set(map(type, parts.values())) <= ATOMS:
        converted = {name: with_tensors(part, reach, made) for name, part in parts.items()}
        made[key] = result if _are_same(converted, parts) else trees.copy_with(result, converted)
    return made[key]
