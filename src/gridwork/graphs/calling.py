"""What `gw.graph` gives: finds or makes the plan for a call, and runs or replays it."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gridwork.core import settings
from gridwork.core.errors import CompileError, Error, LaunchError, also_builtin
from gridwork.core.tensor import Tensor
from gridwork.graphs import replaying, tracing, transforms, trees
from gridwork.graphs.nodes import Node, written_by
from gridwork.graphs.recorder import Recorder
from gridwork.graphs.running import Schedule
from gridwork.graphs.structure import Graph, fault_in
from gridwork.jit import placement
from gridwork.lang.tensor_access import WIDEST
from gridwork.ops.dispatch import choice
from gridwork.runtime import arrays, recording
from gridwork.runtime.memory import address_of

_MOST_PLANS, _MOST_REPLAYERS, _MOST_CALLS_REMEMBERED = 64, 4, 256
_NUMBERS = (int, float, complex, np.number)


class _Plan:
    """For one set of shapes, strides and types."""

    def __init__(self, trace: tracing.Trace, graph: Graph, leaves: Sequence[Any]) -> None:
        self.schedule, self.results = Schedule(graph), trace.results
        self._settled = {place: repr(leaves[place]) for place in trace.settled}
        self._regions = self._regions_of(leaves) if any(map(written_by, graph.nodes)) else None

    def _regions_of(self, leaves: Sequence[Any]) -> list[int]:
        return tracing.regions_of([tensor for _, tensor in tracing.outside_arrays(self.schedule.graph, leaves)])

    def admits(self, leaves: Sequence[Any]) -> bool:
        if any(repr(leaves[place]) != text for place, text in self._settled.items()):
            return False
        return self._regions is None or self._regions == self._regions_of(leaves)


class _Call:
    """Stands for one set of exact arguments, whose own key is slow to hash."""

    def __init__(self, plan: _Plan) -> None:
        self.plan = plan


def _as_leaf(value: Any, name: str) -> Any:
    if isinstance(value, _NUMBERS) and type(value).__module__ in ("builtins", "numpy") and type(value) is not bool:
        return value
    try:
        tensor = None if isinstance(value, np.generic | bytes) else arrays.as_tensor(value)
    except LaunchError as problem:
        raise LaunchError(f"The argument `{name}` cannot be used: {problem}.") from None
    if tensor is not None and tensor._parts:
        raise LaunchError(f"The argument `{name}` has a nested or swizzled layout, which a graph cannot take. Copy it.")
    return tensor


def _kind_of(leaf: Any) -> Any:
    if type(leaf) is not Tensor:
        return type(leaf)
    memory, layout = leaf._memory, leaf.layout
    return (
        leaf.dtype,
        layout.shape,
        layout.strides,
        memory.queue,
        memory.on_host,
        memory.writable,
        address_of(leaf) % WIDEST,
    )


def _exactly(values: Sequence[Any]) -> Any:
    """A key that is equal only for the very same elements and numbers; or None, where that is slow to find."""
    key, torch, device = list[Any](), sys.modules.get("torch"), None
    for value in values:
        kind = type(value)
        if kind is Tensor:
            memory, layout = value._memory, value.layout
            key += memory.address, value._offset, value.dtype, layout.shape, layout.strides, memory.queue
            key += memory.writable, memory.freed_in_order
        elif kind is int or kind is float or isinstance(value, _NUMBERS):
            key += kind, value or repr(value)  # Which tells 0.0 from -0.0.
        elif torch and (kind is torch.Tensor or kind is torch.nn.Parameter):
            dtype, device = value.dtype, value.get_device()
            if device < 0 or value.is_neg() or (dtype.is_complex and value.is_conj()):
                return None
            try:
                key += value.data_ptr(), dtype, value.shape, value.stride()
            except RuntimeError:  # It is sparse, say.
                return None
        else:
            return None
    # On another stream, each tensor must be told that it is in use there.
    return None if torch and device is not None and torch._C._cuda_getCurrentRawStream(device) else tuple(key)


class GraphFunction:
    """Called as the function is. Arrays come back as `Tensor`s."""

    __module__ = "gridwork"

    def __init__(self, function: Callable[..., Any], own: Sequence[Callable[[Graph], Graph]]) -> None:
        if not callable(function) or not isinstance(own, list | tuple) or not all(map(callable, own)):
            raise also_builtin(TypeError, "`gw.graph` takes a function, and `transforms` is a list of functions.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._transforms = function, tuple(own)
        self._name = getattr(function, "__name__", type(function).__name__)
        self._plans: dict[Any, list[_Plan]] = {}
        self._replayers: dict[_Plan, replaying.Replayer] = {}
        self._calls: dict[Any, _Call] = {}  # By the exact arguments.
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if recording.recorder():
            return self._function(*args, **kwargs)
        setting = choice.state(), placement.ambient_key()
        quick = _exactly(args) if self._replayers and not kwargs else None
        if quick is not None and (call := self._calls.get((setting, quick))):
            plan, replayer = call.plan, self._replayers.get(call.plan)
            if replayer and (outputs := replayer.replay(call, args)) is not None:
                return outputs[0] if plan.results is None else trees.rebuild(plan.results, iter(outputs))
        tree, leaves = self._flatten(args, kwargs)
        plan, outputs = self._plan_for(tree, leaves, setting), None
        if replayer := self._replayer_for(plan, leaves):
            quick = None if kwargs or len(args) != len(leaves) else _exactly(args)
            if call := self._earlier_call((setting, (tree, _exactly(leaves)) if quick is None else quick), plan):
                outputs = replayer.replay(call, leaves)
                outputs = replayer.record_and_replay(call, leaves) if outputs is None else outputs
        return trees.rebuild(plan.results, iter(plan.schedule.run(leaves) if outputs is None else outputs))

    def trace(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The graph for these arguments, after all transforms. Nothing is written to them."""
        return self._trace(*self._flatten(args, kwargs))[1]

    def _flatten(self, args: Any, kwargs: Any) -> tuple[trees.Tree, list[Any]]:
        leaves: list[Any] = []
        return trees.flatten([list(args), kwargs], _as_leaf, leaves), leaves

    def _plan_for(self, tree: trees.Tree, leaves: list[Any], setting: Any) -> _Plan:
        key = tree, setting, *map(_kind_of, leaves)
        with self._lock:
            plan = next((plan for plan in self._plans.get(key, ()) if plan.admits(leaves)), None)
            if plan is None:
                plan = _Plan(*self._trace(tree, leaves), leaves)
                self._plans[key] = [plan, *self._plans.pop(key, ())][:_MOST_PLANS]
                _trim(self._plans, _MOST_PLANS)
        return plan

    def _replayer_for(self, plan: _Plan, leaves: list[Any]) -> replaying.Replayer | None:
        """Each holds memory, so only the latest few are kept."""
        queue = replaying.queue_to_replay_on(plan.schedule, leaves)
        with self._lock:
            if queue and plan not in self._replayers:
                self._replayers[plan] = replaying.Replayer(plan.schedule, queue)
                _trim(self._replayers, _MOST_REPLAYERS)
            return self._replayers.get(plan) if queue else None

    def _earlier_call(self, key: Any, plan: _Plan) -> _Call | None:
        with self._lock:
            if (call := self._calls.get(key)) and call.plan is plan:
                return call
            self._calls[key] = _Call(plan)
            _trim(self._calls, _MOST_CALLS_REMEMBERED)
        return None

    def _trace(self, tree: trees.Tree, leaves: list[Any]) -> tuple[tracing.Trace, Graph]:
        def call(stand_ins: list[Any]) -> Any:
            args, kwargs = trees.rebuild(tree, iter(stand_ins))
            return self._function(*args, **kwargs)

        trace = tracing.trace(self._name, call, leaves, self._names(tree, leaves), Recorder())
        graph = trace.graph
        results = [(item.shape, item.dtype) if type(item) is Node else None for item in graph.outputs]
        for transform in (*self._transforms, *transforms.BUILT_IN):
            graph = _transformed(graph, transform, results)
        settings.log("compile", f"traced {graph}")
        return trace, graph

    def _names(self, tree: trees.Tree, leaves: list[Any]) -> list[str]:
        args, kwargs = trees.rebuild(tree, iter(leaves))
        try:
            parameters = inspect.signature(self._function).parameters.values()
            known = [item.name for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]
        except ValueError:
            known = []
        named = {known[at] if at < len(known) else f"args.{at - len(known)}": value for at, value in enumerate(args)}
        names: list[str] = []
        for name, value in [*named.items(), *kwargs.items()]:
            trees.flatten(value, lambda leaf, label: None if _as_leaf(leaf, label) is None else label, names, name)
        return names

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)

    def __reduce__(self) -> Any:
        found = getattr(sys.modules.get(self.__module__), self._name, None)
        return self._name if found is self else (GraphFunction, (self._function, self._transforms))

    def __repr__(self) -> str:
        return f"<graph of {self._name}>"


def _trim(remembered: dict[Any, Any], most: int) -> None:
    if len(remembered) > most:
        del remembered[next(iter(remembered))]


def _transformed(graph: Graph, transform: Callable[[Graph], Graph], results: list[Any]) -> Graph:
    name, inputs = getattr(transform, "__name__", repr(transform)), list(graph.inputs)
    try:
        changed = transform(graph)
    except Error as error:
        raise CompileError(f"The transform `{name}` failed. {error.message}", error.location) from error
    if not isinstance(changed, Graph):
        raise CompileError(f"The transform `{name}` must return a graph, but gave {type(changed).__name__}.")
    if problem := "its inputs have changed" if changed.inputs != inputs else fault_in(changed, results):
        raise CompileError(f"The transform `{name}` left a graph that is ill-formed: {problem}.")
    return changed
