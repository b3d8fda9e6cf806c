"""Compiles and loads the code that all native launches share."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import Any

from gridwork.core.target import Options
from gridwork.jit import cache, compiler
from gridwork.jit.launch.native import arrays, objects, replay, start, words
from gridwork.runtime.cpu import queues as cpu
from gridwork.targets import parse_target
from gridwork.targets.llvm import toolchain

FAST_CALL, FAST_CALL_WITH_KEYWORDS, ONE_ARGUMENT = 0x80, 0x82, 0x8
_EXPORTED = (
    *(arrays.read_array, arrays.note_write, start.start, start.state_of, replay.call, replay.key),
    *(objects.device_setting, objects.current_queue, objects.recover),
)
_NAME = b"launch"
_SIGNATURE = b"launch(sizes, /, *args, **kwargs)\n--\n\n"  # As `inspect` reads it.
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def immortal(value: Any) -> Any:
    """Compiled code may use it until the process ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@functools.cache
def _load(functions: tuple[Any, ...]) -> dict[Any, int]:
    module = immortal(words.Module(functions))
    key = cache.key_for(module.text, parse_target("cpu"), Options())
    engine = immortal(cpu.load_object(cache.fetch(key, lambda: toolchain.host_object(module.text))))
    table = (ctypes.c_uint64 * len(module.addresses)).from_address(engine.get_global_value_address(words.TABLE))
    table[:] = module.addresses
    return {function: engine.get_function_address(function.__name__) for function in functions}


def address_of(function: Any) -> int:
    """A function that is not one of the library's is compiled on its own."""
    with compiler.lock:
        return _load(_EXPORTED if function in _EXPORTED else (function,))[function]


def define(address: int, flags: int) -> bytes:
    """A `PyMethodDef`, which must outlive the functions that are made from it."""
    return struct.pack(
        "PPiP", words.address_of(immortal(_NAME)), address, flags, words.address_of(immortal(_SIGNATURE))
    )


def built_in(definition: bytes, owner: Any) -> Any:
    """A built-in function, whose first argument is `owner`."""
    return _new_function(definition, owner, None)


@functools.cache
def _definition(function: Any) -> bytes:
    return immortal(define(address_of(function), FAST_CALL))


def method(function: Any, owner: Any) -> Any:
    """One of the library's functions that takes (owner, arguments, count), for Python to call."""
    return built_in(_definition(function), owner)
