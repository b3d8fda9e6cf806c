"""Finds all that a call can reach, without running it: its arrays, how much it may do, and guards on the rest.

The walk starts at the function and its arguments. It takes every item of a container, and of an object each attribute
that any code on the way names. So it errs towards finding too much.
"""

from __future__ import annotations

import builtins
import collections
import dataclasses
import enum
import functools
import importlib.util
import operator
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gridwork.core.structs import is_generated
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import libraries
from gridwork.frontend.guards import MISSING, namespace_of
from gridwork.graphs import trees
from gridwork.graphs.reach import effects, objects
from gridwork.graphs.reach.bytecode import facts_of
from gridwork.graphs.reach.effects import Level
from gridwork.graphs.reach.guards import ALIAS, EQUAL, IS, LENGTH, SAME, TYPE, Guards, Unchanged

MOST_ITEMS = 1024  # Of a container that is looked into.
_MOST_ITEMS_SCANNED, _MOST_STEPS, _DEEPEST_ARGUMENT = 100_000, 50_000, 32
_FUNCTION_PARTS = operator.attrgetter("__code__", "__closure__", "__defaults__", "__kwdefaults__", "__dict__")


class Reach:
    def __init__(self, root: tuple[Any, ...], most_items: int = MOST_ITEMS, attributes: Iterable[str] = ()) -> None:
        """`root` has the function, the call's keywords, and then each argument. Kernels name the `attributes`."""
        self.level, self.cause = Level.PURE, ""  # With the name of what made it so.
        self._visiting: Any = None
        self.guards = Guards()
        self.values: list[Any] = [root]
        self.places: dict[int, int] = {}  # Of the objects among the values, by their ids.
        self.arrays: dict[int, Tensor | None] = {}  # By place. None for one that gridwork cannot use.
        self.numbers: list[int] = []  # The places of those in the arguments. Only their types are guarded.
        self.arguments: set[int] = set()  # The ids of the arguments' containers and arrays.
        self.shared: set[int] = set()  # Of those of them that the function can also reach in another way.
        self.keys: set[int] = set()  # The ids of what dicts and sets hold by identity.
        self.read: set[str] = set()  # The variables and attributes on the way, and those that any code may assign.
        self.assigned: set[str] = set()
        self.has_data = self.has_containers = self.writes_items = self.meets_torch = self.has_foreign_arguments = False
        self._is_reserved = True
        self._most_items = most_items
        self._names = {"keys", "close"}  # Of the attributes that are wanted. `**` and `closing` use these two.
        self._unnamed: dict[str, list[tuple[int, Callable[[Any], Any]]]] = collections.defaultdict(list)
        self._torch_methods: set[str] = set()
        self._libraries: list[tuple[int, str]] = []
        self._done: set[Any] = set()
        self._pending: collections.deque[Callable[[], Any]] = collections.deque()
        self._step(0, len, SAME, len(root))
        for place in range(2, len(root)):
            self._read(0, operator.itemgetter(place), within=())
        for place in range(2):
            self._read(0, operator.itemgetter(place))
        self._want(attributes)
        self._walk()
        self.writes_items |= not self._names.isdisjoint(effects.MUTATING)
        if exposed := self.exposed_arrays():
            self._visiting = exposed[0]
            self._at_least(Level.EFFECTS)
        if any(not name.startswith("_") for name in self._torch_methods & self._names - effects.MODULE_READERS):
            self._visiting = sys.modules["torch"].nn.Module
            self._at_least(Level.EFFECTS)
        self._pending.clear()  # It refers to this, which would keep the arguments until the next collection.

    @property
    def unchanged(self) -> Unchanged:
        return Unchanged(self.guards, self.values)

    @property
    def is_quiet(self) -> bool:
        """Whether a run on copies of the arguments' containers could leave no mark, nor tell a stand-in's type."""
        may_change_items = self.has_containers and self.writes_items
        return self.level is Level.PURE and self._is_reserved and not self.shared and not may_change_items

    def unguarded(self, attributes: set[str]) -> set[str]:
        return attributes - self._names

    def exposed_arrays(self) -> list[Any]:
        """Those that the function may read and write unseen. PyTorch's are not among them, since it reports calls."""
        found = [self.values[place] for place in self.arrays]
        found = [array for array in found if id(array) not in self.arguments or id(array) in self.shared]
        return [array for array in found if not isinstance(array, Tensor) and not objects.is_torch_tensor(array)]

    def may_change(self, other: Reach) -> bool:
        """Whether this call may change anything that the other reads."""
        if other.level >= Level.OPEN or (self.level >= Level.OPEN and other.has_data):
            return True
        has_containers = other.has_containers or bool(other.arguments)
        return not self.assigned.isdisjoint(other.read) or (has_containers and (self.writes_items or self.level > 0))

    def _walk(self) -> None:
        while self._pending and self.level < Level.EAGER:
            self._pending.popleft()()
            self._at_least(Level.EAGER if len(self.values) > _MOST_STEPS else Level.PURE)

    def _at_least(self, level: Level) -> None:
        if level > self.level:
            about = self._visiting
            is_named = isinstance(about, type | types.ModuleType | types.FunctionType | types.BuiltinFunctionType)
            self.level, self.cause = level, about.__name__ if is_named else type(about).__name__

    def _first_time(self, *key: Any) -> bool:
        count = len(self._done)
        self._done.add(key)
        return len(self._done) > count

    def _later(self, visit: Callable[..., Any], *args: Any) -> None:
        self._pending.append(functools.partial(visit, *args))

    def _step(self, source: int, read: Callable[[Any], Any], test: int, expected: Any, value: Any = MISSING) -> int:
        self.guards.steps.append((source, read, test, expected))
        self.values.append(read(self.values[source]) if value is MISSING else value)
        return len(self.values) - 1

    def _constant(self, value: Any) -> int:
        """The place of something that the guards so far have fixed."""
        return self._step(0, lambda _: value, IS, value)

    def _read(self, source: int, read: Callable[[Any], Any], name: str = "", within: Any = None) -> None:
        """Guard a value, and go on from it. `within` has the ids of the containers around a part of the arguments."""
        value = read(self.values[source])
        kind = type(value)
        if name:
            self.read.add(name)
            self.has_data |= not (value is MISSING or callable(value) or kind is types.ModuleType)
        if within is not None and kind in objects.NUMBERS:
            self.numbers.append(self._step(source, read, TYPE, kind, value))
        elif objects.is_atom(value) or value is MISSING:
            self._step(source, read, SAME, value, value)
        elif kind is tuple:
            self._items(self._step(source, read, LENGTH, len(value), value), within)
        elif id(value) in self.places:
            self._step(source, read, ALIAS, self.places[id(value)], value)
            if id(value) in self.arguments and (within is None or id(value) in within):
                self._share(value)
        elif issubclass(kind, objects.VALUES):
            self._step(source, read, EQUAL, value, value)
        else:
            is_fixed = objects.is_fixed(value)
            place = self._step(source, read, IS if is_fixed else TYPE, value if is_fixed else kind, value)
            self.places[id(value)] = place
            self.guards.distinct += [place] * (not is_fixed)
            if within is None or is_fixed or not self._argument(place, value, within):
                self._later(self._visit, place, value)

    def _share(self, value: Any) -> None:
        if id(value) not in self.shared and (id(value) in self.arguments or type(value) is tuple):
            self.shared.update([id(value)] * (type(value) not in (Tensor, tuple)))
            for item in (trees.parts_of(value) or {}).values():
                self._share(item)

    def _argument(self, place: int, value: Any, within: tuple[int, ...]) -> bool:
        """Take an array, or a container whose arrays become tensors. False for anything else."""
        if not trees.is_container(value):
            if type(value) is not Tensor and not (objects.is_array(value) or objects.tensor_of(value) is not None):
                return False
            self.arguments.add(id(value))
            self.has_foreign_arguments |= type(value) is not Tensor
            self._array(place, value)
            return True
        if len(within) >= _DEEPEST_ARGUMENT:
            return False
        self.arguments.add(id(value))
        self._object(place, value, (*within, id(value)))
        return True

    def _items(self, place: int, within: Any) -> None:
        items = self.values[place]
        if len(items) > (self._most_items if within is None else MOST_ITEMS):
            kinds = set(map(type, items))
            if within is None or not any(map(objects.is_foreign_array_type, kinds)):
                return self._at_least(Level.EFFECTS if kinds <= objects.ATOMS | {Tensor} else Level.OPEN)
        for at in range(len(items)):
            if within is None and type(items[at]) is tuple:  # Not at once, since they may nest to any depth.
                self._later(self._read, place, operator.itemgetter(at))
            else:
                self._read(place, operator.itemgetter(at), within=within)

    def _want(self, names: Iterable[str]) -> None:
        for name in sorted(set(names) - self._names):
            self._names.add(name)
            if name == "__class__":
                self._later(self._want, objects.CONSTRUCTORS)
            for source, read in self._unnamed.pop(name, ()):
                self._later(self._read, source, read, name)
            for source, module in self._libraries:
                self._member(source, module, name)

    def _attribute(self, source: int, read: Callable[[Any], Any], name: str, is_wanted: bool = False) -> None:
        if is_wanted or name in self._names:
            self._later(self._read, source, read, name)
        else:
            self._unnamed[name].append((source, read))

    def _namespace(self, place: int, is_wanted: Callable[[str, Any], bool] | None = None) -> None:
        """Take the dict of an object's attributes."""
        items = list(self.values[place].items())
        self._step(place, tuple, EQUAL, tuple(name for name, _ in items))
        for name, value in items:
            if type(name) is str:
                self._attribute(place, objects.item(name), name, is_wanted is not None and is_wanted(name, value))

    def _visit(self, place: int, value: Any) -> None:
        kind, self._visiting = type(value), value
        if kind is types.FunctionType:
            self._function(place, value)
        elif kind is types.CellType:
            self._read(place, objects.contents)
        elif kind in objects.PARTS:
            self._want(objects.CONSTRUCTORS if kind is classmethod else ())
            for name in objects.PARTS[kind]:
                self._read(place, operator.attrgetter(name))
        elif kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
            self._builtin(place, value)
        elif issubclass(kind, types.ModuleType):
            self._module(value)
        elif issubclass(kind, type):
            self._class(value, is_called=True)
        elif issubclass(kind, objects.FIXED) or objects.is_torch_value(kind):
            self._want([value.__name__] if issubclass(kind, objects.DESCRIPTORS) else ())
            self._at_least(effects.of_name("numpy", value.__name__) if kind is type(np.sum) else Level.PURE)
        elif objects.is_array(value):
            self._array(place, value)
        elif objects.is_ours(kind):
            self._own_object(place, value)
        else:
            self._object(place, value, None)

    def _array(self, place: int, array: Any) -> None:
        tensor = self.arrays[place] = objects.tensor_of(array)
        if objects.is_torch_tensor(array):
            self.meets_torch = True
            if id(array) not in self.arguments:
                self._namespace(self._step(place, vars, TYPE, dict))
        elif isinstance(array, np.ndarray) and array.dtype.hasobject:
            self._at_least(Level.OPEN)
        elif not isinstance(array, Tensor) and type(array) is not np.ndarray:  # It may have more than elements.
            self._at_least(Level.OPEN if tensor is None or id(array) not in self.arguments else Level.PURE)
        self._at_least(Level.EFFECTS if tensor is None or tensor._parts else Level.PURE)

    def _own_object(self, place: int, value: Any) -> None:
        """A kernel has guards of its own, and a graph is seen through."""
        if isinstance(value, tuple):
            self._contents(place, value, tuple, None)
        elif not isinstance(value, objects.HANDLES):
            parts = objects.OWN_PARTS.get(type(value).__name__)
            self._read(place, operator.attrgetter(*parts)) if parts else self._at_least(Level.EFFECTS)

    def _function(self, place: int, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__")
        if objects.is_ours(function):
            self._at_least(effects.of_name(module, function.__name__))
            if "reference" in vars(function):  # An op, whose body may be called by that name.
                self._attribute(place, operator.attrgetter("reference"), "reference")
            else:
                for wrapped in objects.wrapped_by(function):
                    self._read(0, lambda _, wrapped=wrapped: wrapped)  # type: ignore[misc]
            return
        code = function.__code__
        bare = code, None, None, None, dict[str, Any]()
        has_parts = _FUNCTION_PARTS(function) != bare
        if not has_parts:  # As most have none, that is one step.
            self._step(place, _FUNCTION_PARTS, EQUAL, bare)
        else:
            self._step(place, operator.attrgetter("__code__"), IS, code)
        if function.__closure__:
            closure = self._step(place, operator.attrgetter("__closure__"), LENGTH, len(code.co_freevars))
            for at, name in enumerate(code.co_freevars):
                if name != "__class__":  # That is for `super()`, and is among the object's classes.
                    self._read(closure, operator.itemgetter(at), name)
        if libraries.is_foreign(function):
            makes_objects = module == "dataclasses" and "replace" in function.__name__
            self._want([function.__name__, *objects.CONSTRUCTORS * makes_objects])
            return self._at_least(effects.of_definition(module, code.co_name))
        if has_parts:
            self._read(place, operator.attrgetter("__defaults__"))
            self._read(place, objects.keyword_defaults)
            self._namespace(self._step(place, vars, TYPE, dict))
        facts = facts_of(code)
        namespace = self._step(place, operator.attrgetter("__globals__"), IS, function.__globals__)
        self.assigned |= facts.assigned
        self.writes_items |= facts.writes_items
        self._is_reserved &= not (facts.assigns_outside or facts.catches)
        is_reflective = not facts.attributes.isdisjoint(effects.REFLECTIVE) and not is_generated(function)
        self._at_least(Level.OPEN if is_reflective else Level.PURE)
        self._want(facts.attributes)
        for name in facts.globals:
            if self._first_time(id(function.__globals__), name):
                self._read(namespace, objects.item(name), name)
                if name not in function.__globals__ and name in vars(builtins):
                    self._builtin_name(vars(builtins)[name])
        for name in facts.imports:
            self._import(name, function.__globals__.get("__package__"))

    def _builtin_name(self, value: Any) -> None:
        """The built-ins are taken to stay as they are, which keeps the guards few."""
        self._visiting = value
        if isinstance(value, type):
            self._class(value, is_called=True)
        elif type(value) is types.BuiltinFunctionType:
            self._at_least(effects.of_definition(value.__module__, value.__name__))
        else:
            self._read(0, lambda _: value)

    def _import(self, name: str, package: str | None) -> None:
        name = importlib.util.resolve_name(name, package) if package else name
        self._at_least(Level.PURE if name in sys.modules else Level.EAGER)  # The next call can look into it.
        for module in (name, name.partition(".")[0]):
            self._read(0, lambda _, module=module: sys.modules.get(module))  # type: ignore[misc]

    def _builtin(self, place: int, function: Any) -> None:
        self._want([function.__name__])
        if objects.is_bound(function):
            self._step(place, operator.attrgetter("__name__"), SAME, function.__name__)
            self._read(place, operator.attrgetter("__self__"))
        elif not objects.is_launch(function):
            module = function.__module__ or getattr(function.__self__, "__module__", None)
            self.meets_torch |= (module or "").startswith("torch")
            self._at_least(effects.of_definition(module, function.__name__))

    def _module(self, module: types.ModuleType) -> None:
        name = module.__name__
        is_ours, level = name.partition(".")[0] == "gridwork", effects.of_module(name)
        self.meets_torch |= name.startswith("torch")
        if not is_ours and not libraries.is_foreign_module(name):
            self._namespace(self._constant(vars(module)), lambda name, _: name == "__getattr__")
        elif is_ours or level is Level.PURE or name == "torch":
            self._libraries.append(library := (0 if is_ours else self._constant(vars(module)), name))
            for member in sorted(self._names):
                self._member(*library, member)
        else:
            self._at_least(level)

    def _member(self, source: int, module: str, name: str) -> None:
        """Take a library's member. Those of gridwork's modules need no guard, and have 0 for their source."""
        self._visiting = sys.modules.get(module)
        self._at_least(effects.of_name(module, name))
        if source and name in self.values[source] and not name.startswith("__"):
            self._later(self._read, source, objects.item(name))

    def _class(self, kind: type, is_called: bool) -> None:
        """Take a class, or only what its objects use of it."""
        if objects.is_ours(kind) or not self._first_time(kind, is_called):
            return
        if libraries.is_foreign(kind) or objects.is_compiled(kind):
            if kind is type and is_called:  # Then it may give any object's class.
                self._is_reserved = False
                self._want(objects.CONSTRUCTORS)
            level = effects.of_definition(kind.__module__, kind.__name__) if is_called else effects.of_instances(kind)
            return self._at_least(Level.PURE if issubclass(kind, BaseException) and not is_called else level)
        if self._first_time(kind):
            self._want([*getattr(kind, "__dataclass_fields__", ()), *vars(kind).get("__match_args__", ())])
            self._namespace(self._constant(namespace_of(kind)), objects.is_special_method)
            self._class(type(kind), is_called=False)
        if is_called:
            for name in vars(kind).keys() & objects.CONSTRUCTORS:
                self._read(self._constant(namespace_of(kind)), objects.item(name), name)
        for base in kind.__bases__:
            self._class(base, is_called and not libraries.is_foreign(base))

    def _object(self, place: int, value: Any, within: Any) -> None:
        kind, torch = type(value), sys.modules.get("torch")
        self._class(kind, is_called=False)
        if isinstance(value, BaseException):
            self._at_least(Level.OPEN)
        elif isinstance(value, enum.Enum):
            self._want(["_value_"])
        elif torch and isinstance(value, torch.nn.Module):
            self._torch_module(kind)
        elif (libraries.is_foreign(kind) or objects.is_compiled(kind)) and effects.of_instances(kind) > Level.PURE:
            return
        if base := next((base for base in effects.CONTAINERS if issubclass(kind, base)), None):
            self._contents(place, value, base, within)
        elif within is not None:  # A dataclass among the arguments. A kernel that is given it reads all of it.
            self.read.update(self.values[self._step(place, objects.names_in, EQUAL, objects.names_in(value))])
            return self._read(place, objects.values_in, within=within)
        if kind.__dictoffset__:
            # Their `==` and `repr` read every attribute, and so may a kernel.
            is_record = isinstance(value, effects.NAMESPACES) or dataclasses.is_dataclass(kind)
            self._namespace(self._step(place, objects.own_dict, TYPE, dict), lambda *_: is_record)
        for name, slot in trees.slots_of(kind).items():
            self._attribute(place, functools.partial(objects.slot, slot), name)

    def _contents(self, place: int, value: Any, base: Any, within: Any) -> None:
        self.has_containers |= within is None and base not in (tuple, frozenset)
        if base.__len__(value) > _MOST_ITEMS_SCANNED:
            return self._at_least(Level.OPEN)
        if isinstance(value, collections.defaultdict):
            self._read(place, operator.attrgetter("default_factory"))
        if isinstance(value, collections.deque):
            self._read(place, operator.attrgetter("maxlen"))
        is_mapping = hasattr(base, "values")
        for view, inside in [(base.keys, None), (base.values, within)] if is_mapping else [(base.__iter__, within)]:
            items = tuple(view(value))
            self.keys.update(map(id, items) if base in (set, frozenset) or view.__name__ == "keys" else ())
            self._items(self._step(place, functools.partial(objects.as_tuple, view), LENGTH, len(items), items), inside)

    def _torch_module(self, kind: type) -> None:
        self.meets_torch = True
        self._want(effects.MODULE_STATE)
        if self._first_time("torch.nn"):
            home = sys.modules["torch.nn.modules.module"]
            self._read(0, lambda _: (home._global_forward_hooks, home._global_forward_pre_hooks))
        for base in kind.__mro__:
            if base.__module__.startswith("torch.") and self._first_time(base, "methods"):
                self._torch_methods.update(name for name, member in vars(base).items() if callable(member))
