"""Writes a copy's changes back to its original. The rest is left alone, since others may have written it meanwhile."""

from __future__ import annotations

import collections
import types

import numpy as np

from gridwork.runtime import discovery
from gridwork.runtime.device import Device, Queue
from gridwork.runtime.pool import Allocation

_CHUNK_BYTES = 1 << 20  # It stays in the cache while it is compared.
_landings: dict[Device, list[Allocation]] = collections.defaultdict(list)  # Pinned memory is slow to make.


def host_bytes(address: int, size: int) -> np.ndarray:
    interface = {"version": 3, "data": (address or 64, False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def changed(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Which numbers have other bits."""
    if after.dtype.kind == "c":
        return changed(before.real, after.real) | changed(before.imag, after.imag)
    return before.view(f"u{after.itemsize}") != after.view(f"u{after.itemsize}")


def store_changes(original: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
    for name in after.dtype.names or ():
        store_changes(original[name], before[name], after[name])
    if not after.dtype.names:
        where = changed(before, after)
        if count := np.count_nonzero(where):
            np.copyto(original, after, where=count == where.size or where)


def download_changes(queue: Queue, original: np.ndarray, before: int, after: int) -> None:
    """`original` is flat and dense, and the others are the addresses of its two copies on the device."""
    spares = _landings[queue.device]
    try:
        landing = spares.pop()
    except IndexError:
        landing = discovery.side_queue(queue.device.id).allocate_host(2 * _CHUNK_BYTES)
    step = _CHUNK_BYTES // original.itemsize
    for start in range(0, len(original), step):
        chunk, copies = original[start : start + step], []
        for source, destination in ((before, landing.address), (after, landing.address + _CHUNK_BYTES)):
            queue.copy(destination, source + start * original.itemsize, chunk.nbytes)
            copies.append(host_bytes(destination, chunk.nbytes).view(original.dtype))
        queue.finish()
        store_changes(chunk, *copies)
    spares.append(landing)
