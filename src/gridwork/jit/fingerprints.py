"""Digests of host values that are the same in every process, and differ wherever a compile could.

The frontend can get only to what a kernel's function and arguments lead to, so all of that is described, however it
would be read: a function by its code, its file's text and its globals, an object by its class and its attributes.
The walk knows a closed list of kinds, and any other raises `Unknown`. Of a module's attributes and a class's methods,
it follows those that some code names. `index.py` adds whatever else the frontend reads.
"""

from __future__ import annotations

import builtins
import collections
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import marshal
import operator
import re
import sys
import types
import typing
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.dtypes import BY_NAME, DType
from gridwork.core.structs import is_generated
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import libraries, registry, source, type_hints
from gridwork.frontend.guards import MISSING, items_in, namespace_of
from gridwork.frontend.own_attributes import slots_of
from gridwork.jit.specs import StaticSpec

MOST_VALUES, MOST_ARRAY_BYTES = 200_000, 1 << 20
_ATOMS = frozenset([int, float, complex, bool, str, bytes, type(None), type(...), types.CodeType])
_CONTAINERS = (list, dict, set, frozenset, collections.OrderedDict, types.MappingProxyType)
_BUILT_ON = (object, tuple, int, float, str)  # A class that extends any other type of C's may hide its state.
_PLAIN_BASES = {"abc", "argparse", "dataclasses", "enum", "typing"}
# Libraries whose functions are taken to depend only on their arguments, besides those that no program changes.
_PURE = {*_PLAIN_BASES, "_operator", "_functools", "collections", "copy", "ml_dtypes", "numbers", "torch", "types"}
_IMPURE_BUILTINS = (open, input, eval, exec, globals, __import__)
_PARTS = {
    range: ("start", "stop", "step"),
    slice: ("start", "stop", "step"),
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords", "__dict__"),
    type(functools.cache(int)): ("__wrapped__",),
    types.WrapperDescriptorType: ("__objclass__", "__name__"),
    types.MethodDescriptorType: ("__objclass__", "__name__"),
    types.MemberDescriptorType: ("__objclass__", "__name__"),
    types.GetSetDescriptorType: ("__objclass__", "__name__"),
    types.MethodWrapperType: ("__self__", "__name__"),
    typing.TypeVar: ("__name__",),
    StaticSpec: ("value",),
}
_TUPLE_FIELD = type(vars(dis.Positions)["lineno"])
_METHODS = (types.FunctionType, staticmethod, classmethod)
# Python never calls these of its own accord while a kernel compiles. The frontend guards those that it inlines.
_CALLED_BY_NAME = {"__init__", "__post_init__", "__init_subclass__", "__del__", "__annotate__", "__annotate_func__"}
_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__annotations__", "__annotations_cache__", "_abc_impl"}
_QUOTED_ANNOTATION = re.compile(r"""(?::|->)[\s(]*["']([^\n]+)["']""")
_WORD = re.compile(r"[^\W\d]\w*")
_LOAD_GLOBAL, _IMPORT_NAME = dis.opmap["LOAD_GLOBAL"], dis.opmap["IMPORT_NAME"]


class Unknown(Exception):
    """Something has no fingerprint. The message says what."""


