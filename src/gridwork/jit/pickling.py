"""Pickles a kernel: by name if another process can import it, and else with what it uses, and no more.

cloudpickle carries the functions and classes. This adds what the frontend needs besides their bytecode.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import os
import pickle
import sys
import types
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from gridwork.core.tensor.annotations import Dim, TensorType
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import excerpts, source, type_hints
from gridwork.jit import compiler
from gridwork.jit.pruning import Needs
from gridwork.lib.scopes import warp
from gridwork.runtime.arrays import constant

if TYPE_CHECKING:
    from gridwork.jit.kernel import Kernel

_VERSION = 3
_PYTHON = "{}.{}".format(*sys.version_info)
_PUBLIC_MODULES = ("gridwork", "gridwork.atomic", "gridwork.cuda", "gridwork.fast", "gridwork.random")
_CACHED = type(functools.cache(int))
_THIS_RUN = uuid.uuid4().hex  # Shared with forked children.
_tokens: weakref.WeakKeyDictionary[Kernel, str] = weakref.WeakKeyDictionary()
_sent: weakref.WeakValueDictionary[tuple[int, str], Kernel] = weakref.WeakValueDictionary()  # By process and token.
_whole_classes: weakref.WeakSet[type] = weakref.WeakSet()  # Defined here, so never to be filled in.


def reduce_kernel(kernel: Kernel, kernel_class: type, asker: types.FrameType) -> Any:
    """What `__reduce__` gives. `asker` is its caller, which is in `copy`, in cloudpickle, or any caller of `pickle`."""
    module = asker.f_globals.get("__name__", "")
    if module == "copy" or _can_be_imported(kernel):
        return getattr(kernel, "__qualname__", kernel.__name__)  # To `copy`, any name means the object itself.
    try:
        # The kernel must get the same classes as its arguments, which `pickle` sends by name and cloudpickle by value.
        data = _dump(kernel, kernel_class, program=None if "cloudpickle" in module else _this_program())
    except (TypeError, pickle.PicklingError) as error:
        raise pickle.PicklingError(f"`{kernel.__name__}` uses something that cannot be pickled: {error}") from error
    token = _tokens.setdefault(kernel, uuid.uuid4().hex)
    _sent[os.getpid(), token] = kernel
    is_cloudpickle = asker.f_code is cloudpickle.Pickler.dump.__code__
    companions = _companions_in(asker.f_locals["obj"], kernel_class) if is_cloudpickle else []
    return _load, (_VERSION, _PYTHON, token, data), companions or None, None, None, _fill_companions


def _dump(kernel: Kernel, kernel_class: type, program: str | None) -> bytes:
    """Pickle until nothing more is found to be needed, such as the methods of a class that an annotation names."""
    needs = Needs()
    needs.include(kernel)
    while True:
        file, extent = io.BytesIO(), needs.extent()
        _Pickler(file, kernel_class, program, needs).dump(kernel)
        if needs.extent() == extent:
            return file.getvalue()


def _load(version: int, python: str, token: str, data: bytes) -> Kernel:
    if (version, python) != (_VERSION, _PYTHON):
        raise pickle.UnpicklingError(
            f"This kernel was pickled by Python {python} in gridwork's format {version}, and this is Python {_PYTHON} "
            f"with format {_VERSION}. Only a kernel that is imported from a module can pass between versions."
        )
    return _sent.get((os.getpid(), token)) or _load_once(data)


@functools.lru_cache(maxsize=64)
def _load_once(data: bytes) -> Kernel:
    """Unpickle a kernel, or give the last copy: a worker may get it with many tasks, and should compile it once."""
    return pickle.loads(data)


def _can_be_imported(kernel: Any) -> bool:
    module = kernel.__module__ or "__main__"
    by_value = ("__main__", *cloudpickle.list_registry_pickle_by_value())
    is_by_value = any(f"{module}.".startswith(f"{name}.") for name in by_value)
    return not is_by_value and _look_up(module, getattr(kernel, "__qualname__", "")) is kernel


def _look_up(module: str, name: str) -> Any:
    return functools.reduce(lambda owner, key: getattr(owner, key, None), name.split("."), sys.modules.get(module))


def _this_program() -> str:
    """The same in the workers that `multiprocessing` starts, which have `__main__`'s definitions too."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    return os.path.abspath(file) if file else _THIS_RUN


