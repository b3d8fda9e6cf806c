"""Finds the plan for an op's arguments, and runs it. `words.py` compiles it, and `plans.py` makes the plans."""

from __future__ import annotations

import ctypes

from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch.native import kinds, objects
from gridwork.jit.launch.native.arrays import View, kind_of, note_write, reach, read_array
from gridwork.jit.launch.native.objects import (
    BYTES,
    CONTENTS,
    INVALID,
    answer,
    attribute,
    clone,
    integer,
    item,
    length,
    shared,
    type_of,
)
from gridwork.jit.launch.native.start import allocate, is_free, start, state_of
from gridwork.jit.launch.native.words import FALSE, Address, Word, api, f32_of_f64, int32, load8, stack
from gridwork.jit.launch.tables import (
    ALLOCATE,
    ARRAY,
    LAUNCH,
    OPTION,
    OUT,
    SLOT_WORDS,
    Command,
    Plan,
    PlanTable,
    picks,
)
from gridwork.runtime import recording
from gridwork.runtime.device import QueueState
from gridwork.runtime.storage import DeviceStorage

_MOST_ARGUMENTS, _MOST_OVERLAPS, _MOST_ITEMS = 512, 64, 16
_VIEW_WORDS, _COMMAND_WORDS = ctypes.sizeof(View) // 8, ctypes.sizeof(Command) // 8
_RECORDING = Address(ctypes.addressof(recording.count))
# An int's class is the first of these that its bits fit in. Types' ranges end there, as does a launch's `SMALL`.
_WIDTHS = (7, 8, 15, 16, 29, 31, 32, 63)
_INT_CLASSES = bytes(sum(bits > width for width in _WIDTHS) for bits in range(64))


class Key(ctypes.Structure):
    """One that is being written."""

    _fields_ = (
        ("words", ctypes.c_int64),
        ("count", ctypes.c_int64),
        ("queue", ctypes.c_int64),
        ("waits", ctypes.c_int64),
        ("stream", ctypes.c_int64 * 3),
    )


_KEY_WORDS = ctypes.sizeof(Key) // 8


def call(table: PlanTable, arguments: Word, count: Word) -> Word:
    views = stack(min(count, _MOST_ARGUMENTS) * _VIEW_WORDS)
    key: Key = stack(_KEY_WORDS)
    found = _key_of(table, arguments, count, views, key)
    if not found and not objects.recover():
        return 0
    plan: Plan = shared(found and api.PyDict_GetItem(table.plans, found))  # Another thread may drop it meanwhile.
    queue = key.queue or (plan and plan is not None and plan.queue)
    state = queue and state_of(queue)
    if plan is None or (plan and not is_free(state)):
        result = _miss(table, None, None, arguments, count)
    elif plan and (holds := plan.holds is None or answer(plan.holds, 0, 0)) != FALSE:
        result = holds and _run(plan, queue, state, arguments, count, views, key.waits)
    else:
        result = _miss(table, found or None, key.queue or None, arguments, count)
    api.Py_DecRef(plan)
    api.Py_DecRef(found)
    return result


def key(table: PlanTable, arguments: Word, count: Word) -> Word:
    """The key alone, as `bytes`; or None."""
    found = _key_of(table, arguments, count, stack(min(count, _MOST_ARGUMENTS) * _VIEW_WORDS), stack(_KEY_WORDS))
    return found or (objects.recover() and shared(None))


def _miss(table: PlanTable, key: Word, queue: Word, arguments: Word, count: Word) -> Word:
    given = stack(count + 3)
    given[0], given[1], given[2] = table, key, queue
    for index in range(count):
        given[3 + index] = arguments[index]
    return api.PyObject_VectorcallMethod("miss", given, count + 3, 0)


def _put(key: Key, value: Word) -> None:
    key.words[key.count] = value
    key.count += 1


def _key_of(table: PlanTable, arguments: Word, count: Word, views: Word, key: Key) -> Word:
    """All that a plan may depend on, as `bytes`; or 0. It fills in `views`, and the queue in `key`."""
    key.count, key.queue, key.waits, key.stream[0] = 0, 0, 0, 0
    is_recording = _RECORDING[0] and attribute(recording.current, "is_busy") is not FALSE
    if is_recording or count > _MOST_ARGUMENTS or count != length(table.roles):
        return 0
    key.words = stack(count * (_VIEW_WORDS + _MOST_ITEMS) + 3 * _MOST_OVERLAPS + 8)
    for index in range(count):
        if not _describe(table, arguments[index], _role(table, index), _view(views, index), key):
            return 0
    if not _note_overlaps(table, views, count, key):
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


def _role(table: PlanTable, index: Word) -> Word:
    return load8(table.roles + BYTES + index)


def _view(views: Word, index: Word) -> Word:
    return views + 8 * _VIEW_WORDS * index


