"""Finds what a call can reach, without running it: its arrays, its variables, its code, and who may write to them."""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import libraries
from gridwork.graphs.reach import objects
from gridwork.graphs.reach.bytecode import facts_of, with_inner
from gridwork.graphs.reach.effects import Level
from gridwork.graphs.reach.walk import Reach
from gridwork.jit.kernel import Kernel
from gridwork.ops.dispatch import registry

CACHED = type(functools.cache(int))
_MOST_ITEMS, _MOST_STEPS = 100_000, 500_000
# The attributes of arrays, and the functions of their libraries, that write to no array that they are given.
_READERS = frozenset(
    """shape dtype ndim size device strides stride itemsize nbytes numel dim element_size is_cuda is_contiguous T mT t
    reshape ravel view transpose permute squeeze unsqueeze expand contiguous ascontiguousarray asarray detach astype
    copy clone item tolist empty zeros ones full empty_like zeros_like ones_like full_like new_empty new_zeros no_grad
    ndarray Tensor""".split()
)
_WRITERS = frozenset("__setitem__ __iadd__ __isub__ __imul__ __itruediv__ readinto recv_into".split())
# Their functions and objects write to no array, and keep no state that could change what a later call does.
_HARMLESS = frozenset("builtins math cmath functools collections types typing abc enum dataclasses numbers".split())
_ONLOOKERS = frozenset("time logging warnings itertools".split())  # These write to no array either.


