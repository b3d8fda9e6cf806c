"""Reads an op's arguments, and writes the key of the plan that would serve them. `words.py` compiles it."""

from __future__ import annotations

import ctypes

from gridwork.jit.launch.native import kinds, objects
from gridwork.jit.launch.native.arrays import View, kind_of, reach, read_array
from gridwork.jit.launch.native.objects import (
    BYTES,
    CONTENTS,
    INVALID,
    attribute,
    integer,
    items_of,
    length,
    shared,
    type_of,
)
from gridwork.jit.launch.native.start import state_of
from gridwork.jit.launch.native.words import FALSE, Address, Word, api, f32_of_f64, f64_of_int, int32, load8, stack
from gridwork.jit.launch.tables import ARRAY, OPERAND, OPTION, OUT, PlanTable, picks
from gridwork.runtime import recording
from gridwork.runtime.device import QueueState

_MOST_VALUES, _MOST_OVERLAPS, _DEEPEST = 512, 64, 2
_RECORDING = Address(ctypes.addressof(recording.count))
# An int's class is the first of these that its bits fit in. Types' ranges end there, as does a launch's `SMALL`.
_WIDTHS = (7, 8, 15, 16, 29, 31, 32, 63)
_INT_CLASSES = bytes(sum(bits > width for width in _WIDTHS) for bits in range(64))


class Value(ctypes.Structure):
    """An argument, or an item of one. It starts as a `View` does, and its first words are its slot."""

    _fields_ = (*View._fields_, ("given", ctypes.c_int64), ("role", ctypes.c_int64))


