"""A plain launch inside `torch.compile`, as one PyTorch op that names the tensors that the kernel writes.

Dynamo traces `launch`, which turns the call into nested tuples. `_record` then meets them with fake tensors, and
compiles the kernel to learn its writes. What cannot be an op is a graph break, and is launched as usual.
"""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch._dynamo.exc import unimplemented
from torch._subclasses.fake_tensor import is_fake

from gridwork.core.dtypes import find_dtype
from gridwork.core.errors import Error, LaunchError
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.objects import is_plain_object
from gridwork.jit.specs import StaticSpec
from gridwork.runtime import discovery
from gridwork.runtime.storage import DeviceStorage
from gridwork.runtime.torch_storage import protected, storage_id

_WRITTEN, _READ, _INT, _FLOAT = range(4)  # The op's lists.
_SEQUENCES, _OTHER_ARRAYS = (tuple, list), (np.ndarray, np.generic, Tensor)  # Dynamo cannot trace `|` of types.
_STORAGE_SPACING = 1 << 44
_ANY_SIZE = 64
_TRACES_ATTRIBUTES = torch.__version__ >= "2.13"  # Before that, Dynamo cannot list an object's.
_OTHER_WRITE = (
    "This kernel writes to a tensor that it did not write when `torch.compile` traced it. "
    "Make the launch a `gridwork.interop.torch.custom_op`, and name that tensor in `mutates`."
)


class _Table:
    """Numbers for what a graph cannot hold. PyTorch does not say when it drops a graph, so they are kept."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._numbers: dict[StaticSpec, int] = {}

    def number_of(self, value: Any) -> int:
        if (key := StaticSpec(value)) not in self._numbers:
            self._numbers[key] = len(self.values)
            self.values.append(value)
        return self._numbers[key]


_table = _Table()


def launch(kernel: Any, sizes: Any, /, *args: Any, **kwargs: Any) -> None:
    if _cannot_be_traced((args, tuple(kwargs.values()))):
        _launch_at_once(kernel, sizes, args, kwargs)
    else:
        _record(_take_apart((kernel, sizes, args, tuple(kwargs.items()))))


@torch.compiler.disable(
    reason="A compiled launch takes only PyTorch's arrays, no NumPy numbers, and before PyTorch 2.13 no dataclasses."
)
def _launch_at_once(kernel: Any, sizes: Any, args: Any, kwargs: Any) -> None:
    kernel[sizes](*args, **dict(kwargs))


def _parts_of(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, _SEQUENCES):
        return tuple(value)
    if _is_users_dataclass(value):
        return tuple(vars(value).items()) if hasattr(value, "__dict__") else _slots_of(value)
    return None


def _is_users_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type) and _package_of(value) != "gridwork"


def _package_of(value: Any) -> str:
    return type(value).__module__.split(".")[0]


def _slots_of(value: Any) -> tuple[Any, ...]:
    return tuple((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))


def _cannot_be_traced(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return False
    if isinstance(value, _OTHER_ARRAYS) or (not _TRACES_ATTRIBUTES and _is_users_dataclass(value)):
        return True
    return any(_cannot_be_traced(part) for part in _parts_of(value) or ())


def _take_apart(value: Any) -> Any:
    """A tensor or a number as it is; a struct as its class's number and its parts; anything else as its own number."""
    if value is None or isinstance(value, torch.Tensor) or type(value) in (bool, int, float, str):
        return value
    parts = _parts_of(value)
    if parts is None:
        return (_name_at(id(value)) if _package_of(value) == "gridwork" else _name_of(value),)
    return _name_of(type(value)), tuple(_take_apart(part) for part in parts)


@torch.compiler.assume_constant_result
def _name_of(value: Any) -> str:
    return str(_table.number_of(value))


@torch.compiler.assume_constant_result
def _name_at(address: int) -> str:
    """PyTorch 2.11 will not pass an object to such a function, but does pass its `id`, and guards that."""
    return _name_of(ctypes.cast(address, ctypes.py_object).value)


def _put_together(node: Any, leaf: Callable[[Any], Any]) -> Any:
    if type(node) is not tuple:
        return leaf(node)
    found = _table.values[int(node[0])]
    if len(node) == 1:
        return found
    parts = [_put_together(part, leaf) for part in node[1]]
    if issubclass(found, _SEQUENCES):
        return parts if found is list else tuple.__new__(found if hasattr(found, "_fields") else tuple, parts)
    made = object.__new__(found)
    for name, part in parts:
        object.__setattr__(made, name, part)
    return made


