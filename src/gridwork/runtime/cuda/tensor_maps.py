"""Has the driver encode a launch's tensor maps."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from gridwork.core.dtypes import f32
from gridwork.core.expression import Expression, apply, leaf
from gridwork.core.plan import TENSOR_MAP_BYTES, PlacedMap

# The driver's numbers.
_UNSIGNED_TYPES, _F32, _TF32 = {1: 0, 2: 1, 4: 2, 8: 4}, 7, 11  # A type matters only for adding and for rounding.
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
NOT_INTERLEAVED, FETCH_128_BYTES, PAD_WITH_ZEROS = 0, 2, 0
_MOST_AXES = 5
ONES = (ctypes.c_uint32 * _MOST_AXES)(*[1] * _MOST_AXES)


class MapWords(ctypes.Structure):
    """What the driver needs to know of one map. It lists axes from the innermost."""

    _fields_ = (
        ("address", ctypes.c_int64),
        ("is_in_workspace", ctypes.c_int64),  # Then the address is an offset.
        ("is_usable", ctypes.c_int64),  # If not, the kernel makes the same test, and never uses it.
        ("type", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("swizzle", ctypes.c_int64),
        ("shape", ctypes.c_int64 * _MOST_AXES),
        ("strides", ctypes.c_int64 * _MOST_AXES),
        ("box", ctypes.c_int64 * 3),  # Of 32 bits each.
    )


MAP_WORDS = ctypes.sizeof(MapWords) // 8


def words_of(placed: PlacedMap) -> list[Expression]:
    """How to compute each word of a `MapWords`."""
    (item, base), size = placed, placed.map.dtype.itemsize
    is_in_workspace = isinstance(base, Expression)
    start = base if isinstance(base, Expression) else leaf("parameter", base)
    kind = _TF32 if item.rounds_to_tf32 else _F32 if item.dtype is f32 else _UNSIGNED_TYPES[size]
    words: list[Any] = [apply("add", start, apply("mul", item.offset, size)), int(is_in_workspace), item.is_usable]
    words += kind, len(item.box), _SWIZZLES[item.swizzle]
    for axes in (item.shape, [apply("mul", stride, size) for stride in item.strides]):
        words += [*axes[::-1], *[0] * _MOST_AXES][:_MOST_AXES]
    words += struct.unpack("3q", struct.pack("6I", *[*item.box[::-1], *[0] * 6][:6]))
    return [word if isinstance(word, Expression) else leaf("constant", word) for word in words]


def encode(gpu: Any, words: Sequence[int], workspace: int) -> tuple[Any, list[int]]:
    """The memory that holds the maps, and the address of each."""
    count = len(words) // MAP_WORDS
    memory = ctypes.create_string_buffer(TENSOR_MAP_BYTES * (count + 1))
    first = ctypes.addressof(memory) + -ctypes.addressof(memory) % TENSOR_MAP_BYTES
    addresses = [first + TENSOR_MAP_BYTES * number for number in range(count)]
    maps = (MapWords * count).from_buffer((ctypes.c_int64 * len(words))(*words))
    for item, address in zip(maps, addresses, strict=True):
        if item.is_usable:
            start, axes = item.address + workspace * item.is_in_workspace, (item.shape, item.strides, item.box, ONES)
            options = NOT_INTERLEAVED, item.swizzle, FETCH_128_BYTES, PAD_WITH_ZEROS
            gpu.call("cuTensorMapEncodeTiled", address, item.type, item.rank, start, *axes, *options)
    return memory, addresses