class Survey(Reach):
    """Walks as a graph does, but also into ops and caches, and does not stop where a graph would give up."""

    def __init__(self, function: Any, values: Mapping[str, Any], enters_kernels: bool = False) -> None:
        """`values` has the arguments, by their names."""
        self.kernels: list[Kernel] = []
        self.functions: list[types.FunctionType] = []  # The user's.
        self.labels = dict[int, str]()  # By place: the variable or attribute that a value was read from.
        self.has_function, self._enters_kernels = function is not None, enters_kernels
        self.may_use_threads = False  # Or another way to write a tensor, of which this thread's journal hears nothing.
        self._argument_names = list(values)
        self._packages = set[str]()  # The installed ones that use gridwork.
        if self.has_function and not enters_kernels:  # Any operator on a tensor may lead to one of these.
            tables = (table for name, table in registry.implementations.items() if name.startswith("gridwork."))
            function = function, *(item.function for table in tables for item in table.values() if not item.is_built_in)
        super().__init__((function, (), *values.values()), _MOST_ITEMS)

    @classmethod
    def of_arguments(cls, values: Mapping[str, Any]) -> Survey:
        """For code that is not known, and so may write to any of these."""
        survey = cls(None, values)
        survey.may_use_threads = True
        return survey

    @functools.cached_property
    def _foreign(self) -> set[tuple[str, str]]:
        """The package and the name of each thing of another library's that the code may call."""
        found = set()
        for value in self.values:
            if objects.is_atom(value) or objects.is_array(value) or objects.is_launch(value):
                continue
            if isinstance(value, types.ModuleType):
                if value.__name__ not in ("numpy", "torch") and libraries.is_foreign_module(value.__name__):
                    found.add((value.__name__, ""))  # The members of those two are among the values.
                continue
            is_inert = isinstance(value, np.dtype) or objects.is_torch_value(type(value))
            if is_inert or (isinstance(value, type) and issubclass(value, np.generic)):
                continue
            is_named = isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType, type(np.sum)))
            definition = value if is_named else type(value)
            for part in definition.__mro__ if isinstance(definition, type) else [definition]:
                if libraries.is_foreign_module(module := part.__module__):
                    found.add((module.partition(".")[0].lstrip("_"), part.__name__))
        return found

    @functools.cached_property
    def may_write_unseen(self) -> bool:
        """Whether anything but gridwork's launches and ops could write to an array. It errs towards yes."""
        if self.may_use_threads or self.level >= Level.OPEN or not self._names.isdisjoint(_WRITERS):
            return True
        kinds = {type(self.values[place]) for place in self.arrays} - {Tensor}
        if kinds:  # `asarray` gives one library's methods to another's array.
            kinds |= {np.ndarray, sys.modules["torch"].Tensor} if self.meets_torch else {np.ndarray}
        if any(hasattr(kind, name) for kind in kinds for name in self._names - _READERS if name[:2] != "__"):
            return True
        for package, name in self._foreign:
            if package not in _HARMLESS | _ONLOOKERS and not (package in ("numpy", "torch") and name in _READERS):
                return True
        return any(facts_of(function.__code__).writes_items for function in self.functions) or self._has_out_keyword()

    def _has_out_keyword(self) -> bool:
        """Even PyTorch's `zeros` takes one."""
        codes = (code for function in self.functions for code in with_inner(function.__code__))
        has_out = any(type(item) is tuple and "out" in item for code in codes for item in code.co_consts)
        return has_out and self.meets_torch

    @property
    def has_hidden_state(self) -> bool:
        """Whether two calls could write to different memory, though all that was found is as it was."""
        own = (value for value in self.values if objects.is_ours(type(value)) and not objects.is_array(value))
        is_opaque = any(isinstance(value, objects.Bundled) or not _is_seen_into(value) for value in own)
        defaults = (item.default for kernel in self.kernels for item in kernel._signature.python.parameters.values())
        is_opaque |= not all(objects.is_atom(value) or callable(value) for value in defaults)
        return self.may_write_unseen or is_opaque or any(package in _ONLOOKERS for package, _ in self._foreign)

    def label_of(self, place: int) -> str:
        """A name for a value, in a message."""
        inside = ""
        while place and place not in self.labels:
            source = self.guards.steps[place - 1][0]
            inside, place = inside if type(self.values[source]) is types.CellType else "an array in ", source
        return inside + self.labels.get(place, "its memory")

    # What differs from a graph's walk.

    def _walk(self) -> None:
        looked_at = 0
        while self._pending and len(self.values) < _MOST_STEPS:
            self._pending.popleft()()
            # With `getattr`, or in a library that is not known, code may take any attribute of an object.
            if not self._pending and (self.level >= Level.OPEN or not self.has_function):
                records, looked_at = filter(is_users_object, self.values[looked_at:]), len(self.values)
                self._want([name for record in records for name in objects.own_dict(record)])
        if self._pending:
            self._at_least(Level.EAGER)

    def _at_least(self, level: Level) -> None:
        about = self._visiting
        is_cupy = str(getattr(about, "__name__", "") if isinstance(about, types.ModuleType) else "").startswith("cupy")
        self.may_use_threads |= level is Level.EAGER and not is_cupy
        super()._at_least(min(level, Level.OPEN))

    def _read(self, source: int, read: Callable[[Any], Any], name: str = "", within: Any = None) -> None:
        if name:
            self.labels[len(self.values)] = f"`{name}`"
        elif source == 0 and within == ():
            self.labels[len(self.values)] = f"the argument `{self._argument_names.pop(0)}`"
        super()._read(source, read, name, within)

    def _items(self, place: int, within: Any) -> None:
        items = self.values[place]
        if len(items) <= 16 or not set(map(type, items)) <= objects.ATOMS:
            super()._items(place, within if len(items) <= 1024 else None)

    def _visit(self, place: int, value: Any) -> None:
        if type(value) is CACHED:
            self._read(place, lambda cached: tuple(gc.get_referents(cached)))  # Its function, and what it holds.
            self._read(place, lambda cached: cached.__wrapped__)
        else:
            super()._visit(place, value)

    def _own_object(self, place: int, value: Any) -> None:
        if isinstance(value, Kernel):
            self.kernels.append(value)
            if self._enters_kernels:
                self._read(place, lambda kernel: kernel._function)
        super()._own_object(place, value)

    def _function(self, place: int, function: types.FunctionType) -> None:
        if not objects.is_ours(function):
            self.functions += [function] * (not libraries.is_foreign(function))
            if libraries.is_installed(function) and not self._enters_kernels and not self._uses_gridwork(function):
                # Its globals may lead to all of a large library. What it is given is still found.
                self._done.update((id(function.__globals__), name) for name in facts_of(function.__code__).globals)
                self._at_least(Level.OPEN)
        elif op := registry.ops.get(vars(function).get("name", "")):
            bodies = [op.reference, *(item.function for item in registry.implementations.get(op.name, {}).values())]
            self._read(place, lambda _: tuple(bodies))
        super()._function(place, function)

    def _uses_gridwork(self, function: types.FunctionType) -> bool:
        """Whether its module does, or another of its package that has been met."""
        package = (libraries.module_of(function) or "").partition(".")[0]
        if self._first_time(id(function.__globals__), "imports", None):
            for value in list(function.__globals__.values()):
                is_named = type(value) in (types.ModuleType, types.FunctionType)
                if libraries.is_gridworks(libraries.module_of(value if is_named else type(value))):
                    self._packages.add(package)
        return package in self._packages


def _is_seen_into(value: Any) -> bool:
    is_plain = isinstance(value, (*objects.HANDLES, *objects.FIXED, *objects.VALUES, tuple, *objects.PARTS))
    return is_plain or type(value).__name__ in objects.OWN_PARTS or value is objects.MISSING


def is_users_object(value: Any) -> bool:
    kind = type(value)
    is_module = (torch := sys.modules.get("torch")) and isinstance(value, torch.nn.Module)
    is_users = not (libraries.is_foreign(kind) or objects.is_ours(kind) or isinstance(value, type))
    return bool(kind.__dictoffset__ and (is_users or is_module))
