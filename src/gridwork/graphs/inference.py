"""Finds what a step will give, and raises what it would raise, without the elements that it will get."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.caches import Cache
from gridwork.core.dtypes import DType, find_dtype
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs import numbers, trees
from gridwork.graphs.storage import TracedStorage
from gridwork.jit.launch import placement
from gridwork.jit.specs import StaticSpec, StructSpec
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic as host_arithmetic
from gridwork.runtime import arrays, recording
from gridwork.runtime.storage import DeviceStorage

_ALIGNED = 1 << 12  # An address that suits any type.
_known = Cache(4096)  # A function whose Python runs at each call asks the same again and again.


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...] | None  # If it is not row-major.


class Launch(NamedTuple):
    variant: Any  # None if the grid is empty.
    queue: Any
    stores: tuple[int, ...]  # The places of the leaves that it may write.
    statics: list[Any]  # The arguments that are compiled in.


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex) or (isinstance(value, np.generic) and bool(find_dtype(value.dtype)))


def is_compiled_exponent(exponent: Any) -> bool:
    return host_arithmetic.with_exponent_compiled_in(operator.pow, (None, exponent))[0] is not operator.pow


def _width_of(number: int) -> tuple[bool, int, bool]:
    """The same for two ints only if they fit in the same types."""
    bits = (~number if number < 0 else number).bit_length()
    return number < 0, min(bits // 8, 9), bits % 8 == 0 and bits > 0


def _kind_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    return value.__class__, numbers.decide(_width_of, value) if isinstance(value, int) else None


def elementwise(function: Any, values: Sequence[Any], out: Tensor | None) -> tuple[Any, bool]:
    """The result's shape and type, and whether the function is a user's."""
    is_users, key = host_arithmetic.is_users(function), (out is not None and (_kind_of(out), out._storage.writable),)
    key += (function, *map(_kind_of, values))
    if is_users or (found := _known.get(key)) is None:
        work = host_arithmetic.check(function, tuple(map(numbers.example_of, values)), out)
        found = (work.shape, work.dtype) if is_users else _known.put(key, (work.shape, work.dtype))
    return found, is_users


@functools.cache
def converter(dtype: DType) -> Callable[[Any], Any]:
    """A function from a number to the element that `fill` makes of it."""

    def convert(value: Any) -> Any:
        example = np.empty((), dtype.dtype)
        with recording.sent_to(None):
            transfers.fill(Tensor._make(arrays.view_of(example)._storage, dtype, Layout((), ())), value)
        return value if dtype.kind == "V" else example[()]

    convert.__name__ = str(dtype)
    return convert


def built_in(function: Any, tree: trees.Tree, leaves: Sequence[Tensor]) -> tuple[trees.Tree, list[Result]]:
    """One of gridwork's ops says nothing of its results, and has no effects. So it is tried on zeros."""
    key = function, tree, *((leaf.dtype, leaf.shape, leaf.strides) for leaf in leaves)
    if (found := _known.get(key)) is None:
        with recording.sent_to(None):
            args, kwargs = trees.rebuild(tree, map(_zeros_like, leaves))
            found = _known.put(key, results_in(function(*args, **kwargs)))
    return found


def results_in(result: Any) -> tuple[trees.Tree, list[Result]]:
    tensors: list[Tensor] = []
    tree = trees.flatten(result, lambda item: item if type(item) is Tensor else None, tensors)
    return tree, [Result(x.shape, x.dtype, None if x.layout._is_dense() else x.strides) for x in tensors]


def _zeros_like(tensor: Tensor) -> Tensor:
    layout, queue = tensor.layout, host_arithmetic.queue_for([tensor])
    lowest = layout._lowest_offset()
    zeros = transfers.allocate(queue, tensor.dtype, (layout.cosize - lowest,))
    transfers.fill(zeros, 0)
    return zeros._view(layout, offset=-lowest)


def launch(kernel: Any, tree: trees.Tree, leaves: Sequence[Any]) -> Launch:
    """Check a launch and compile its kernel, as the launch itself would."""
    examples = [_without_elements(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def variant(*given: Any) -> Any:
        return _launch(kernel, tree, given).variant

    if any(type(leaf) is numbers.Number for leaf in leaves):
        numbers.decide(variant, *examples)
    return _launch(kernel, tree, list(map(numbers.example_of, examples)))


def _launch(kernel: Any, tree: trees.Tree, leaves: Sequence[Any]) -> Launch:
    sizes, args, kwargs = trees.rebuild(tree, iter(leaves))
    grid, block, named = kernel._check_sizes(sizes)
    arguments, keywords = kernel._take(args, kwargs)
    queue = placement.choose_queue(named, arguments)
    if grid is not None and 0 in grid:
        return Launch(None, queue, (), [])
    with recording.sent_to(None):
        variant = kernel._prepare(queue, arguments, keywords, grid, block)[0]
    plan = variant._plan
    written = {id(arguments.tensors[place][1]._storage) for place in plan.written | plan.exposed}
    stores = tuple(at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and id(leaf._storage) in written)
    return Launch(variant, queue, stores, list(_statics_in(arguments.specs)))


def _statics_in(specs: Sequence[Any]) -> Iterator[Any]:
    for spec in specs:
        if isinstance(spec, StaticSpec | StructSpec):
            yield from _statics_in(spec.fields) if isinstance(spec, StructSpec) else [spec.value]


def _without_elements(tensor: Tensor) -> Tensor:
    real = tensor._storage
    address = _ALIGNED + (0 if type(real) is TracedStorage else real.address % _ALIGNED)
    memory = DeviceStorage(address, None, real.queue, real.on_host, real.writable, real.checked, is_loan=real.is_loan)
    return tensor._view(tensor.layout, memory)