@functools.cache
def _public_objects() -> dict[int, tuple[Any, ...]]:
    """How to get each of gridwork's own objects again. The frontend knows many of them by their identity."""
    found: dict[int, tuple[Any, ...]] = {id(warp.split(2**k)): (_lane_group, (2**k,)) for k in range(5)}
    for module in _PUBLIC_MODULES:
        for name in importlib.import_module(module).__all__:
            if not isinstance(value := _public(module, name), type):
                found[id(value)] = _public, (module, name)
    return found


def _public(module: str, name: str) -> Any:
    """A module's attribute. gridwork imports its parts on first use, so this process may not have it yet."""
    return getattr(importlib.import_module(module), name)


def _lane_group(lanes: int) -> Any:
    return warp.split(lanes)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, kernel_class: Any, program: str | None, needs: Needs) -> None:
        """A process that runs `program` will use its own classes of `__main__` in place of the copies."""
        super().__init__(file)
        self.kernel_class, self.program, self.needs = kernel_class, program, needs

    def reducer_override(self, value: Any) -> Any:
        if value is os.environ or value is getattr(os, "environb", os.environ):  # As `import os` would have it.
            return _public, ("os", "environ" if value is os.environ else "environb")
        if id(value) in _public_objects():
            return _public_objects()[id(value)]
        if isinstance(value, self.kernel_class) and not _can_be_imported(value):
            state: Any = value._function, value._options, self._for_annotations(value._function, value._namespace)
            return object.__new__, (type(value),), (self.kernel_class, *state), None, None, _fill_kernel
        if type(value) is Tensor and value._storage.is_constant:
            return constant, (value.numpy(), value.dtype)
        if type(value) is np.ndarray and not value.flags.writeable:  # Only then may a kernel capture it.
            return _read_only, (value.copy(),)
        if type(value) is Pointer:
            return Pointer._make, (value._window, value._position)
        if isinstance(value, _CACHED) and not _can_be_imported(value):  # It would go by name.
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, types.ModuleType) and _goes_by_value(value):
            return types.ModuleType, (value.__name__,), self.needs.of_module(value), None, None, _fill_object
        if not isinstance(value, type | types.FunctionType) and (state := self.needs.of_object(value)) is not None:
            return _make_object, (type(value),), state, None, None, _fill_object
        type_hints.make_readable(value)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:  # It goes by name.
            return reduced
        self.needs.include(value)
        make, arguments, (attributes, slots), _, _, fill = reduced
        if isinstance(value, type):
            _whole_classes.add(value)
            name = value.__qualname__ if _look_up("__main__", value.__qualname__) is value else ""
            state = fill, (self.needs.of_class(value, attributes), slots), _evaluated_annotations(value)
            return _make_class, (self.program, name, make, arguments), state, None, None, _fill_class
        slots["__globals__"] = {name: self.needs.pruned(item) for name, item in slots["__globals__"].items()}
        slots["__closure__"] = value.__closure__ and tuple(map(self._pruned_cell, value.__closure__))
        scopes = value.__globals__, type_hints.locals_around(value)
        state = fill, (attributes, slots), _excerpt_of(value), *(self._for_annotations(value, item) for item in scopes)
        return make, arguments, state, None, None, _fill_function

    def _pruned_cell(self, cell: types.CellType) -> types.CellType:
        with suppress(ValueError):  # It is empty.
            return types.CellType(self.needs.pruned(cell.cell_contents))
        return cell

    def _for_annotations(self, function: Any, scope: dict[str, Any]) -> dict[str, Any]:
        """What a function's annotations name in a scope. Its bytecode does not, so cloudpickle would leave that."""
        paths = [
            path for path in _named_in_annotations(function) if not isinstance(scope.get(path[0], ""), str | bytes)
        ]
        for name, *attributes in paths:
            self.needs.include(scope[name], tuple(attributes))
        return {name: self.needs.pruned(scope[name]) for name, *_ in paths}


def _goes_by_value(module: types.ModuleType) -> bool:
    names = cloudpickle.list_registry_pickle_by_value()
    return module.__name__ not in sys.modules or any(f"{module.__name__}.".startswith(f"{name}.") for name in names)


