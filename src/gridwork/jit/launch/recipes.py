"""Remembers what a host operation worked out, which takes longer than a GPU takes to add most tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.arguments import Arguments
from gridwork.jit.kernel import Kernel
from gridwork.jit.launch import placement
from gridwork.lang.tensors.access import WIDEST
from gridwork.runtime.device import Program, Queue, Triple
from gridwork.runtime.storage import DeviceStorage, address_of

_MOST_RECIPES = 1024


class Launch(NamedTuple):
    """A launch that can be made again for other memory with the same layouts and alignment, on the same device."""

    program: Program
    grid: Triple
    block: Triple
    shared_bytes: int
    values: tuple[Any, ...]
    places: tuple[int, ...]  # Where the tensors' addresses are among the values.

    def repeat(self, queue: Queue, addresses: list[int]) -> None:
        values = list(self.values)
        for place, address in zip(self.places, addresses, strict=True):
            values[place] = address
        queue.launch(self.program, self.grid, self.block, self.shared_bytes, values)


def launch(kernel: Kernel, queue: Queue, blocks: int | None, threads: int, *args: Any) -> Launch:
    """With no count of blocks, the grid is `AUTO`."""
    arguments = Arguments(kernel._signature.bind(args, {})[0])
    grid = None if blocks is None else (blocks, 1, 1)
    variant, sizes = kernel._prepare(queue, arguments, (), grid, (threads, 1, 1))
    made = Launch(*sizes, tuple(arguments.values), tuple(arguments.tensors))
    placement.run_with_arrays(queue, variant._plan, arguments, sizes)
    return made


class _Recipe(NamedTuple):
    launch: Launch
    dtype: DType
    layout: Layout
    nbytes: int


_recipes: dict[Any, _Recipe] = {}


def describe(queue: Queue | None, operation: Any, operands: tuple[Any, ...], out: Any) -> tuple[Any, list[int]]:
    """All that a recipe depends on, and the tensors' addresses. None unless they all simply belong to `queue`."""
    if queue is None:
        return None, []
    key, addresses = [queue.device, operation, out is None], []
    for item in operands if out is None else (out, *operands):
        if type(item) is Tensor:
            memory, layout = item._storage, item.layout
            if memory.queue is not queue or not memory.freed_in_order or memory.on_host != queue.uses_host_memory:
                return None, []
            if type(memory) is not DeviceStorage:
                memory.access(writes=item is out)
            addresses.append(address := address_of(item))
            overlap = None if out is None else address - addresses[0]
            key += item.dtype, layout.shape, layout.strides, address % WIDEST, overlap, memory.writable
        elif type(item) in (int, float, bool):
            key.append(repr(item))  # Which tells 1 from 1.0, and 0.0 from -0.0.
        else:
            return None, []
    return tuple(key), addresses


def follow(key: Any, queue: Any, addresses: list[int], out: Any) -> Any:
    """The result, if there is a recipe for `key`; else None."""
    recipe = _recipes.get(key)
    if recipe is None:
        return None
    if out is None:
        allocation = queue.allocate(recipe.nbytes)
        memory = DeviceStorage(allocation.address, allocation, queue, queue.uses_host_memory)
        out = Tensor._make(memory, recipe.dtype, recipe.layout)
        addresses.insert(0, allocation.address)
    recipe.launch.repeat(queue, addresses)
    return out


def remember(key: Any, made: Launch, result: Tensor) -> None:
    """The launch took `result`, and then the operands where they lie."""
    if len(_recipes) >= _MOST_RECIPES:
        _recipes.clear()
    _recipes[key] = _Recipe(made, result.dtype, result.layout, result.size * result.dtype.itemsize)