def _describe(table: PlanTable, value: Word, role: Word, view: View, key: Key) -> Word:
    kind = kind_of(value)
    view.rank, view.torch = -1, 0
    if kind <= kinds.CUPY:
        return (
            role != OPTION
            and read_array(value, kind, view, key.stream)
            and _describe_array(view, kind == kinds.TENSOR, key)
        )
    _put(key, type_of(value))
    if kind == kinds.IDENTITY:
        _put(key, value)
        return 1
    if kind == kinds.QUEUE:
        return _take_queue(value, key)
    if kind == kinds.TUPLE:
        return role == OPTION and _describe_ints(value, key)
    if kind == kinds.OTHER or role == ARRAY or role == OUT:
        return 0
    return _describe_number(table, value, kind, role, view, key)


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


def _describe_ints(items: Word, key: Key) -> Word:
    if length(items) > _MOST_ITEMS:
        return 0
    _put(key, length(items))
    for index in range(length(items)):
        _put(key, number := integer(item(items, index)))
        if number == INVALID:
            return 0
    return 1


def _describe_number(table: PlanTable, number: Word, kind: Word, role: Word, slot: Word, key: Key) -> Word:
    """Its bits go to `slot`. An operand's value is not in the key, but for the few that the table names."""
    if kind == kinds.INT:
        slot[0], slot[1] = integer(number), 0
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


def _note_overlaps(table: PlanTable, views: Word, count: Word, key: Key) -> Word:
    """Where an array that may be written overlaps another, the plan depends on how far apart they are."""
    found = 0
    for first in range(count):
        written: View = _view(views, first)
        if written.rank < 0 or _role(table, first) != OUT:
            continue
        begin, end = reach(written, -1), reach(written, 1)
        for second in range(count):
            other: View = _view(views, second)
            if second != first and other.rank >= 0 and reach(other, -1) < end and begin < reach(other, 1):
                if (found := found + 1) > _MOST_OVERLAPS:
                    return 0
                _put(key, first)
                _put(key, second)
                _put(key, other.address - written.address)
    return 1


def _run(plan: Plan, queue: Word, state: Word, arguments: Word, count: Word, views: Word, waits: Word) -> Word:
    for index in range(length(plan.written)):
        if not note_write(_view(views, integer(item(plan.written, index)))):
            return 0
    buffers = integer(plan.buffers)
    slots, memory = stack((count + buffers) * SLOT_WORDS + 1), stack(buffers)
    for index in range(count):
        slots[index * SLOT_WORDS], slots[index * SLOT_WORDS + 1] = _view(views, index)[0], _view(views, index)[1]
    for index in range(buffers):
        memory[index] = 0
    command: Command = plan.commands + BYTES
    is_well = 1
    while is_well and command.size:
        if command.kind == LAUNCH:
            is_well = _launch(command, queue, state, slots, waits)
        elif command.kind == ALLOCATE:
            memory[command.buffer] = (is_well := allocate(queue, state, command.bytes))
            address = is_well and objects.integer_attribute(is_well, "address")
            slots[(count + command.buffer) * SLOT_WORDS] = address
        else:
            api.Py_DecRef(memory[command.buffer])
            memory[command.buffer] = 0
        command += 8 * command.size
    result = is_well and _results(plan, queue, arguments, memory)
    for index in range(buffers):
        api.Py_DecRef(memory[index])
    return result


def _launch(command: Command, queue: Word, state: Word, slots: Word, waits: Word) -> Word:
    words, template = stack(command.word_count), command + 8 * _COMMAND_WORDS
    for index in range(command.word_count):
        words[index] = template[index]
    patch = template + 8 * command.word_count
    while patch < command + 8 * command.size:
        words[patch[0]] += (slots + patch[1])[0]
        patch += 16
    return start(command.launch, queue, state, words, waits)


def _results(plan: Plan, queue: Word, arguments: Word, memory: Word) -> Word:
    if plan.is_tuple is FALSE:
        return _result(item(plan.results, 0), queue, arguments, memory)
    results = api.PyTuple_New(length(plan.results))
    for index in range(length(plan.results)):
        result = results and _result(item(plan.results, index), queue, arguments, memory)
        if not result:
            api.Py_DecRef(results)
            return 0
        api.PyTuple_SetItem(results, index, result)
    return results


def _result(described: Word, queue: Word, arguments: Word, memory: Word) -> Word:
    if described is None:
        return shared(None)
    if type_of(described) is int:
        return shared(arguments[integer(described)])
    tensor: Tensor = clone(item(described, 1))
    storage: DeviceStorage = tensor and clone(item(described, 2))
    if not storage:
        api.Py_DecRef(tensor)
        return 0
    storage.owner, storage.queue = shared(memory[integer(item(described, 0))]), shared(queue)
    storage.address, tensor._storage = shared(attribute(storage.owner, "address")), storage
    return tensor
