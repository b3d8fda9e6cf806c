"""Repeats a pure call that is not one graph, such as one that takes a gradient, as the launches that it made."""

from __future__ import annotations

from typing import Any

from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.guards import same
from gridwork.frontend.own_attributes import ANY
from gridwork.graphs import results
from gridwork.graphs.reach.walk import Reach
from gridwork.graphs.recorder import Recorder
from gridwork.graphs.results import Template
from gridwork.graphs.shortcuts import MISSED
from gridwork.jit.arguments import Arguments
from gridwork.jit.compiler import Specialization
from gridwork.jit.launch import placement
from gridwork.jit.launch.planner import Planner, Slot
from gridwork.jit.launch.plans import Plans
from gridwork.jit.launch.tables import OUT, Plan
from gridwork.runtime.device import Queue
from gridwork.runtime.storage import address_of

_MOST_BUFFERS = 8192  # A replay keeps three words for each on the stack.


class CallPlanner(Planner):
    """The function reaches its arrays by itself, so they are known by their memory, and not by stand-ins."""

    def __init__(self, recorder: Recorder, reach: Reach) -> None:
        tensors: dict[int, Any] = reach.arrays
        queue = next(filter(None, (tensor._storage.queue for tensor in tensors.values())), None)
        super().__init__(queue or placement.ambient_queue(), len(tensors))
        self._recorder, self._reach = recorder, reach
        self._slots = {place: Slot(self._mark, at, address_of(tensors[place])) for at, place in enumerate(tensors)}
        self._kept += [tensor.dtype for tensor in tensors.values()]
        self.unguarded: set[str] = set()  # The attributes that only kernels name. The walk does not go into those.

    def launch(self, queue: Queue, variant: Specialization, arguments: Arguments, *rest: Any) -> None:
        if own := arguments.own_attributes:
            names = {name for kind, name in own.wanted if kind in own.kinds}
            self.unguarded |= self._reach.unguarded(names - {ANY})
            self.can_repeat &= not (self.unguarded or ANY in names)
        super().launch(queue, variant, arguments, *rest)

    def _slot_of(self, tensor: Tensor) -> Slot | None:
        if (slot := super()._slot_of(tensor)) is not None:
            return slot
        origin = self._recorder.origin_of(tensor)
        return origin and self._slots[origin.place]

    def repeat_of(self, result: Any) -> Repeat | None:
        """For a call that has ended."""
        tensors = results.tensors_in(result, set(self._reach.places))
        new = {id(x._storage): x for x in tensors if not x._parts and self._recorder.origin_of(x) is None}
        made = [Tensor._make(x._storage, x.dtype, x.layout) for x in new.values()]
        described = tuple(map(self.describe_result, made))
        layouts = [(x._storage, x.dtype, x.layout) for x in made]
        found = results.template_of(result, layouts, self._recorder, self._reach, lambda item: item)
        if not (found and self.can_repeat and self.queue and len(self._sizes) <= _MOST_BUFFERS):
            return None
        return Repeat(self.finish(described, True, self.queue), self._reach, *found)


class Repeat:
    """It serves the numbers that it was made with, and arrays of the same kinds."""

    def __init__(self, plan: Plan, reach: Reach, template: Template, returned: list[Any]) -> None:
        self._arrays, self._template, self._returned = list(reach.arrays), template, returned
        self._numbers = [(place, reach.values[place]) for place in reach.numbers]
        self._plans = _OnePlan(tuple, [OUT] * len(self._arrays), is_for_one_queue=True)
        self._plans.go_native()
        self._plans.plans.put(self._plans.key(*map(reach.values.__getitem__, self._arrays)), plan)

    def run(self, values: list[Any]) -> Any:
        for place, number in self._numbers:
            if not same(values[place], number):
                return MISSED
        outputs = self._plans.call(*map(values.__getitem__, self._arrays))
        return MISSED if outputs is MISSED else self._template.fill(outputs, values, self._returned)


class _OnePlan(Plans):
    __slots__ = ()

    def miss(self, *_: Any) -> Any:
        return MISSED
