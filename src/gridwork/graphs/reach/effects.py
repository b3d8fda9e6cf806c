"""How much a library's code can do. Only users' code is looked into, and a library that is not listed is `OPEN`."""

from __future__ import annotations

import argparse
import collections
import contextlib
import enum
import sys
import types


class Level(enum.IntEnum):
    """The most that a function may do, beside its work on tensors."""

    PURE = 0  # Read and assign what guards can watch.
    EFFECTS = 1  # Also I/O, clocks and random numbers, and use the other libraries' arrays that were found.
    OPEN = 2  # Also reach objects that were not found, and so any array of another library's.
    EAGER = 3  # Also work with other threads or streams, which must see each step done when it is asked for.


_MODULES = {
    Level.PURE: """builtins math cmath operator _operator itertools functools _functools collections _collections
        _collections_abc abc _abc typing _typing types numbers enum dataclasses contextlib statistics fractions string
        bisect _bisect numpy torch.nn.modules.module torch.nn.modules.container""",
    Level.EFFECTS: """time random _random secrets uuid os posix nt posixpath genericpath pathlib io _io logging warnings
        _warnings json re datetime decimal pprint textwrap copy heapq _heapq reprlib numpy.random torch""",
    Level.OPEN: "numpy.ctypeslib numpy.ma",
    Level.EAGER: """threading _thread concurrent queue _queue asyncio _asyncio multiprocessing ctypes _ctypes cupy numba
        torch.cuda torch.accelerator torch.distributed""",
}
_NAMES = {
    Level.EFFECTS: {
        "builtins": "print input open id hash help exit quit",
        "numpy": """random load save savez savez_compressed loadtxt savetxt genfromtxt fromfile fromregex memmap info
            seterr geterr errstate set_printoptions get_printoptions array2string datetime64""",
        "gridwork": "load",
    },
    Level.OPEN: {
        "builtins": "getattr setattr delattr hasattr vars dir globals locals memoryview breakpoint __import__",
        "operator": "attrgetter methodcaller",
    },
    Level.EAGER: {"builtins": "eval exec", "gridwork": "benchmark", "torch": "Stream Event"},
}
_BY_MODULE = {module: level for level, modules in _MODULES.items() for module in modules.split()}
_BY_NAME = {
    (package, name): level
    for level, table in _NAMES.items()
    for package, names in table.items()
    for name in names.split()
}

# With one of these attributes, code can reach what it does not name.
REFLECTIVE = frozenset(
    """__dict__ __getattribute__ __setattr__ __delattr__ __globals__ __closure__ __subclasses__ __traceback__ __self__
    __func__ __defaults__ __kwdefaults__ __code__ __reduce__ __reduce_ex__ __getstate__ gi_frame""".split()
)
# The methods, and `operator`'s functions, that change a container.
MUTATING = frozenset(
    """append appendleft extend extendleft insert pop popleft popitem remove clear sort reverse rotate update setdefault
    move_to_end subtract add discard difference_update intersection_update symmetric_difference_update __setitem__
    __delitem__ __iadd__ __init__ setitem delitem iadd iconcat ior insort insort_left insort_right""".split()
)
# The members of `torch.nn.Module` and its containers that only read what `MODULE_STATE` names.
MODULE_READERS = frozenset(
    """forward parameters named_parameters buffers named_buffers children named_children modules named_modules keys
    values items get""".split()
)
MODULE_STATE = """forward _parameters _buffers _modules _keys _size _compiled_call_impl _forward_hooks
    _forward_pre_hooks _backward_hooks _backward_pre_hooks""".split()

CONTAINERS = (collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType)
NAMESPACES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_PLAIN_BASES = {*CONTAINERS, *NAMESPACES, *argparse.Namespace.__mro__, collections.defaultdict, collections.Counter}
_PLAIN_BASES |= {int, float, complex, str, bytes, type, contextlib.AbstractContextManager, contextlib.ContextDecorator}
_PLAIN_MODULES = ("abc", "typing", "enum", "numbers", "collections.abc")


def of_module(name: str | None) -> Level:
    while name:
        if name in _BY_MODULE:
            return _BY_MODULE[name]
        name = name.rpartition(".")[0]
    return Level.OPEN


def of_name(module: str | None, name: str) -> Level:
    """What a module's member may do, if that is more than the others."""
    return _BY_NAME.get(((module or "").partition(".")[0].lstrip("_"), name), Level.PURE)


def of_definition(module: str | None, name: str) -> Level:
    """For a function or a class."""
    if module == "torch" and (name == "Tensor" or hasattr(sys.modules["torch"].Tensor, name)):
        return Level.PURE  # Often it is a method that was meant. A call of this is seen when it is made.
    return max(of_module(module), of_name(module, name))


def of_instances(kind: type) -> Level:
    """What the part of an object that this class makes may do or hold."""
    module = kind.__module__
    if kind in _PLAIN_BASES or module in _PLAIN_MODULES or module.startswith("torch.nn.modules."):
        return Level.PURE if kind in _PLAIN_BASES else of_module(module)
    level = of_definition(module, kind.__name__)
    holds_nothing = level is Level.EFFECTS and (not module.startswith("torch") or kind.__name__ == "Generator")
    return (
        Level.EFFECTS if holds_nothing or (module, kind.__name__) == ("itertools", "count") else max(level, Level.OPEN)
    )