class Key(ctypes.Structure):
    """One that is being written. Its values follow it: each argument, and after a list or a tuple its items."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("words", "count", "queue", "waits", "value_count", "room")),
        ("stream", ctypes.c_int64 * 3),
    )


_KEY_WORDS, _VALUE_WORDS = ctypes.sizeof(Key) // 8, ctypes.sizeof(Value) // 8


def room_for(arguments: Word, count: Word) -> Word:
    """The words that a `Key` and its values take."""
    return _KEY_WORDS + _VALUE_WORDS * min(_count_values(arguments, count, 0), _MOST_VALUES)


def _count_values(values: Word, count: Word, depth: Word) -> Word:
    total = count
    for index in range(min(count, _MOST_VALUES)):
        value = values[index]
        if depth < _DEEPEST and total < _MOST_VALUES and (type_of(value) is tuple or type_of(value) is list):
            total += _count_values(items_of(value), length(value), depth + 1)
    return total


def value_at(key: Word, index: Word) -> Word:
    return key + 8 * (_KEY_WORDS + _VALUE_WORDS * index)


def release(key: Key) -> None:
    for index in range(key.value_count):
        value: Value = value_at(key, index)
        api.Py_DecRef(value.given)


def _put(key: Key, value: Word) -> None:
    key.words[key.count] = value
    key.count += 1


def write(table: PlanTable, arguments: Word, count: Word, key: Key, room: Word) -> Word:
    """All that a plan may depend on, as `bytes`; or 0. It fills in `key`, which must be released either way."""
    key.count, key.queue, key.waits, key.value_count, key.stream[0] = 0, 0, 0, 0, 0
    is_recording = _RECORDING[0] and attribute(recording.current, "is_busy") is not FALSE
    if is_recording or count != length(table.roles):
        return 0
    key.room, key.words = (room - _KEY_WORDS) // _VALUE_WORDS, stack(room + 3 * _MOST_OVERLAPS + 8)
    for index in range(count):
        if not _describe(table, arguments[index], load8(table.roles + BYTES + index), key):
            return 0
    if not _note_overlaps(key):
        return 0
    _put(key, not key.queue and objects.device_setting())
    key.queue = key.queue or objects.current_queue()
    state: QueueState = key.queue and state_of(key.queue)
    _put(key, key.queue if table.is_for_one_queue is not FALSE else state and state.device)
    _put(key, objects.log_setting())
    if int32(api.PyContextVar_Get(picks, 0, key.words + 8 * key.count)):
        return 0
    api.Py_DecRef(key.words[key.count])
    return api.PyBytes_FromStringAndSize(key.words, 8 * (key.count + 1))


def _describe(table: PlanTable, given: Word, role: Word, key: Key) -> Word:
    if key.value_count == key.room:
        return 0
    value: Value = value_at(key, key.value_count)
    key.value_count += 1
    value.given, value.role, value.rank, value.torch = shared(given), role, -1, 0  # Another thread may empty a list.
    kind = kind_of(given)
    if kind <= kinds.CUPY:
        return (
            role != OPTION
            and read_array(given, kind, value, key.stream)
            and _describe_array(value, kind == kinds.TENSOR, key)
        )
    _put(key, type_of(given))
    if kind == kinds.IDENTITY:
        _put(key, given)
        return 1
    if kind == kinds.QUEUE or kind == kinds.CONTEXT:
        queue = given if kind == kinds.QUEUE else attribute(given, "_queue")
        return queue and _take_queue(queue, key)
    if kind == kinds.SEQUENCE:
        return role != OPERAND and role != OUT and _describe_items(table, given, role, key)
    if kind == kinds.OTHER or role == ARRAY or role == OUT:
        return 0
    return _describe_number(table, given, kind, role, value, key)


def _describe_items(table: PlanTable, sequence: Word, role: Word, key: Key) -> Word:
    _put(key, count := length(sequence))
    for index in range(count):
        if length(sequence) != count or not _describe(table, items_of(sequence)[index], role, key):
            return 0
    return 1


def _take_queue(queue: Word, key: Key) -> Word:
    key.queue = key.queue or queue
    return not queue or queue is key.queue


def _describe_array(view: View, is_own: Word, key: Key) -> Word:
    _put(key, view.dtype)
    _put(key, view.rank << 16 | (view.address & 15) << 8 | view.flags << 2 | (not view.queue) << 1 | is_own)
    _put(key, view.traits)
    for axis in range(view.rank):
        _put(key, view.shape[axis])
        _put(key, view.strides[axis])
    key.waits |= not view.queue
    return _take_queue(view.queue, key)


def _describe_number(table: PlanTable, number: Word, kind: Word, role: Word, slot: Word, key: Key) -> Word:
    """Its bits go to `slot`. An operand's value is not in the key, but for the few that the table names."""
    if kind == kinds.INT:
        slot[0] = integer(number)
        slot[1] = f32_of_f64(f64_of_int(slot[0]))
    else:
        slot[0], slot[1] = number[CONTENTS], number[CONTENTS + 1] if objects.basic_words(number) > CONTENTS + 1 else 0
    if role == OPTION:
        _put(key, slot[0])
        return kind == kinds.FLOAT or (kind == kinds.INT and slot[0] != INVALID)
    if kind == kinds.FLOAT:
        slot[1] = f32_of_f64(slot[0])
    is_special = (
        length(table.special) and kind != kinds.NUMBER and int32(api.PySequence_Contains(table.special, number))
    )
    if is_special:
        _put(key, -1)
        _put(key, slot[0])
    elif kind == kinds.INT:
        _put(key, (slot[0] < 0) << 8 | load8(_INT_CLASSES + (slot[0] ^ slot[0] >> 63).bit_length()))
    else:
        _put(key, 0)
    return kind != kinds.INT or slot[0] != INVALID


def _note_overlaps(key: Key) -> Word:
    """Where an array that may be written overlaps another, the plan depends on how far apart they are."""
    found = 0
    for first in range(key.value_count):
        written: Value = value_at(key, first)
        if written.rank < 0 or written.role != OUT:
            continue
        begin, end = reach(written, -1), reach(written, 1)
        for second in range(key.value_count):
            other: Value = value_at(key, second)
            if second != first and other.rank >= 0 and reach(other, -1) < end and begin < reach(other, 1):
                if (found := found + 1) > _MOST_OVERLAPS:
                    return 0
                _put(key, first)
                _put(key, second)
                _put(key, other.address - written.address)
    return 1
