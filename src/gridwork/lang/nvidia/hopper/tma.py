"""The tensor memory accelerator, which copies whole boxes between a tensor and shared memory."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from gridwork.core import plan
from gridwork.core.aliases import Bool, DTypeLike, Int
from gridwork.core.dtypes import bool_, f32, i32, i64, u16
from gridwork.core.layout.symbolic import as_index, every, known, maximum, minimum, select, surely
from gridwork.core.structs import StructType
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Address, Scalar, describe
from gridwork.ir.nodes import GLOBAL, SHARED, Value
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.nvidia.hopper.groups import cluster_size
from gridwork.lang.nvidia.hopper.mbarriers import Mbarrier, expect_barrier
from gridwork.lang.nvidia.instruction_operands import address_operands, checked_start, need, one_of, pointer_to
from gridwork.lang.tensors import freshness
from gridwork.lang.tensors.storage import base_is_aligned, report_if_invalid

GRAIN = 16  # Bytes.
SWIZZLES = (32, 64, 128)
_LINES_IN_A_PATTERN = 8
_MOST_AXES, _LONGEST_SIDE, _STRIDE_LIMIT = 5, 256, 1 << 40
_UNUSABLE = (
    "A tensor map needs a tensor that is not empty, whose last stride is 1, and whose address and other strides are "
    "positive multiples of 16 bytes. Test `.is_usable` first."
)


class TensorMap:
    """What `gw.cuda.tensor_map` gives: a tensor as TMA sees it, in boxes of one shape."""

    __module__ = "gridwork.cuda"

    def __init__(self, tensor: Tensor, description: plan.TensorMap, is_usable: Bool) -> None:
        self._tensor, self._description = tensor, description
        self.is_usable = is_usable
        self.box = description.box
        self.box_bytes = math.prod(self.box) * tensor.dtype.itemsize

    @in_cpython
    def prefetch(self) -> None:
        """Spare the first copy its wait for the map itself."""
        active().emit("tma_prefetch", [self._tensor._storage.address.value], map=self._description)


def alignment_for(swizzle: int) -> int:
    return swizzle * _LINES_IN_A_PATTERN or 128


@in_cpython
def is_known_at_launch(tensor: Tensor) -> bool:
    """Whether the host can tell where each element of a tensor in global memory is."""
    address = tensor._storage.address
    if tensor._parts or not isinstance(address, Address) or address.value.type is not GLOBAL:
        return False
    if address.value.constant is not None or (address.value.op and address.value.op.name != "workspace"):
        return False
    return all(_sliced(number) for number in (tensor._offset, *tensor.shape, *tensor.strides))


def _sliced(number: Any, dtype: DTypeLike = i64) -> Any:
    return active().slicer.expression(value_of(number, dtype))


@in_cpython
def can_map(tensor: Tensor) -> Bool:
    """Whether its address and its strides suit TMA. The launch can work this out."""
    size, is_workspace = tensor.dtype.itemsize, tensor._storage.address.value.op is not None
    conditions = [is_workspace or base_is_aligned(tensor, GRAIN), tensor._offset % (GRAIN // size) == 0]
    for stride in _outer_strides(tensor):
        conditions += [stride % (GRAIN // size) == 0, stride > 0, stride < _STRIDE_LIMIT // size]
    conditions += [extent <= i32.max for extent in tensor.shape]
    return every([*conditions, (tensor.strides[-1] == 1) | (tensor.shape[-1] <= 1)])


def _outer_strides(tensor: Tensor) -> list[Any]:
    """Where there is no second element, any stride will do."""
    pairs = zip(tensor.shape[:-1], tensor.strides, strict=False)
    return [select(extent > 1, stride, GRAIN) for extent, stride in pairs]


@in_cpython
def tensor_map(tensor: Tensor, box: Any, swizzle: int = 0, round_to_tf32: bool = False) -> TensorMap:
    """Describe a view of an argument or a workspace, so that TMA can move boxes of that shape.

    With a `swizzle` of 32, 64 or 128, that is the bytes in a row of the box.
    """
    need("`gw.cuda.tensor_map`", 90)
    if not isinstance(tensor, Tensor) or isinstance(tensor.dtype, StructType) or tensor.dtype.itemsize > 8:
        raise TypeError(f"`gw.cuda.tensor_map` takes a tensor of numbers of up to 8 bytes, not {describe(tensor)}.")
    if not is_known_at_launch(tensor):
        raise ValueError(
            "A tensor map is made before the kernel starts, so its tensor must be an argument or a workspace, or a "
            "view that depends only on the arguments. Map the whole tensor, and choose the box by its corner."
        )
    sides = tuple(box) if isinstance(box, tuple | list) else (box,)
    sides = tuple(one_of("A side of a box", side, range(1, _LONGEST_SIDE + 1), "from 1 to 256") for side in sides)
    if not 1 <= tensor.ndim == len(sides) <= _MOST_AXES:
        raise ValueError(f"A box has a side for each of 1 to 5 axes, but this is {sides} for rank {tensor.ndim}.")
    swizzle, row = one_of("`swizzle`", swizzle, (0, *SWIZZLES), "0, 32, 64 or 128"), sides[-1] * tensor.dtype.itemsize
    if row % GRAIN or swizzle not in (0, row):
        raise ValueError(f"A row of this box has {row} bytes, but must have {swizzle or 'a multiple of 16'}.")
    if one_of("`round_to_tf32`", round_to_tf32, (False, True), "True or False") and tensor.dtype is not f32:
        raise TypeError(f"`round_to_tf32` is for f32, not {tensor.dtype}.")
    report_if_invalid(tensor._storage)
    is_usable = every([can_map(tensor), *(extent > 0 for extent in tensor.shape)])
    layout = tuple(map(_sliced, tensor.shape)), tuple(map(_sliced, _outer_strides(tensor)))
    at_launch = _sliced(is_usable, bool_), _sliced(tensor._offset), *layout
    return TensorMap(tensor, plan.TensorMap(tensor.dtype, sides, swizzle, bool(round_to_tf32), *at_launch), is_usable)


def _box_operands(name: str, map: Any, corner: Any, tile: Any) -> tuple[Any, list[Value], list[Value], dict[str, Any]]:
    """Whether all is well; the tile's pointer and index, and the tensor's pointer; the corner; and the attributes."""
    if not isinstance(map, TensorMap):
        raise TypeError(f"`gw.cuda.{name}` takes a map from `gw.cuda.tensor_map`, not {describe(map)}.")
    given = tuple(corner) if isinstance(corner, tuple | list) else (corner,)
    if len(given) != len(map.box):
        raise ValueError(f"The corner has {len(given)} indices, but the tensor map has rank {len(map.box)}.")
    what, alignment = f"The shared memory of `gw.cuda.{name}`", alignment_for(map._description.swizzle)
    first = checked_start(what, pointer_to(what, tile, SHARED), alignment, map.box_bytes)
    indices, tensor = [as_index(index, "A corner's index") for index in given], map._tensor
    memory = dataclasses.replace(tensor._storage, valid=tensor._storage.valid & first._storage.valid)
    memory = memory.require(map.is_usable, _UNUSABLE)
    is_aligned = indices[-1] % (GRAIN // tensor.dtype.itemsize) == 0
    memory = memory.require(is_aligned, "A box must start at a multiple of 16 bytes along the last axis.")
    if name == "tma_store":
        memory = memory.require(every(index >= 0 for index in indices), "A store's corner cannot be negative.")
    *address, unit = address_operands(first)
    attrs = {"map": map._description, "unit": unit, "needs_alignment": alignment}
    freshness.note_store()
    return memory, [*address, memory.address.value], [value_of(coordinate(index), i32) for index in given], attrs


def coordinate(index: Int) -> Int:
    """An index that fits in 32 bits. One that did not stays outside the tensor."""
    if isinstance(index, Scalar) and index.dtype is i32:
        return index
    return maximum(minimum(as_index(index), i32.max - _LONGEST_SIDE + 1), i32.min)


@in_cpython
def tma_load(
    dst: Tensor | Pointer, map: TensorMap, corner: Any, barrier: Mbarrier, multicast: Int | None = None
) -> None:
    """Start to copy the box at `corner` to shared memory, with zeros past the tensor's edges.

    The barrier gets `map.box_bytes`. `multicast` has a bit for each block of the cluster that is to get both.
    """
    memory, addresses, indices, attrs = _box_operands("tma_load", map, corner, dst)
    has_barrier, *signal = expect_barrier(barrier, "The barrier of `gw.cuda.tma_load`")._operands()
    blocks, size = 1, cluster_size()
    if multicast is not None:
        blocks = as_index(multicast, "`multicast`")
        is_right = (blocks > 0) & (blocks < 1 << size)
        memory = memory.require(is_right, f"`multicast` must name some of the cluster's {size} blocks, and no others.")
    predicate = active().builder.pure("and", value_of(known(memory.valid), bool_), has_barrier)
    signal[1] = active().builder.pure("select", has_barrier, signal[1], value_of(0, i64))
    operands = [predicate, *addresses, *signal, value_of(blocks, u16), *indices]
    is_multicast = multicast is not None and size > 1
    if active().target.capability >= 100 and not is_multicast:
        attrs["own_block"] = True
    active().emit("tma_load", operands, multicast=is_multicast, **attrs)


@in_cpython
def tma_store(map: TensorMap, corner: Any, src: Tensor | Pointer, adds: bool = False) -> None:
    """Start to copy a box from shared memory to `corner`. What lies past the tensor's edges is dropped.

    With `adds`, each `f32` is added atomically.
    """
    memory, addresses, indices, attrs = _box_operands("tma_store", map, corner, src)
    attrs["adds"] = one_of("`adds`", adds, (False, True), "True or False")
    if adds and (map._description.dtype is not f32 or map._description.rounds_to_tf32):
        raise TypeError("`gw.cuda.tma_store` adds only to a map of f32 that does not round.")
    active().emit("tma_store", [value_of(known(memory.valid), bool_), *addresses, *indices], **attrs)


@in_cpython
def tma_commit() -> None:
    """Make one group of the stores that this thread has started since its last commit."""
    need("`gw.cuda.tma_commit`", 90)
    active().emit("tma_commit")


@in_cpython
def tma_wait(pending: int = 0, reads_only: bool = False) -> None:
    """Wait for all but this thread's last `pending` groups; with `reads_only`, just until their sources are free."""
    need("`gw.cuda.tma_wait`", 90)
    pending = one_of("The count of `gw.cuda.tma_wait`", pending, range(64), "0 to 63")
    freshness.note_store()
    active().emit("tma_wait", pending=pending, reads_only=surely(reads_only))


@in_cpython
def fence_async(shared_only: bool = False) -> None:
    """Order ordinary reads and writes with those of TMA and `wgmma`."""
    need("`gw.cuda.fence_async`", 90)
    active().emit("fence_async", shared_only=surely(shared_only))
