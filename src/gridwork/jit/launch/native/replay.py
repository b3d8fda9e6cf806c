"""Finds the plan for an op's arguments, and runs it. `words.py` compiles it, and `plans.py` makes the plans."""

from __future__ import annotations

import ctypes

from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch.native import keys, objects
from gridwork.jit.launch.native.arrays import note_write
from gridwork.jit.launch.native.keys import Key, Value, value_at
from gridwork.jit.launch.native.objects import BYTES, answer, attribute, clone, integer, item, length, shared, type_of
from gridwork.jit.launch.native.start import allocate, is_free, start, state_of
from gridwork.jit.launch.native.words import FALSE, Word, api, stack
from gridwork.jit.launch.tables import ALLOCATE, LAUNCH, SLOT_WORDS, Command, NewResult, Plan, PlanTable, ViewResult
from gridwork.runtime.arrays import view_of
from gridwork.runtime.storage import DeviceStorage

_COMMAND_WORDS = ctypes.sizeof(Command) // 8


def call(table: PlanTable, arguments: Word, count: Word) -> Word:
    key: Key = stack(room := keys.room_for(arguments, count))
    found = keys.write(table, arguments, count, key, room)
    result = (found or objects.recover()) and _call_with_key(table, arguments, count, key, found)
    api.Py_DecRef(found)
    keys.release(key)
    return result


def _call_with_key(table: PlanTable, arguments: Word, count: Word, key: Key, found: Word) -> Word:
    plan: Plan = shared(found and api.PyDict_GetItem(table.plans, found))  # Another thread may drop it meanwhile.
    if not plan:
        return _miss(table, found or None, key.queue or None, arguments, count)
    if type_of(plan) is not Plan:
        result = api.PyObject_Vectorcall(plan, arguments, count, 0)
    elif not (plan.commands + BYTES)[0]:  # It only takes views, so no queue need be free.
        result = _results(plan, 0, key, 0)
    elif not is_free(state := state_of(queue := key.queue or plan.queue)):
        result = _miss(table, None, None, arguments, count)
    elif (holds := plan.holds is None or answer(plan.holds, 0, 0)) != FALSE:
        result = holds and _run(plan, queue, state, key)
    else:
        result = _miss(table, found, key.queue or None, arguments, count)
    api.Py_DecRef(plan)
    return result


def key(table: PlanTable, arguments: Word, count: Word) -> Word:
    """The key alone, as `bytes`; or None."""
    written = stack(room := keys.room_for(arguments, count))
    found = keys.write(table, arguments, count, written, room) or (objects.recover() and shared(None))
    keys.release(written)
    return found


def _miss(table: PlanTable, key: Word, queue: Word, arguments: Word, count: Word) -> Word:
    given = stack(count + 3)
    given[0], given[1], given[2] = table, key, queue
    for index in range(count):
        given[3 + index] = arguments[index]
    return api.PyObject_VectorcallMethod("miss", given, count + 3, 0)


def _run(plan: Plan, queue: Word, state: Word, key: Key) -> Word:
    for index in range(length(plan.written)):
        if not note_write(value_at(key, integer(item(plan.written, index)))):
            return 0
    count, buffers = key.value_count, integer(plan.buffers)
    slots, memory = stack((count + buffers) * SLOT_WORDS + 1), stack(buffers)
    for index in range(count):
        slots[index * SLOT_WORDS], slots[index * SLOT_WORDS + 1] = value_at(key, index)[0], value_at(key, index)[1]
    for index in range(buffers):
        memory[index] = 0
    command: Command = plan.commands + BYTES
    is_well = 1
    while is_well and command.size:
        if command.kind == LAUNCH:
            is_well = _launch(command, queue, state, slots, key.waits)
        elif command.kind == ALLOCATE:
            memory[command.buffer] = (is_well := allocate(queue, state, command.bytes))
            address = is_well and objects.integer_attribute(is_well, "address")
            slots[(count + command.buffer) * SLOT_WORDS] = address
        else:
            api.Py_DecRef(memory[command.buffer])
            memory[command.buffer] = 0
        command += 8 * command.size
    result = is_well and _results(plan, queue, key, memory)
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


def _results(plan: Plan, queue: Word, key: Word, memory: Word) -> Word:
    if plan.is_tuple is FALSE:
        return _result(item(plan.results, 0), queue, key, memory)
    results = api.PyTuple_New(length(plan.results))
    for index in range(length(plan.results)):
        result = results and _result(item(plan.results, index), queue, key, memory)
        if not result:
            api.Py_DecRef(results)
            return 0
        api.PyTuple_SetItem(results, index, result)
    return results


def _result(described: Word, queue: Word, key: Word, memory: Word) -> Word:
    if described is None:
        return shared(None)
    if type_of(described) is int:
        value: Value = value_at(key, integer(described))
        return shared(value.given)
    return _view(described, key) if type_of(described) is ViewResult else _new_tensor(described, queue, memory)


def _view(described: ViewResult, key: Word) -> Word:
    value: Value = value_at(key, integer(described.slot))
    is_own = type_of(value.given) is Tensor
    base: Tensor = shared(value.given) if is_own else objects.call(view_of, value.given, 0, 0)
    offset = base and api.PyLong_FromLongLong(
        integer(base._offset) * integer(described.scale) + integer(described.offset)
    )
    view: Tensor = offset and clone(described.tensor)
    if view:
        view._storage, view._offset = shared(base._storage), shared(offset)
    api.Py_DecRef(offset)
    api.Py_DecRef(base)
    return view


def _new_tensor(described: NewResult, queue: Word, memory: Word) -> Word:
    tensor: Tensor = clone(described.tensor)
    storage: DeviceStorage = tensor and clone(described.storage)
    if not storage:
        api.Py_DecRef(tensor)
        return 0
    storage.owner, storage.queue = shared(memory[integer(described.buffer)]), shared(queue)
    storage.address, tensor._storage = shared(attribute(storage.owner, "address")), storage
    return tensor