class Fingerprint:
    def __init__(self) -> None:
        self.objects: list[Any] = []  # In the order met, so that a number means the like object in another process.
        self.texts: dict[types.FunctionType, list[str]] = {}  # The lines of each of the user's functions' files.
        self._numbers: dict[int, int] = {}
        self._described: set[int] = set()
        self._marks: list[Any] = []
        self._waiting: collections.deque[Any] = collections.deque()
        self._names: set[str] = set()
        self._unnamed: dict[str, list[Any]] = {}  # Methods and modules' attributes that no code has named yet.

    def of(self, values: Iterable[Any]) -> bytes:
        """A digest of these values, given all that this has been asked about before."""
        self._add(*values)
        while self._waiting:
            self._describe(self._waiting.popleft())
        marks, self._marks = self._marks, []
        return hashlib.sha256(marshal.dumps(marks, 2)).digest()  # Later versions show which objects are shared.

    def copy(self) -> Fingerprint:
        twin = Fingerprint()
        vars(twin).update((name, value.copy()) for name, value in vars(self).items())
        twin._unnamed = {name: list(values) for name, values in self._unnamed.items()}
        return twin

    def number_of(self, value: Any) -> int:
        if id(value) not in self._numbers:
            raise Unknown(f"a {type(value).__name__} that its arguments and its code do not lead to")
        return self._numbers[id(value)]

    def _number(self, value: Any) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return self._numbers[id(value)]

    def _add(self, *values: Any) -> None:
        marks = self._marks
        if len(marks) + len(values) > MOST_VALUES:
            raise Unknown(f"over {MOST_VALUES:,} values")
        for value in values:
            kind = type(value)
            if kind in _ATOMS:
                marks.append(value)
            elif kind is tuple:
                marks.append((len(value),))
                self._add(*value)
            elif kind is DType and value.name in BY_NAME:
                marks.append((value.name,))
            else:
                marks.append([self._number(value)])
                if id(value) not in self._described:
                    self._described.add(id(value))
                    self._waiting.append(value)

    def _describe(self, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._describe_function(value)
        elif issubclass(kind, type):
            self._describe_class(value)
        elif kind is types.ModuleType:
            self._describe_module(value)
        elif kind in _CONTAINERS:
            self._add(kind.__name__, items_in(value))
        elif kind in _PARTS:
            self._add(kind.__name__, *(getattr(value, part) for part in _PARTS[kind]))
        elif kind is types.CellType:
            self._add("cell", () if value == types.CellType() else (value.cell_contents,))
        elif kind is types.BuiltinFunctionType:
            self._describe_built_in(value)
        elif value is MISSING or value is NotImplemented:
            self._add("marker", value is MISSING)
        elif kind in (_TUPLE_FIELD, operator.itemgetter, operator.attrgetter):
            self._add(kind.__name__, value.__reduce__()[1])
        elif kind is np.ndarray or (issubclass(kind, np.generic) and _is_pure(kind.__module__)):
            self._describe_array(value)
        elif kind is Tensor and getattr(value._storage, "is_constant", False):
            self._add("constant", value.dtype, np.asarray(value))
        elif issubclass(kind, np.dtype) or (kind.__module__, kind.__name__) == ("torch", "dtype"):
            self._add(kind, repr(value))
        elif kind in (np.ufunc, type(np.sum)) and id(vars(np).get(value.__name__)) == id(value):
            self._add("numpy", value.__name__)
        elif kind is type(np.sum) and _is_pure(value.__module__) and _is_importable(value):
            self._add("numpy", value.__module__, value.__name__)
        elif origin := typing.get_origin(value):
            self._add("generic", origin, typing.get_args(value))
        elif kind is typing._SpecialForm:
            self._add("typing", repr(value))
        else:
            self._describe_object(value)

    def _describe_array(self, array: Any) -> None:
        if array.dtype.hasobject or array.nbytes > MOST_ARRAY_BYTES:
            raise Unknown("a large array, or one of objects")
        owners = (array, getattr(array, "base", None))
        is_writable = any(isinstance(owner, np.ndarray) and owner.flags.writeable for owner in owners)
        self._add(type(array), array.dtype, array.shape, is_writable, array.tobytes())

    def _describe_built_in(self, function: Any) -> None:
        owner = function.__self__
        if owner is not None and not isinstance(owner, types.ModuleType):
            self._add("method", owner, function.__name__)
        elif _is_pure(function.__module__) and function not in _IMPURE_BUILTINS:
            self._add("built-in", function.__module__, function.__qualname__, _version_of(function.__module__))
        else:
            raise Unknown(f"`{function.__name__}`")

    def _describe_object(self, value: Any) -> None:
        kind = type(value)
        is_ours = libraries.is_gridworks(kind.__module__)
        base, slots, left_out = (_layout_of_ours if is_ours else _layout_of)(kind)
        contents = () if base is object else base.__getnewargs__(value)
        attributes = getattr(value, "__dict__", None)
        if attributes and is_ours:
            attributes = tuple(pair for pair in attributes.items() if pair[0] not in left_out)
        self._add("object", kind, contents, tuple(getattr(value, name, MISSING) for name in slots), attributes)

    def _describe_module(self, module: types.ModuleType) -> None:
        name = module.__name__
        if _is_pure(name) and sys.modules.get(name) is module:
            self._add("library", name, _version_of(name))
            attributes = [pair for pair in list(vars(module).items()) if type(pair[1]) in _ATOMS]
        elif libraries.is_foreign_module(name) or libraries.is_stable(name):
            raise Unknown(f"the module `{name}`")
        else:
            self._add("module", name, vars(module).get("__getattr__"))
            attributes = list(vars(module).items())
        for key, value in attributes:
            self._add_if_named(key, (module, key, value))

    def _describe_class(self, kind: type) -> None:
        self._number(members := namespace_of(kind))
        self._add("class", kind.__module__, kind.__qualname__, kind.__name__, kind.__bases__, type(kind))
        if libraries.is_foreign(kind) or _is_pure(kind.__module__):
            if _is_importable(kind) or not kind.__flags__ & libraries.MADE_AT_RUN_TIME:
                self._add(_version_of(kind.__module__))
                return
        if isinstance(members.get("__new__"), types.BuiltinFunctionType) or _is_registered(kind):
            raise Unknown(f"the class `{kind.__name__}`")
        self._add_annotations(inspect.get_annotations(kind), type_hints.namespace_of(kind))
        names = tuple(name for name in members if name not in _BOOKKEEPING)
        self._add(names)
        for name in names:
            is_special = name[0] == name[-1] == "_" and name not in _CALLED_BY_NAME
            if isinstance(members[name], _METHODS) and not is_special:
                self._add_if_named(name, (kind, name, members[name]))
            else:
                self._add(members[name])

    def _describe_function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        module = namespace.get("__name__")
        if _is_pure(module) and _is_importable(function, module):
            self._add("library", module, function.__qualname__, _version_of(module))
            return
        self._add(code, module, function.__module__, function.__name__, function.__qualname__)
        self._add(function.__defaults__, function.__kwdefaults__, vars(function))
        if is_generated(function):
            return
        self._add(function.__closure__)
        if _is_pure(module):
            return
        if libraries.is_foreign(function) or _is_registered(function):
            raise Unknown(f"`{module}.{function.__name__}`")
        self._number(namespace)
        self._number(vars(builtins))
        self.texts[function] = lines = next(source._texts_that_may_hold(function), ("", []))[1]
        uses = _uses_of(code)
        self._add(_digest_of("".join(lines)))
        self._add_globals(uses.globals, namespace)
        self._note_names(uses.names)
        self._add_annotations(function.__annotations__, namespace)
        # A variable's annotation leaves no bytecode.
        body, around = "".join(lines[code.co_firstlineno - 1 : uses.last_line]), type_hints.locals_around(function)
        self._add_annotations(dict(enumerate(_QUOTED_ANNOTATION.findall(body))), namespace)
        if around:
            self._note_names(words := _WORD.findall(body))
            self._add(tuple((name, around[name]) for name in dict.fromkeys(words) if name in around))

    def _add_annotations(self, annotations: dict[Any, Any], namespace: dict[str, Any]) -> None:
        """One that is a string stands for whatever its words name."""
        self._number(namespace)
        written = {name: getattr(value, "__forward_arg__", value) for name, value in annotations.items()}
        words = _WORD.findall(" ".join(text for text in written.values() if isinstance(text, str)))
        self._add(tuple(written.items()))
        self._add_globals(words, namespace)
        self._note_names(words)

    def _add_globals(self, names: Iterable[str], namespace: dict[str, Any]) -> None:
        self._add(*(namespace.get(name, vars(builtins).get(name, MISSING)) for name in names))

    def _add_if_named(self, name: str, entry: tuple[Any, ...]) -> None:
        if name in self._names:
            self._add(entry)
        else:
            self._unnamed.setdefault(name, []).append(entry)

    def _note_names(self, names: Iterable[str]) -> None:
        for name in names:
            self._names.add(name)
            self._add(*self._unnamed.pop(name, ()))


class _Uses(NamedTuple):
    globals: list[str]
    names: list[str]  # Those of attributes too, and the strings that could be one.
    last_line: int


def _uses_of(code: types.CodeType) -> _Uses:
    """`dis` would take longer than all the rest of a warm start."""
    found, names, extension = [], list(code.co_names), 0
    for opcode, argument in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if opcode == _LOAD_GLOBAL:
            found.append(code.co_names[(extension | argument) >> 1])
        elif opcode == _IMPORT_NAME:
            raise Unknown(f"an import in `{code.co_name}`")
        extension = (extension | argument) << 8 if opcode == dis.EXTENDED_ARG else 0
    last_line = max(line or 0 for _, _, line in code.co_lines())
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _uses_of(constant)
            found, names, last_line = found + inner.globals, names + inner.names, max(last_line, inner.last_line)
        elif isinstance(constant, str) and constant.isidentifier():
            names.append(constant)
    return _Uses(list(dict.fromkeys(found)), names, last_line + 1)


@functools.lru_cache(maxsize=16)
def _digest_of(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="backslashreplace")).digest()


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_pure(module: str | None) -> bool:
    package = _package(module)
    is_listed = package in _PURE and (libraries.is_foreign_module(package) or package == "ml_dtypes")
    return is_listed or libraries.is_stable(module)


