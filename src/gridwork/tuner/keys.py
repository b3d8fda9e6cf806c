"""What a choice is kept under: in a process, the arguments' types; and on disk, the device and the code too."""

from __future__ import annotations

import enum
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType, find_dtype
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.type_hints import annotations_of
from gridwork.graphs import numbers, trees
from gridwork.graphs.reach import objects
from gridwork.graphs.reach.bytecode import with_inner
from gridwork.host.context import DeviceContext
from gridwork.jit.kernel import Kernel
from gridwork.ops.dispatch import places
from gridwork.runtime.device import Device
from gridwork.tuner.survey import Survey

_MOST_ITEMS, _MOST_SHAPES, _DEEPEST = 16, 4096, 3
_ADDRESS = re.compile(r" at 0x\w+")
Describer = Callable[[Any, int], Any]


class _Rounded(dict[Any, Any]):
    """For each shape, its extents rounded up to powers of two."""

    def __missing__(self, shape: Any) -> tuple[int, ...]:
        if len(self) > _MOST_SHAPES:
            self.clear()
        return self.setdefault(shape, tuple([n and 1 << (int(n) - 1).bit_length() for n in shape]))


class Describers(dict[type, Describer | None]):
    """For each type of argument, a function that gives what matters of one. None where the type alone does."""

    def __init__(self, extents: Callable[[Any], Any], is_portable: bool = False) -> None:
        """`extents` gives what matters of a shape. A portable key is slower, but is the same for each library."""
        self._extents, self._is_portable = extents, is_portable

    def key_of(self, values: Iterable[Any], depth: int = _DEEPEST) -> tuple[Any, ...]:
        key = []
        for value in values:
            describe = self[type(value)]
            key.append(describe(value, depth) if describe else type(value))
        return tuple(key)

    def __missing__(self, kind: Any) -> Describer | None:
        extents = self._extents
        describe: Describer | None = None
        if kind is numbers.Number:
            describe = lambda number, _: type(number.example)  # noqa: E731
        elif issubclass(kind, Tensor) or (objects.is_foreign_array_type(kind) and hasattr(kind, "shape")):
            describe = self._for_arrays(kind) if kind is not memoryview else lambda x, _: (x.format, extents(x.shape))
        elif issubclass(kind, type | DType | np.dtype | Kernel | enum.Enum) or objects.is_torch_value(kind):
            describe = lambda value, _: value  # noqa: E731
        elif kind is types.FunctionType:
            describe = lambda function, _: function.__code__  # noqa: E731
        elif kind is DeviceContext:
            describe = lambda ctx, _: ctx.device.id  # noqa: E731
        elif issubclass(kind, tuple | list | dict):
            describe = self._of_container
        elif kind is types.SimpleNamespace or trees.slots_of(kind) or kind.__dictoffset__:
            describe = self._of_object
        return self.setdefault(kind, describe)

    def _for_arrays(self, kind: type) -> Describer:
        extents, torch = self._extents, sys.modules.get("torch")
        if self._is_portable:
            return lambda x, _: (find_dtype(x.dtype) or x.dtype, extents(tuple(x.shape)))
        if issubclass(kind, np.ndarray):
            return lambda x, _: (x.dtype, extents(x.shape))
        if issubclass(kind, Tensor):
            return lambda x, _: (x.dtype, extents(x.shape), (queue := x._storage.queue) and queue.device.id)
        if torch and issubclass(kind, torch.Tensor):
            return lambda x, _: (x.dtype, extents(x.shape), x.get_device())
        return lambda x, _: (x.dtype, extents(x.shape), places.place_of((x,)))

    def _of_container(self, container: Any, depth: int) -> Any:
        items = container.values() if isinstance(container, dict) else container
        is_short = depth and len(container) <= _MOST_ITEMS
        found = self.key_of(items if is_short else [next(iter(items))] if depth else (), depth - 1)
        # A list of numbers may be a log, whose length means nothing.
        return (
            found if isinstance(container, tuple) else tuple([part for part in found if type(part) is tuple and part])
        )

    def _of_object(self, value: Any, depth: int) -> Any:
        """Its class, and its arrays."""
        if (attributes := getattr(value, "__dict__", None)) is None:
            attributes = trees.parts_of(value) or {}
        return type(value), *self.key_of([item for item in attributes.values() if _is_array[type(item)]], 0)


class _IsArray(dict[type, bool]):
    def __missing__(self, kind: type) -> bool:
        return self.setdefault(kind, issubclass(kind, Tensor) or objects.is_foreign_array_type(kind))


_is_array, _rounded = _IsArray(), _Rounded()
BY_SIZE, BY_RANK = ((Describers(of), Describers(of, is_portable=True)) for of in (_rounded.__getitem__, len))


def text_of(value: Any) -> str:
    """Like `repr`, but the same in each process."""
    if isinstance(value, tuple | list | frozenset):
        return f"({', '.join((sorted if isinstance(value, frozenset) else list)(map(text_of, value)))})"
    return value.co_qualname if isinstance(value, types.CodeType) else _ADDRESS.sub("", repr(value))


def devices_of(survey: Survey) -> list[Device]:
    """Those of the contexts and the GPUs' arrays that a call reaches; or else where its launches would go."""
    found = {value.device for value in survey.values if type(value) is DeviceContext}
    tensors = [tensor for tensor in survey.arrays.values() if tensor is not None]
    found.add(places.device_at(places.place_of(tensors)))
    return sorted(found, key=lambda device: device.id)


def code_of(survey: Survey) -> list[str]:
    """The functions and kernels that a call reaches, and the constants that are compiled into the kernels."""
    inside = Survey(tuple(survey.kernels), {}, enters_kernels=True)
    parts = {_text_of_function(function) for function in (*survey.functions, *inside.functions)}
    parts |= {f"{kernel.__name__} {kernel._options}" for kernel in inside.kernels}
    for place, value in enumerate(inside.values):
        if objects.is_atom(value) or isinstance(value, (DType, *objects.VALUES)):
            parts.add(f"{inside.label_of(place)} {text_of(value)}")
    return sorted(parts)


def _text_of_function(function: types.FunctionType) -> str:
    """Comments and line numbers are not part of it."""
    codes = [(code.co_code, code.co_names, code.co_consts) for code in with_inner(function.__code__)]
    return text_of((function.__qualname__, codes, tuple(annotations_of(function).items())))
