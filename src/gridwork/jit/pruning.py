"""Which parts of modules, classes, objects and dicts a pickled kernel needs. The rest may be secret, and stays here."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable
from typing import Any

from gridwork.frontend.reads import REFLECTIVE, Item, Reads, is_passive


class Needs(Reads):
    """Walks as `Reads` does, but notes which parts are taken in place of guarding them."""

    def __init__(self) -> None:
        super().__init__()
        self._taken: dict[int, tuple[Any, set[Any]]] = {}
        self._dicts: dict[int, dict[Any, Any]] = {}

    def _watch(self, owner: Any, key: Any, name: str, read: Callable[..., Any], *args: Any) -> Any:
        self._taken.setdefault(id(owner), (owner, set()))[1].add(key)
        return read(*args)

    def _has_room(self, size: int) -> bool:
        return True

    def _visit_tensor(self, name: str, value: Any) -> None:
        pass

    def include(self, value: Any, path: tuple[str, ...] = ()) -> None:
        """Add a value that the pickle will have, or the attribute at the end of a path from it."""
        self._note_names(set(path))
        self._take_steps("", value, path)
        self.follow("", None)
        self._dicts.clear()

    def extent(self) -> tuple[int, ...]:
        """A measure of what is needed so far. It grows whenever more is found."""
        return len(self._seen), len(self.names), sum(len(keys) for _, keys in self._taken.values())

    def _parts_of(self, value: Any) -> set[Any] | None:
        """The names of the parts of `value` that the code takes. None if it may use any, or pass it on."""
        parts = None if id(value) in self._seen else self._taken.get(id(value), (None, None))[1]
        return None if parts is None or len in parts else parts

    def pruned(self, value: Any) -> Any:
        """`value`, less a dict's unused entries. A pickler cannot be asked how to write a dict."""
        if type(value) is not dict or (parts := self._parts_of(value)) is None:
            return value
        if id(value) not in self._dicts:
            copy = self._dicts[id(value)] = {}
            copy.update({key: self.pruned(item) for key, item in value.items() if Item(key) in parts})
        return self._dicts[id(value)]

    def of_object(self, value: Any) -> dict[str, Any] | None:
        """The attributes that are needed, or None if it must go whole."""
        kind = type(value)
        is_plain = kind is types.SimpleNamespace or (
            kind.__new__ is object.__new__
            and all(getattr(kind, name) is getattr(object, name) for name in ("__reduce__", "__reduce_ex__"))
            and not any(vars(base).get("__slots__") for base in kind.__mro__)
        )
        if not is_plain or not hasattr(value, "__dict__") or (parts := self._parts_of(value)) is None:
            return None
        return {name: self.pruned(item) for name, item in vars(value).items() if name in parts}

    def of_module(self, module: types.ModuleType) -> dict[str, Any]:
        parts = self._parts_of(module)
        members = {name: item for name, item in vars(module).items() if name != "__builtins__"}
        if parts is None and self.names & REFLECTIVE:
            return members
        names = self.names | {"__getattr__"} if parts is None else parts
        return {name: self.pruned(item) for name, item in members.items() if name in names}

    def of_class(self, kind: type, members: dict[str, Any]) -> dict[str, Any]:
        if issubclass(kind, enum.Enum) or not all(map(is_passive, kind.__mro__)) or self.names & REFLECTIVE:
            return members
        # An override is kept, since its base's member would silently take its place.
        kept = {*self.names, *getattr(kind, "_fields", ()), *getattr(kind, "__dataclass_fields__", ()), "_abc_impl"}
        kept.update(name for base in kind.__mro__[1:] for name in vars(base))
        special = "_" if issubclass(kind, tuple) else "__"
        return {name: self.pruned(item) for name, item in members.items() if name in kept or name.startswith(special)}