def _excerpt_of(function: types.FunctionType) -> excerpts.Excerpt | None:
    try:
        with compiler.lock:
            return excerpts.excerpt_of(*source.find(function))
    except source.SourceUnavailable:  # Such as a dataclass's `__init__`. A kernel that needs it will say so.
        return None


def _named_in_annotations(function: Any) -> list[list[str]]:
    with suppress(source.SourceUnavailable), compiler.lock:
        if isinstance(function := inspect.unwrap(function), types.FunctionType):
            return sorted(excerpts.dotted_names_in_annotations(source.find(function)[1]))
    return []


class _Search(cloudpickle.Pickler):
    """Lists the functions and classes that cloudpickle sends by value, apart from kernels'."""

    def __init__(self, kernel_class: type) -> None:
        super().__init__(types.SimpleNamespace(write=lambda data: None), protocol=5)
        self.kernel_class = kernel_class
        self.found: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (self.kernel_class, Tensor)) or (type(value) is np.ndarray and not value.dtype.hasobject):
            return int, ()
        type_hints.make_readable(value)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and len(reduced) == 6:
            self.found.append(value)
        return reduced


def _companions_in(whole: Any, kernel_class: type) -> list[tuple[Any, ...]]:
    """What the frontend needs for the functions and classes that travel with a kernel, and may be its arguments."""
    search = _Search(kernel_class)
    with suppress(Exception):  # The pickler that is at work will say so.
        search.dump(whole)
    companions: list[tuple[Any, ...]] = []
    for value in search.found:
        if isinstance(value, type):
            companions.append((value, _only_types(_evaluated_annotations(value))))
        elif excerpt := _excerpt_of(value):
            scopes, paths = (value.__globals__, type_hints.locals_around(value)), _named_in_annotations(value)
            named = (_only_types({name: scope[name] for name, *_ in paths if name in scope}) for scope in scopes)
            companions.append((value, excerpt, *named))
    return companions


def _only_types(values: dict[str, Any]) -> dict[str, Any]:
    def is_type(value: Any) -> bool:
        if isinstance(value, types.ModuleType):
            return not _goes_by_value(value)
        return isinstance(value, Dim | TensorType) or bool(type_hints.annotated_dtype(value))

    return {name: value for name, value in values.items() if is_type(value)}


def _fill_companions(kernel: Kernel, companions: list[tuple[Any, ...]]) -> None:
    for value, *details in companions:
        (_add_annotations if isinstance(value, type) else _add_source)(value, *details)


def _evaluated_annotations(kind: type) -> dict[str, Any]:
    """The values of a class's string annotations, which name things that the other process does not have."""
    written = type_hints.annotations_of(kind)
    values = {name: type_hints.resolve(text, type_hints.namespace_of(kind)) for name, text in written.items()}
    return {name: value for name, value in values.items() if value is not None and value is not written[name]}


def _fill_kernel(kernel: Kernel, state: tuple[Any, ...]) -> None:
    kernel_class, function, options, namespace = state
    kernel_class.__init__(kernel, function, options)
    kernel._namespace = namespace


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    fill, contents, *details = state
    fill(function, contents)
    _add_source(function, *details)


def _add_source(function: types.FunctionType, excerpt: excerpts.Excerpt | None, *scopes: dict[str, Any]) -> None:
    if excerpt:
        excerpts.adopt(function, excerpt)
    function.__globals__.update(scopes[0])
    type_hints._defined_among[function] = scopes[1]


def _make_object(kind: Any) -> Any:
    return kind.__new__(kind)


def _fill_object(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _make_class(program: str | None, name: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    if program == _this_program() and isinstance(own := _look_up("__main__", name), type):
        _whole_classes.add(own)
        return own
    return make(*arguments)


def _fill_class(kind: type, state: tuple[Any, ...]) -> None:
    fill, contents, annotations = state
    if kind not in _whole_classes:
        fill(kind, contents)
        _add_annotations(kind, annotations)


def _add_annotations(kind: type, annotations: dict[str, Any]) -> None:
    if annotations:
        kind.__annotations__ = {**type_hints.annotations_of(kind), **annotations}


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _read_only(array: np.ndarray) -> np.ndarray:
    array = array.copy()
    array.flags.writeable = False
    return array
