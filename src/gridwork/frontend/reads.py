"""Finds all that a Python function may read when CPython runs it, and makes a guard for each part.

Nothing is run. The walk starts at the names in the function's bytecode, and goes through helpers, classes, modules,
objects, containers and arrays. It errs towards finding too much.
"""

from __future__ import annotations

import builtins
import collections
import contextvars
import dis
import functools
import gc
import importlib.util
import inspect
import itertools
import mmap
import operator
import os
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.errors import Error
from gridwork.core.structs import Record, is_generated
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import libraries
from gridwork.frontend.guards import MISSING, Guard, contents_of, is_container, is_immutable, items_in, namespace_of
from gridwork.frontend.own_attributes import slots_of

MOST_BYTES = 64 << 20  # Of what one launch compares.
MOST_INSTALLED = 128  # Values inside other installed packages. A call into a large one could reach all of it.
_ITEM_BYTES = 64  # An item takes about as long to compare as this many bytes.
_ATOMS = frozenset([int, float, complex, bool, str, bytes, range, type(None), types.CodeType])
_CACHED = type(functools.cache(int))
_WRAPPERS = (
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial, property, staticmethod),
    *(classmethod, operator.itemgetter, operator.methodcaller, slice, np.ufunc),
)
_CODE = (type, types.FunctionType, types.ModuleType, types.CodeType, *_WRAPPERS)
_SHARE_OF_CODE = 1 / 16  # An installed package's code is walked, but needs no guard.
_ARRAY_FACTS = ("shape", "ndim", "size", "dtype", "itemsize", "nbytes")
# Code that has one of these names may read attributes that it does not name.
REFLECTIVE = {"getattr", "vars", "__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "methodcaller"}
REFLECTIVE |= {"getmembers", "dumps", "globals", "eval", "exec"}
_READ_THE_ENVIRONMENT = ("getenv", "getenvb", "expandvars", "expanduser")
_FIND_MODULES = {"import_module", "__import__", "modules"}
# Their objects hold no values to compute with, and lead to most of the process.
_MACHINERY = {"logging", "threading", "_thread", "_io", "queue", "asyncio", "concurrent", "multiprocessing", "socket"}
_MACHINERY |= {"typing", "jax", "jaxlib", "re"}
# Bases that call none of their subclasses' ordinary methods.
_PASSIVE = {"builtins", "abc", "typing", "types", "enum", "collections", "argparse"}


class Item(NamedTuple):
    """A step that is a subscript, as against an attribute."""

    key: Any


class _Path(NamedTuple):
    """A global or a closure variable, and the attributes, constant items or `len` that the code at once takes of it."""

    is_global: bool
    name: str
    steps: tuple[Any, ...]


class _Uses(NamedTuple):
    paths: list[_Path]
    names: set[str]  # The globals and attributes that it reads, and the words in its strings.
    imports: list[str]


class Reads:
    """`is_private` picks out the objects that only the caller has. What they hold is watched, but they are not."""

    def __init__(self, is_private: Callable[[Any], bool] = lambda value: False) -> None:
        self.guards: dict[Any, Guard] = {}
        self.names: set[str] = set()
        self.is_complete = True  # False if something was too large to compare, or could not be read.
        self._is_private = is_private
        self._bytes, self._installed = 0, 0.0
        self._packages: set[str] = set()  # Those of the functions that were given.
        self._seen: dict[int, Any] = {}
        self._waiting: collections.deque[tuple[str, Any]] = collections.deque()
        self._waiting_installed: collections.deque[tuple[str, Any]] = collections.deque()  # These come last.
        self._is_installed = False  # Whether the value that is being visited is, or was reached from, such a package's.
        self._unnamed: dict[
            str, list[tuple[Any, bool, bool]]
        ] = {}  # Attributes that no code has named yet: their owners.

    def follow(self, name: str, value: Any) -> None:
        """Add what `value` holds, and what it may read if it is called. `name` is for messages."""
        if isinstance(value, types.FunctionType):
            self._packages.add(_package(value.__globals__.get("__name__")))
        self._waiting.append((name, value))
        while self._waiting or (self._waiting_installed and self._installed < MOST_INSTALLED):
            self._is_installed = not self._waiting
            name, value = (self._waiting or self._waiting_installed).popleft()
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            if isinstance(value, type | types.FunctionType | types.ModuleType):
                is_installed = (
                    libraries.is_installed(value) and _package(libraries.module_of(value)) not in self._packages
                )
                if is_installed and not self._is_installed:
                    self._waiting_installed.append((name, value))
                    continue
                self._is_installed = is_installed
            self._seen[id(value)] = value
            self._visit(name, value)
        self._is_installed = False

    def _watch(self, owner: Any, key: Any, name: str, read: Callable[..., Any], *args: Any) -> Any:
        value = read(*args)
        if self._is_installed:
            is_code = (
                value is MISSING or isinstance(value, _CODE) or key in ("__dict__", "__defaults__", "__kwdefaults__")
            )
            self._installed += _SHARE_OF_CODE if is_code else 1
            if is_code or self._installed > MOST_INSTALLED:
                return value
        if not self._is_private(owner):
            self.guards.setdefault((id(owner), key), Guard(name, functools.partial(read, *args), value))
        return value

    def _add(self, name: str, values: Any) -> None:
        waiting = self._waiting_installed if self._is_installed else self._waiting
        waiting.extend((name, value) for value in values if type(value) not in _ATOMS)

    def _has_room(self, size: int) -> bool:
        if self._is_installed and size > MOST_INSTALLED * _ITEM_BYTES:  # One of its tables or caches.
            return False
        self._bytes += size
        self.is_complete &= self._bytes <= MOST_BYTES
        return self.is_complete

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, types.ModuleType):
            if not libraries.is_stable(value.__name__):
                self._visit_attributes(value, reflects=not libraries.is_foreign_module(value.__name__))
        elif issubclass(kind, Tensor | Pointer | Record):
            self._visit_tensor(name, value)
        elif _is_ours(kind):
            self._add(name, [getattr(value, "__dict__", {}).get("__wrapped__")])
        elif value is not sys.modules and not _is_machinery(value):
            self._visit_contents(name, value)
            self._visit_attributes(value, is_opaque=not all(map(is_passive, kind.__mro__)))
            self._add(name, [kind])

    def _visit_contents(self, name: str, value: Any) -> None:
        what = f"an item of {name}"
        if isinstance(value, np.ndarray):
            if not is_immutable(value) and self._has_room(value.nbytes):
                self._watch(value, None, what, contents_of, value)
                self._add(name, value.flat if value.dtype == object else ())
        elif is_container(value) and not isinstance(value, bytearray):
            if self._has_room(len(value) * _ITEM_BYTES):
                self._add(name, self._watch(value, None, what, items_in, value))
                self._add(name, [value.default_factory] if isinstance(value, collections.defaultdict) else ())
        elif isinstance(value, tuple | frozenset):
            self._add(name, value)
        elif isinstance(value, _WRAPPERS):
            self._add(name, gc.get_referents(value))
        elif isinstance(value, _CACHED):  # What it has kept is part of its answer, until `cache_clear`.
            if self._has_room(value.cache_info().currsize * _ITEM_BYTES):
                self._add(name, [value.__wrapped__, *self._watch(value, None, name, _referents, value)])
        elif isinstance(value, weakref.ref):
            self._add(name, [self._watch(value, None, name, value)])
        elif isinstance(value, contextvars.ContextVar):
            self._add(name, [self._watch(value, None, name, value.get, MISSING)])
        elif hasattr(type(value), "__dlpack__"):
            self._visit_tensor(name, value)
        elif isinstance(value, np.void) or not isinstance(value, np.generic | mmap.mmap):
            with suppress(TypeError, ValueError):  # Few objects are buffers.
                if self._has_room(memoryview(value).nbytes):  # type: ignore[arg-type]
                    self._watch(value, None, what, _bytes_in, value)

    def _visit_tensor(self, name: str, value: Any) -> None:
        value = value._window if isinstance(value, Pointer) else value._element if isinstance(value, Record) else value
        if self._is_private(value) or (isinstance(value, Tensor) and getattr(value._storage, "is_constant", True)):
            return
        try:
            tensor = _as_tensor(value)
            if self._has_room(tensor.size * tensor.dtype.itemsize):
                self._watch(value, None, f"an item of {name}", _elements_of, value)
        except Error:
            self.is_complete = False

    def _visit_class(self, kind: type) -> None:
        if not libraries.is_foreign(kind) and not _is_ours(kind):
            is_opaque = not self._is_installed and not all(map(is_passive, kind.__mro__))
            self._visit_attributes(kind, is_opaque)
            self._add(f"`{kind.__name__}`", [*kind.__bases__, type(kind)])

    def _visit_attributes(self, owner: Any, is_opaque: bool = False, reflects: bool = True) -> None:
        """Follow those that some code names; or all, if code that the walk does not enter may read them."""
        names = [name for name in getattr(owner, "__dict__", ()) if isinstance(name, str)] + slots_of(type(owner))
        if reflects and (names or hasattr(owner, "__dict__")) and not isinstance(owner, (*_WRAPPERS, _CACHED)):
            self._watch(owner, "__dict__", "an object's attributes", _outline, owner)
        # Their `==`, `hash` and `repr` read every field.
        is_record = isinstance(owner, types.SimpleNamespace) or hasattr(type(owner), "__dataclass_fields__")
        for name in names:
            if name.startswith("__") and name.endswith("__"):
                if name in ("__wrapped__", "__getattr__") or (isinstance(owner, type) and _is_method(owner, name)):
                    self._add(f"`{name}`", [self._attribute(owner, name)])
            elif is_opaque or name in self.names or (reflects and self.names & REFLECTIVE):
                self._add(f"`{name}`", [self._attribute(owner, name)])
            else:
                self._unnamed.setdefault(name, []).append((owner, reflects, self._is_installed))
                if is_record and not hasattr(type(value := self._attribute(owner, name)), "__dlpack__"):
                    self._add(f"`{name}`", [value])

    def _attribute(self, owner: Any, name: str) -> Any:
        what = f"the attribute `{name}`"
        if isinstance(owner, type | types.ModuleType):
            namespace = namespace_of(owner) if isinstance(owner, type) else vars(owner)
            return self._watch(namespace, name, what, namespace.get, name, MISSING)
        return self._watch(owner, name, what, _stored, owner, name)

    def _note_names(self, names: set[str]) -> None:
        new = names - self.names
        self.names |= new
        outer = self._is_installed
        for name in list(self._unnamed) if new & REFLECTIVE else new & self._unnamed.keys():
            for owner, reflects, is_installed in self._unnamed[name]:
                if reflects or name in new:
                    self._is_installed = is_installed
                    self._add(f"`{name}`", [self._attribute(owner, name)])
        self._is_installed = outer

    def _visit_function(self, function: types.FunctionType) -> None:
        name, module = f"`{function.__name__}`", function.__globals__.get("__name__")
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if libraries.is_stable(module) or libraries.is_foreign_module(module):
            if function.__name__ in _READ_THE_ENVIRONMENT:
                self._add("`os.environ`", [os.environ])
            if not libraries.is_foreign_module(function.__module__) and not libraries.is_stable(function.__module__):
                self._add(name, [*map(_in_cell, cells.values()), *vars(function).values()])  # It wraps the user's.
            return
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, attribute):
                self._add(name, [self._watch(function, attribute, name, getattr, function, attribute)])
        if vars(function):
            self._visit_attributes(function)
        uses = _uses_of(function.__code__)
        if not is_generated(function):
            self._note_names(uses.names)
        for path in uses.paths:
            what, namespace = f"`{path.name}`", function.__globals__
            if path.is_global:
                value = self._watch(namespace, path.name, what, namespace.get, path.name, MISSING)
                self._take_steps(what, vars(builtins).get(path.name) if value is MISSING else value, path.steps)
            elif (cell := cells.get(path.name)) is not None and _in_cell(cell) is not MISSING:
                self._take_steps(what, self._watch(cell, None, what, getattr, cell, "cell_contents"), path.steps)
        self._add(name, _modules_used(function, uses))

    def _take_steps(self, name: str, value: Any, steps: tuple[Any, ...]) -> None:
        """Watch no more of a value than the code takes, as far as that is plain to see."""
        for step in steps:
            if isinstance(step, Item):
                if type(value) is not dict or value is sys.modules:
                    break
                value = self._watch(value, step, f"an item of {name}", value.get, step.key, MISSING)
            elif step is len or (step in _ARRAY_FACTS and hasattr(type(value), "__dlpack__")):
                if libraries.is_foreign(type(value)) or isinstance(value, Tensor):
                    with suppress(TypeError, AttributeError):
                        self._watch(value, step, name, *((len, value) if step is len else (getattr, value, step)))
                        return
                break
            elif isinstance(value, types.ModuleType) and libraries.is_stable(value.__name__):
                return
            elif not _is_stored(value, step):
                break
            else:
                name = f"the attribute `{step}`"
                value = self._watch(value, step, name, getattr, value, step)
        self._add(name, [value])


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _is_ours(kind: type) -> bool:
    return _package(kind.__module__) == "gridwork"


