"""The Python state that a call can change, and that decides what its memory holds: it is noted, and can be put back."""

from __future__ import annotations

import collections
import functools
import gc
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gridwork.frontend.guards import MISSING
from gridwork.graphs import trees
from gridwork.graphs.reach import objects
from gridwork.jit.kernel import Kernel
from gridwork.tuner.survey import CACHED, Survey, is_users_object

_DEEPEST = 4


class _Variable(NamedTuple):
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    value: Any


class Variables:
    """The variables and attributes that the code assigns, the containers of arrays, and random number generators.

    A container with no arrays is left alone, as a log should be.
    """

    def __init__(self, survey: Survey) -> None:
        self.all = [_Variable(name, get, put, get()) for name, get, put in (*_assigned(survey), *_gradients(survey))]
        kinds = (list, dict, collections.deque, CACHED)
        containers = {id(value): value for value in survey.values if isinstance(value, kinds)}
        self._namespaces = [(namespace, set(namespace)) for namespace in _namespaces(survey).values()]
        for namespace, _ in self._namespaces:
            containers.pop(id(namespace), None)
        self._assigned = survey.assigned
        self._containers = [(container, _items_of(container)) for container in containers.values()]
        self._restores_all = not survey.has_function
        self._generators = [(put, get()) for get, put in _generators(survey)]
        self.has_kept_changes = False  # Whether a container has been left as a trial changed it.

    def new_arrays(self) -> dict[int, Any]:
        """The arrays that variables have been given in place of others of their shapes, by the variables' indices."""
        pairs = ((index, item.get(), item.value) for index, item in enumerate(self.all))
        return {
            index: new
            for index, new, old in pairs
            if new is not old and objects.is_array(new) and getattr(new, "shape", ()) == getattr(old, "shape", None)
        }

    def put_back(self) -> bool:
        """Gives whether anything had changed."""
        changed = [item for item in self.all if (new := item.get()) is not item.value and not _is_compiled(item, new)]
        for variable in changed:
            variable.set(variable.value)
        has_changed = bool(changed or self._generators)
        for namespace, names in self._namespaces:
            for name in namespace.keys() - names:
                value = namespace[name]
                if objects.is_array(value) or (name in self._assigned and not isinstance(value, Kernel)):
                    del namespace[name]
                    has_changed = True
        for container, old in self._containers:
            new = _items_of(container)
            if len(new) == len(old) and all(map(operator.is_, new, old)):
                continue
            has_changed = True
            if self._restores_all or _is_state(container, old, new):
                _fill(container, old)
            else:
                self.has_kept_changes = True
        for put, state in self._generators:
            put(state)
        return has_changed


def _is_state(container: Any, old: tuple[Any, ...], new: tuple[Any, ...]) -> bool:
    """Whether a container has arrays. A cache can only be emptied, so that is done only if they have changed."""
    before, after = (list(map(id, _arrays_in(items))) for items in (old, new))
    return before != after if type(container) is CACHED else bool(before or after)


def _is_compiled(variable: _Variable, new: Any) -> bool:
    """Whether a kernel has been made at its first use. To make it again would put compiling into each call's time."""
    return isinstance(new, Kernel) and variable.value is None


def _namespaces(survey: Survey) -> dict[int, Any]:
    """The dicts of the modules' globals and of the objects' attributes, by their ids."""
    found = [function.__globals__ for function in survey.functions]
    for value in survey.values:
        kind = type(value)
        if is_users_object(value) or kind in (types.SimpleNamespace, types.FunctionType, types.ModuleType):
            found.append(vars(value) if kind is types.ModuleType else objects.own_dict(value))
    return {id(namespace): namespace for namespace in found}


def _assigned(survey: Survey) -> Iterator[tuple[str, Any, Any]]:
    # Of an object, also each attribute that has an array, which `setattr` could replace.
    for namespace in _namespaces(survey).values():
        held = [name for name, value in namespace.items() if objects.is_array(value) and "__name__" not in namespace]
        for name in {*(namespace.keys() & survey.assigned), *held}:
            yield name, functools.partial(namespace.get, name, MISSING), functools.partial(namespace.__setitem__, name)
    for function in survey.functions:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name in survey.assigned:
                yield name, functools.partial(objects.contents, cell), _setter(cell, "cell_contents")
    for value in survey.values:
        slots = trees.slots_of(type(value)) if not objects.is_ours(type(value)) else {}
        for name in survey.assigned & slots.keys():
            yield name, functools.partial(objects.slot, slots[name], value), _setter(value, name)
        if isinstance(value, type):
            for name in survey.assigned & vars(value).keys():
                yield name, functools.partial(vars(value).get, name, MISSING), functools.partial(setattr, value, name)


def _gradients(survey: Survey) -> Iterator[tuple[str, Any, Any]]:
    for tensor in filter(objects.is_torch_tensor, map(survey.values.__getitem__, survey.arrays)):
        if tensor.requires_grad and tensor.is_leaf:
            yield "grad", functools.partial(getattr, tensor, "grad"), functools.partial(setattr, tensor, "grad")


def _setter(owner: Any, name: str) -> Callable[[Any], None]:
    return lambda value: object.__delattr__(owner, name) if value is MISSING else object.__setattr__(owner, name, value)


def _generators(survey: Survey) -> Iterator[tuple[Any, Any]]:
    """A getter and a setter for the state of each one that the code may draw from."""
    torch, numpy_random = sys.modules.get("torch"), sys.modules.get("numpy.random")
    for value in survey.values:
        if value is random or type(value) is random.Random:
            yield value.getstate, value.setstate
        elif numpy_random and (value is numpy_random or isinstance(value, numpy_random.RandomState)):
            yield value.get_state, value.set_state
        elif numpy_random and isinstance(value, numpy_random.Generator):
            bits = value.bit_generator
            yield functools.partial(getattr, bits, "state"), functools.partial(setattr, bits, "state")
        elif torch and type(value) is torch.Generator:
            yield value.get_state, value.set_state
    if torch and survey.meets_torch and survey.may_write_unseen:
        yield torch.get_rng_state, torch.set_rng_state
        if torch.cuda.is_initialized():
            yield torch.cuda.get_rng_state, torch.cuda.set_rng_state


def _items_of(container: Any) -> tuple[Any, ...]:
    if isinstance(container, dict):
        return (*container.keys(), *container.values())
    if type(container) is CACHED:  # One with no bound has a dict, which is found too.
        return tuple(gc.get_referents(container)) if container.cache_parameters()["maxsize"] else ()
    return tuple(container)


def _fill(container: Any, items: tuple[Any, ...]) -> None:
    if type(container) is CACHED:
        container.cache_clear()  # It has no other way, and may drop any entry at any time.
    elif isinstance(container, dict):
        count = len(items) // 2
        container.clear()
        for key, value in zip(items[:count], items[count:], strict=True):
            container[key] = value
    else:
        container.clear()
        container.extend(items)


def _arrays_in(values: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    for value in values:
        if type(value) in objects.ATOMS:
            continue
        if objects.is_array(value):
            yield value
        elif depth and isinstance(value, list | tuple | dict):
            yield from _arrays_in(value.values() if isinstance(value, dict) else value, depth - 1)
        elif depth and is_users_object(value):
            yield from _arrays_in(objects.own_dict(value).values(), depth - 1)