def _version_of(module: str | None) -> str:
    return str(getattr(sys.modules.get(_package(module)), "__version__", ""))


def _is_registered(definition: Any) -> bool:
    return id(definition) in registry.cpython_callables or id(definition) in registry.replacements


def _is_importable(definition: Any, module: str | None = None) -> bool:
    found: Any = sys.modules.get(module or definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is definition or (found is None and definition.__module__ == "gridwork" and _is_renamed(definition))


def _is_renamed(definition: Any) -> bool:
    """Some classes give `gridwork` as their module, so that messages show the name that users know."""
    return isinstance(definition, type) and "<locals>" not in definition.__qualname__


def _shows_its_state(base: type) -> bool:
    """Whether what this class gives its instances is all in their attributes."""
    if base in _BUILT_ON or base in (types.SimpleNamespace, types.DynamicClassAttribute, enum.Enum, dataclasses.Field):
        return True
    if libraries.is_foreign(base):
        return _package(base.__module__) in _PLAIN_BASES
    return bool(base.__flags__ & libraries.MADE_AT_RUN_TIME)


def _layout_of(kind: Any) -> tuple[Any, list[str], set[str]]:
    """The type of C's that a class extends, its slots, and the attributes that only record an object's use."""
    if issubclass(kind, Tensor | typing.ForwardRef) or not all(map(_shows_its_state, kind.__mro__)):
        raise Unknown(f"a {kind.__name__}")
    members = [pair for base in kind.__mro__ for pair in vars(base).items()]
    derived = {name for name, member in members if isinstance(member, functools.cached_property)}
    base = next(base for base in kind.__mro__ if base in _BUILT_ON)
    return base, slots_of(kind), derived.union(*(member for name, member in members if name == "_bookkeeping"))


_layout_of_ours: Any = functools.lru_cache(maxsize=128)(_layout_of)
