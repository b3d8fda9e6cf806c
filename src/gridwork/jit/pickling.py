"""Pickles a kernel: by name if another process can import it, and else with its helpers, globals and source text.

cloudpickle carries the functions and classes. This adds what the frontend needs besides their bytecode.
"""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import io
import os
import pickle
import re
import sys
import types
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from gridwork.core.pointer import Pointer
from gridwork.core.tensor import Tensor
from gridwork.frontend import source, type_hints
from gridwork.jit.host_tensors import constant
from gridwork.jit.kernel import Kernel
from gridwork.lib.scopes import warp

_VERSION = 1
_PYTHON = "{}.{}".format(*sys.version_info)
_PUBLIC_MODULES = ("gridwork", "gridwork.atomic", "gridwork.cuda", "gridwork.fast", "gridwork.random")
_CACHED = type(functools.cache(int))
_THIS_RUN = uuid.uuid4().hex  # Shared with forked children.
_tokens: weakref.WeakKeyDictionary[Kernel, str] = weakref.WeakKeyDictionary()
_sent: weakref.WeakValueDictionary[tuple[int, str], Kernel] = weakref.WeakValueDictionary()  # By process and token.
_whole_classes: weakref.WeakSet[type] = weakref.WeakSet()  # Defined here, so never to be filled in.


def reduce_kernel(kernel: Kernel, asker: str) -> Any:
    """`asker` is the module that called `__reduce__`: `copy`, cloudpickle, or any caller of `pickle`."""
    if asker == "copy" or _can_be_imported(kernel):
        return getattr(kernel, "__qualname__", kernel.__name__)  # To `copy`, any name means the object itself.
    file = io.BytesIO()
    try:
        # The kernel must get the same classes as its arguments, which `pickle` sends by name and cloudpickle by value.
        _Pickler(file, program=None if "cloudpickle" in asker else _this_program()).dump(kernel)
    except (TypeError, pickle.PicklingError) as error:
        raise pickle.PicklingError(f"`{kernel.__name__}` uses something that cannot be pickled: {error}") from error
    token = _tokens.setdefault(kernel, uuid.uuid4().hex)
    _sent[os.getpid(), token] = kernel
    return _load, (_VERSION, _PYTHON, token, file.getvalue())


def _load(version: int, python: str, token: str, data: bytes) -> Kernel:
    if (version, python) != (_VERSION, _PYTHON):
        raise pickle.UnpicklingError(
            f"This kernel was pickled by Python {python} in gridwork's format {version}, and this is Python {_PYTHON} "
            f"with format {_VERSION}. Only a kernel that is imported from a module can pass between versions."
        )
    return _sent.get((os.getpid(), token)) or _load_once(data)


@functools.lru_cache(maxsize=64)
def _load_once(data: bytes) -> Kernel:
    """A worker may get one kernel with each of many tasks, and should compile it once."""
    return pickle.loads(data)


def _can_be_imported(kernel: Kernel) -> bool:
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
    """gridwork imports its parts on first use, so the loading process may not have this one yet."""
    return getattr(importlib.import_module(module), name)


def _lane_group(lanes: int) -> Any:
    return warp.split(lanes)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, program: str | None) -> None:
        """A process that runs `program` will use its own classes of `__main__` in place of the copies."""
        super().__init__(file)
        self.program = program
        self.texts: dict[source.Source, list[str]] = {}  # So that each is written once.

    def reducer_override(self, value: Any) -> Any:
        if id(value) in _public_objects():
            return _public_objects()[id(value)]
        if isinstance(value, Kernel) and not _can_be_imported(value):
            state = value._function, value._options, value._namespace
            return object.__new__, (type(value),), state, None, None, _fill_kernel
        if type(value) is Tensor and value._memory.is_constant:
            return _constant, (value.numpy(), value.dtype)
        if type(value) is np.ndarray and not value.flags.writeable:  # Only then may a kernel capture it.
            return _read_only, (value.copy(),)
        if type(value) is Pointer:
            return Pointer._make, (value._window, value._position)
        if isinstance(value, _CACHED) and value.__module__ == "__main__":  # It would go by name.
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:  # It goes by name.
            return reduced
        make, arguments, state, _, _, fill = reduced
        if isinstance(value, type):
            _whole_classes.add(value)
            name = value.__qualname__ if _look_up("__main__", value.__qualname__) is value else ""
            state = fill, state, _evaluated_annotations(value)
            return _make_class, (self.program, name, make, arguments), state, None, None, _fill_class
        return make, arguments, (fill, state, *self._source_of(value)), None, None, _fill_function

    def _source_of(self, function: types.FunctionType) -> tuple[Any, ...]:
        """Its file's name and lines, and the globals and outer variables that its annotations name."""
        try:
            file, node = source.find(function)
        except source.SourceUnavailable:  # Such as a dataclass's `__init__`. A kernel that needs it will say so.
            return function.__code__.co_filename, [], {}, {}
        names = _names_in_annotations(node)
        scopes = function.__globals__, type_hints.locals_around(function)
        values = [{name: scope[name] for name in names if name in scope} for scope in scopes]
        return file.file, self.texts.setdefault(file, list(file.lines)), *values


def _names_in_annotations(function: ast.AST) -> list[str]:
    """Bytecode does not name these, so cloudpickle would leave their values behind. Some are inside strings."""
    written = (getattr(node, "annotation", None) or getattr(node, "returns", None) for node in ast.walk(function))
    return sorted({name for node in written if node for name in re.findall(r"(?<![.\w])\w+", ast.unparse(node))})


def _evaluated_annotations(kind: type) -> dict[str, Any]:
    """Those that are strings, which name things in a module that the other process does not have."""
    written = inspect.get_annotations(kind)
    values = {name: type_hints.resolve(text, type_hints.namespace_of(kind)) for name, text in written.items()}
    return {name: value for name, value in values.items() if value is not None and value is not written[name]}


def _fill_kernel(kernel: Kernel, state: tuple[Any, ...]) -> None:
    function, options, namespace = state
    Kernel.__init__(kernel, function, options)
    kernel._namespace = namespace


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    fill, contents, file, lines, global_values, local_values = state
    fill(function, contents)
    source.adopt(function, file, lines)
    function.__globals__.update(global_values)
    type_hints._defined_among[function] = local_values


def _make_class(program: str | None, name: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    if program == _this_program() and isinstance(own := _look_up("__main__", name), type):
        _whole_classes.add(own)
        return own
    return make(*arguments)


def _fill_class(kind: type, state: tuple[Any, ...]) -> None:
    fill, contents, annotations = state
    if kind not in _whole_classes:
        fill(kind, contents)
        if annotations:
            kind.__annotations__ = {**inspect.get_annotations(kind), **annotations}


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _constant(array: np.ndarray, dtype: Any) -> Tensor:
    frozen = constant(array)
    return Tensor._make(frozen._memory, dtype, frozen.layout)  # NumPy's type does not have a struct's class.


def _read_only(array: np.ndarray) -> np.ndarray:
    array = array.copy()
    array.flags.writeable = False
    return array
