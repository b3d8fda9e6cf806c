"""Has the driver encode a launch's tensor maps."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from gridwork.core.plan import TENSOR_MAP_BYTES, Expression, PlacedMap
from gridwork.runtime.device import Triple

# The driver's numbers.
_UNSIGNED_TYPES, _TF32 = {1: 0, 2: 1, 4: 2, 8: 4}, 11
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NOT_INTERLEAVED, _FETCH_128_BYTES, _PAD_WITH_ZEROS = 0, 2, 0
_MOST_REMEMBERED = 64


class Encoded(NamedTuple):
    memory: Any
    addresses: list[int]


class TensorMaps:
    def __init__(self, gpu: Any, maps: tuple[PlacedMap, ...]) -> None:
        self._gpu, self._maps = gpu, maps
        inputs = {base for _, base in maps if isinstance(base, int)}
        for item, base in maps:
            expressions = item.is_usable, item.offset, *item.shape, *item.strides, base
            inputs.update(*(part.leaves("parameter") for part in expressions if isinstance(part, Expression)))
        self._inputs = sorted(inputs)
        self._needs_workspace = any(isinstance(base, Expression) for _, base in maps)
        self._remembered = functools.lru_cache(_MOST_REMEMBERED)(self._encode)

    def encode(self, values: Sequence[Any], grid: Triple, block: Triple, workspace: int) -> Encoded:
        inputs = tuple([values[place] for place in self._inputs])
        return self._remembered(inputs, grid, block, workspace * self._needs_workspace)

    def _encode(self, inputs: tuple[Any, ...], grid: Triple, block: Triple, workspace: int) -> Encoded:
        values = dict(zip(self._inputs, inputs, strict=True))
        launch, memory = (values, grid, block), ctypes.create_string_buffer(TENSOR_MAP_BYTES * (len(self._maps) + 1))
        first = ctypes.addressof(memory) + -ctypes.addressof(memory) % TENSOR_MAP_BYTES
        addresses = [first + TENSOR_MAP_BYTES * number for number in range(len(self._maps))]
        for (item, base), address in zip(self._maps, addresses, strict=True):
            if not item.is_usable.evaluate(*launch):
                continue  # The kernel makes the same test, and never uses it.
            size, rank = item.dtype.itemsize, len(item.box)
            start = values[base] if isinstance(base, int) else workspace + base.evaluate(*launch)
            # The driver lists axes from the innermost.
            self._gpu.call(
                "cuTensorMapEncodeTiled",
                address,
                _TF32 if item.rounds_to_tf32 else _UNSIGNED_TYPES[size],
                rank,
                start + item.offset.evaluate(*launch) * size,
                (ctypes.c_uint64 * rank)(*[extent.evaluate(*launch) for extent in item.shape[::-1]]),
                (ctypes.c_uint64 * rank)(*[stride.evaluate(*launch) * size for stride in item.strides[::-1]]),
                (ctypes.c_uint32 * rank)(*item.box[::-1]),
                (ctypes.c_uint32 * rank)(*[1] * rank),
                _NOT_INTERLEAVED,
                _SWIZZLES[item.swizzle],
                _FETCH_128_BYTES,
                _PAD_WITH_ZEROS,
            )
        return Encoded(memory, addresses)