def is_passive(base: type) -> bool:
    return _package(base.__module__) in _PASSIVE or not (libraries.is_foreign(base) or libraries.is_installed(base))


def _is_machinery(value: Any) -> bool:
    kind = type(value)
    if _package(kind.__module__) in _MACHINERY and (
        libraries.is_foreign(kind) or _package(kind.__module__) == "jaxlib"
    ):
        return kind is not threading.local
    wrapped = getattr(value, "__wrapped__", None) if callable(value) and libraries.is_foreign(kind) else None
    return isinstance(wrapped, types.FunctionType) and libraries.is_foreign(wrapped)


def _is_method(kind: type, name: str) -> bool:
    return isinstance(vars(kind)[name], types.FunctionType | staticmethod | classmethod)


def _is_stored(owner: Any, name: str) -> bool:
    """Whether an attribute is there to be read, with no code to run."""
    found = inspect.getattr_static(owner, name, MISSING)
    if found is MISSING or _is_ours(type(owner)) or isinstance(type(owner).__getattribute__, types.FunctionType):
        return False
    if isinstance(found, types.MemberDescriptorType):
        return hasattr(owner, name)
    is_own = not isinstance(owner, type) and getattr(owner, "__dict__", {}).get(name, MISSING) is found
    return is_own or not hasattr(type(found), "__get__")


