"""Writes a copy's changes back to its original. The rest is left alone, since others may have written it meanwhile."""

from __future__ import annotations

import types

import numpy as np

from gridwork.runtime.device import Queue

_CHUNK_BYTES = 1 << 22  # It stays in the cache while it is compared.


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
        if where.any():
            np.copyto(original, after, where=True if where.all() else where)


def download_changes(queue: Queue, source: int, original: np.ndarray, before: np.ndarray) -> None:
    """`source` is the address on the device of what was `before`. Both arrays are flat and dense."""
    step = _CHUNK_BYTES // before.itemsize
    landing = np.empty(min(len(before), step), before.dtype)
    for start in range(0, len(before), step):
        after = landing[: len(before) - start]
        queue.copy(after.ctypes.data, source + start * before.itemsize, after.nbytes)
        store_changes(original[start : start + step], before[start : start + step], after)
