"""Which device a call is for, which targets that device matches, and how large the call is."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gridwork.core import settings
from gridwork.core.errors import also_builtin
from gridwork.core.spelling import nearest
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch.placement import current
from gridwork.jit.launch.tables import Context
from gridwork.runtime import discovery, dlpack
from gridwork.runtime.device import Device

_KINDS = (*discovery.REAL_KINDS, "check", "gpu")
_OFF_THE_HOST = tuple(kind for kind in discovery.REAL_KINDS if kind != "cpu")
_MOST_ITEMS_SEARCHED = 16
_ARRAY = np.ndarray

Finder = Callable[[Any], Any]
Shapes = tuple[tuple[int, ...], ...]


def place_of(values: Iterable[Any]) -> Any:
    """Where a launch with these arguments would run: a device's name, or None for the CPU."""
    fallback = None
    for value in values:
        kind = type(value)
        if kind is _ARRAY or value is None:
            continue
        if kind is Tensor:
            memory = value._storage
            if memory.queue is not None:
                if not memory.on_host:
                    return memory.queue.device.id
                fallback = fallback or memory.queue.device.id
        elif (find := _finders[kind]) and (found := find(value)):
            if found.startswith(_OFF_THE_HOST):
                return found
            fallback = fallback or found
    if fallback:
        return fallback
    queues = current.queues
    return queues[-1].device.id if queues else settings.default_device()


def device_at(place: Any) -> Device:
    name = place or "cpu"
    return discovery.default_queue(discovery.stand_in_for(name) if name != "cpu" else name).device


def _of_tensor(tensor: Tensor) -> str | None:
    queue = tensor._storage.queue
    return queue and queue.device.id


def _of_items(items: Any) -> str | None:
    found = (find(item) for item in items[:_MOST_ITEMS_SEARCHED] if (find := _finders[type(item)]))
    return next(filter(None, found), None)


def _of_dlpack(array: Any) -> str | None:
    try:
        kind, ordinal = array.__dlpack_device__()
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):  # As when a library is tracing.
        return None
    return f"cuda:{ordinal}" if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED) else None


class _Finders(dict[type, Finder | None]):
    """For each type of argument, a function that names its device. None for a type that is never on one."""

    def __missing__(self, kind: Any) -> Finder | None:
        find: Finder | None = None
        if issubclass(kind, Tensor):
            find = _of_tensor
        elif issubclass(kind, Context):
            find = lambda context: context._queue.device.id  # noqa: E731
        elif issubclass(kind, tuple | list):
            find = _of_items
        elif issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            find = lambda array: array.is_cuda and f"cuda:{array.get_device()}"  # noqa: E731
        elif hasattr(kind, "__dlpack_device__") and not issubclass(kind, np.ndarray):
            find = _of_dlpack
        elif hasattr(kind, "__cuda_array_interface__"):
            find = lambda array: _of_tensor(Tensor(array))  # noqa: E731
        self[kind] = find
        return find


_finders = _Finders()


def target_of(device: Device) -> str:
    return f"{device.kind}:{device.arch}"


def targets_of(device: Device) -> tuple[str | None, ...]:
    """The targets that a device matches, most specific first. None stands for any device."""
    if device.kind == "check":  # It runs what the device that it stands in for would.
        posed = (f"cuda:{device.arch}", "cuda", "gpu") if device.arch.startswith("sm_") else ("cpu",)
        return "check", *posed, None
    return target_of(device), device.kind, *(() if device.kind == "cpu" else ("gpu",)), None


def as_targets(target: Any) -> tuple[str | None, ...]:
    """Check `gw.implement`'s `target`. A kind that is not known may be other hardware's, and matches nothing."""
    if target is None:
        return (None,)
    names = target if isinstance(target, tuple | list) and target else (target,)
    return tuple(map(_as_target, names))


def _as_target(name: Any) -> str:
    examples = 'such as "cuda:sm_90", "cuda", "gpu" or "cpu"'
    if not isinstance(name, str) or not re.fullmatch(r"\w+(:[\w.-]+)?", name.strip()):
        raise also_builtin(ValueError, f"A target is a name {examples}, or a list of them, not {name!r}.")
    kind, _, arch = name.strip().lower().partition(":")
    if kind not in _KINDS and (meant := nearest(kind, _KINDS, cutoff=0.65)):
        raise also_builtin(ValueError, f"There is no target {name!r}. Did you mean {meant!r}?")
    is_misspelt = arch.isdigit() or (kind == "cuda" and not re.fullmatch(r"sm_\d{2,3}a?", arch))
    if arch and (kind in ("gpu", "check") or is_misspelt):
        raise also_builtin(ValueError, f"There is no target {name!r}. It is a kind and an architecture, {examples}.")
    return f"{kind}:{arch.removesuffix('a') if kind == 'cuda' else arch}" if arch else kind


def size_of(values: Iterable[Any]) -> int:
    """How many elements the largest array has. With no arrays, the largest int."""
    elements = number = -1
    for value in values:
        kind = type(value)
        if kind is np.ndarray:
            size = value.size
        elif kind is int:
            number = value if value > number else number
            continue
        elif kind is tuple or kind is list:
            size = size_of(value) if value and hasattr(value[0], "shape") else len(value)
        else:
            shape = getattr(value, "shape", None)
            size = math.prod(shape) if isinstance(shape, tuple) else -1
        if size > elements:
            elements = size
    return elements if elements >= 0 else max(number, 0)


def shapes_of(values: Iterable[Any]) -> Shapes:
    """Those of a call's arrays, in order."""
    shapes: Shapes = ()
    for value in values:
        if type(value) is tuple or type(value) is list:
            shapes += shapes_of(value[:_MOST_ITEMS_SEARCHED])
        elif isinstance(shape := getattr(value, "shape", None), tuple) and shape:
            shapes += (tuple(shape),)
    return shapes