def _leaves(node: Any) -> Iterator[Any]:
    if type(node) is not tuple:
        yield node
    elif len(node) == 1:
        yield _table.values[int(node[0])]
    else:
        for part in node[1]:
            yield from _leaves(part)


def _replaced(node: Any, leaf: Callable[[Any], Any]) -> Any:
    if type(node) is not tuple:
        return leaf(node)
    return node if len(node) == 1 else (node[0], tuple(_replaced(part, leaf) for part in node[1]))


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where among the op's arguments a value is."""

    group: int
    index: int


@torch.compiler.allow_in_graph
def _record(call: Any) -> None:
    tensors = [leaf for leaf in _leaves(call) if isinstance(leaf, torch.Tensor)]
    if not torch._guards.detect_fake_mode(tensors) and not any(map(is_fake, tensors)):
        return _launch_at_once(*_put_together(call, lambda leaf: leaf))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        _break_graph("A tensor needs a gradient. Pass `.detach()`, or use `gridwork.interop.torch.custom_op`.")
    for leaf in _leaves(call):
        if _package_of(leaf) not in ("gridwork", "torch") and is_plain_object(leaf):
            _break_graph(f"PyTorch would not see the attributes of a {type(leaf).__name__}. Make it a dataclass.")
    try:
        written = _written_storages(call)
    except Error as error:
        _break_graph(str(error))
    if not written:
        _break_graph("The kernel writes to no tensor, so PyTorch would drop its launch.")
    groups: tuple[list[Any], ...] = [], [], [], []

    def place(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            # Even a view that is only read must be seen to share memory with one that is written.
            group = _WRITTEN if storage_id(leaf) in written else _READ
        elif isinstance(leaf, torch.SymFloat):  # As an op's argument, each value would be compiled in.
            group, leaf = _FLOAT, torch.ones((), dtype=torch.float64, device="cpu") * leaf
        elif isinstance(leaf, torch.SymInt):
            group = _INT
        else:
            return bool(leaf) if isinstance(leaf, torch.SymBool) else leaf
        groups[group].append(leaf)
        return _Place(group, len(groups[group]) - 1)

    number = _table.number_of(_replaced(call, place))
    return _op(*groups, number)


def _break_graph(reason: str) -> NoReturn:
    unimplemented(gb_type="A gridwork launch cannot be compiled", context="", explanation=reason, hints=[])
    raise AssertionError


def _example(value: Any) -> Any:
    """What a symbolic number was when it was traced, without a guard on that. One that comes from data has no value."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    return value.node.pytype(_ANY_SIZE) if value.node.hint is None else value.node.hint


def _written_storages(call: Any) -> set[int]:
    """Compile for tensors like the fake ones, as the launch itself would have had to."""
    starts: dict[int, int] = {}

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return _example(leaf)
        dtype = find_dtype(leaf.dtype)
        if leaf.layout is not torch.strided or not (leaf.is_cpu or leaf.is_cuda) or dtype is None:
            raise LaunchError(f"A kernel cannot take a {leaf.layout} tensor of {leaf.dtype} on {leaf.device}.")
        start = starts.setdefault(storage_id(leaf), (len(starts) + 1) * _STORAGE_SPACING)
        queue = discovery.default_queue(str(leaf.device)) if leaf.is_cuda else None
        address = start + _example(leaf.storage_offset()) * leaf.element_size()
        layout = Layout._trusted(*(tuple(map(_example, sizes)) for sizes in (leaf.shape, leaf.stride())))
        return Tensor._make(DeviceStorage(address, storage_id(leaf), queue, leaf.is_cpu), dtype, layout)

    kernel, sizes, args, kwargs = _put_together(call, stand_in)
    owners = [tensor._storage.owner for tensor in kernel._written_by(sizes, args, dict(kwargs))]
    if not all(type(owner) is int for owner in owners):
        raise LaunchError("The kernel writes to an array that is not PyTorch's.")
    return set(owners)


@torch.library.custom_op("gridwork::launch", mutates_args=["written"])
def _op(
    written: list[torch.Tensor], read: list[torch.Tensor], ints: list[int], floats: list[torch.Tensor], call: int
) -> None:
    groups = written, read, ints, [number.item() for number in floats]
    parts = _put_together(_table.values[call], lambda x: groups[x.group][x.index] if type(x) is _Place else x)
    kernel, sizes, args, kwargs = parts
    # Inductor may put several tensors in one storage.
    only_read = set(map(storage_id, read)).difference(map(storage_id, written))
    with protected(dict.fromkeys(only_read, _OTHER_WRITE)):
        kernel[sizes](*args, **dict(kwargs))