def _stored(owner: Any, name: str) -> Any:
    if name in (own := getattr(owner, "__dict__", {})):
        return own[name]
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return MISSING


def _outline(owner: Any) -> tuple[Any, ...]:
    return type(owner), *getattr(owner, "__dict__", ())


def _in_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _referents(value: Any) -> tuple[Any, ...]:
    return tuple(gc.get_referents(value))


def _bytes_in(buffer: Any) -> bytes:
    return memoryview(buffer).tobytes()


def _as_tensor(array: Any) -> Tensor:
    return array if isinstance(array, Tensor) else Tensor(array.detach() if hasattr(array, "detach") else array)


def _elements_of(array: Any) -> tuple[Any, ...]:
    elements = _as_tensor(array).numpy()
    return str(elements.dtype), elements.shape, elements.tobytes()


def _modules_used(function: types.FunctionType, uses: _Uses) -> Iterator[Any]:
    """The modules that a function imports, or finds by name. One not yet imported is met once it has run."""
    namespace = function.__globals__
    for name in uses.imports:
        with suppress(ImportError):
            whole = importlib.util.resolve_name(name, namespace.get("__package__"))
            yield from (sys.modules.get(whole), sys.modules.get(_package(whole)))
    if uses.names & _FIND_MODULES:
        yield from (sys.modules.get(text) for text in function.__code__.co_consts if isinstance(text, str))
    if uses.names & {"globals", "eval", "exec", "modules"}:
        own = sys.modules.get(namespace.get("__name__", ""))
        yield own if getattr(own, "__dict__", None) is namespace else namespace


