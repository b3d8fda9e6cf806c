"""Atomic updates by many lanes at once. Lanes that name the same element take their turns in order."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

_UFUNCS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_LONG_QUEUE = 24


def update(kind: str, memory: np.ndarray, offsets: np.ndarray, values: list[np.ndarray], wants_old: bool) -> Any:
    """Apply the atomic to `memory[offsets]`. Give what each lane found there, if that is wanted."""
    if kind == "load":
        return memory[offsets]
    if not wants_old and kind in _UFUNCS:
        _UFUNCS[kind].at(memory, offsets, values[0])
        return memory.dtype.type(0)
    old = np.empty(len(offsets), memory.dtype)
    queued = np.argsort(offsets, kind="stable")
    starts = np.flatnonzero(np.diff(offsets[queued], prepend=-1))
    lengths = np.diff(starts, append=len(offsets))
    is_long = lengths > _LONG_QUEUE
    for start, length in zip(starts[is_long], lengths[is_long], strict=True):
        lanes = queued[start : start + length]
        history = _in_turn(kind, memory[offsets[lanes[0]]], [column[lanes] for column in values])
        old[lanes], memory[offsets[lanes[0]]] = history[:-1], history[-1]
    starts, lengths = starts[~is_long], lengths[~is_long]
    for turn in range(lengths.max(initial=0)):
        lanes = queued[starts[lengths > turn] + turn]
        old[lanes] = found = memory[offsets[lanes]]
        memory[offsets[lanes]] = _combine(kind, found, [column[lanes] for column in values])
    return old


def _combine(kind: str, old: np.ndarray, values: list[np.ndarray]) -> np.ndarray:
    if kind == "compare_exchange":
        return np.where(old == values[0], values[1], old)
    return _UFUNCS[kind](old, values[0]) if kind in _UFUNCS else values[0]


def _in_turn(kind: str, first: Any, values: list[np.ndarray]) -> np.ndarray:
    """One element's first value, and its value after each lane."""
    if kind == "compare_exchange":
        pairs = zip(values[0].tolist(), values[1].tolist(), strict=True)
        seen = itertools.accumulate(pairs, lambda old, pair: pair[1] if old == pair[0] else old, initial=first.item())
        return np.array(list(seen), first.dtype)
    history = np.concatenate([[first], values[0]])
    return _UFUNCS[kind].accumulate(history, dtype=first.dtype) if kind in _UFUNCS else history