@functools.lru_cache(maxsize=512)
def _uses_of(code: types.CodeType) -> _Uses:
    uses = _Uses([], set(), [])
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL", "PRECALL")]
    for index, step in enumerate(steps):
        is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
        if is_global or (step.opname.startswith("LOAD_") and step.opname.endswith("DEREF")):
            uses.paths.append(_Path(is_global, step.argval, _steps_after(steps, index)))
        if step.opname == "IMPORT_NAME":
            level = steps[index - 2].argval
            uses.imports.append("." * (level if type(level) is int else 0) + step.argval)
        elif step.opcode in dis.hasname and not step.opname.startswith(("STORE_", "DELETE_")):
            if not _is_plain_getattr(steps, index):
                uses.names.add(step.argval)
    constants = list(code.co_consts)
    while constants:
        constant = constants.pop()
        if isinstance(constant, types.CodeType):
            inner = _uses_of(constant)
            uses.paths.extend(inner.paths)
            uses.names.update(inner.names)
            uses.imports.extend(inner.imports)
        elif isinstance(constant, tuple | frozenset):
            constants += constant
        elif isinstance(constant, str):  # For `hasattr`, `match` and "{0.name}".
            uses.names.update({*re.findall(r"(?:^|\.)(\w+)(?=$|[.:!\[}])", constant)} - REFLECTIVE)
    return uses


def _is_plain_getattr(steps: list[dis.Instruction], start: int) -> bool:
    """Whether `getattr(a.b, "name")` starts here, with at most a constant or a variable as its default."""
    if steps[start].argval != "getattr":
        return False
    rest = list(itertools.dropwhile(lambda step: step.opname == "LOAD_ATTR", steps[start + 2 : start + 12]))
    if len(rest) < 3 or rest[0].opname != "LOAD_CONST" or not steps[start + 1].opname.startswith("LOAD_"):
        return False
    count = 3 if rest[1].opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_DEREF") else 2
    return (rest[count - 1].opname, rest[count - 1].argval) == ("CALL", count)


def _steps_after(steps: list[dis.Instruction], start: int) -> tuple[Any, ...]:
    found: list[Any] = []
    index = start + 1
    while index + 1 < len(steps):
        step, following = steps[index : index + 2]
        is_subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found.append(step.argval)
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and is_subscript and type(step.argval) in (str, int):
            found.append(Item(step.argval))
            index += 1
        else:
            before = steps[start - 1]
            if (before.opname, before.argval, step.opname, step.argval) == ("LOAD_GLOBAL", "len", "CALL", 1):
                found.append(len)
            break
        index += 1
    return tuple(found)
