"""Repeats a pure call without its Python: checks the guards, runs the plan, and makes the result again."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gridwork.core.caches import Cache
from gridwork.core.errors import LaunchError
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.guards import same
from gridwork.graphs import replaying, results, tracing
from gridwork.graphs.compiled import Compilations, Compiled, structure_of
from gridwork.graphs.lazy import LazyRecorder
from gridwork.graphs.nodes import regions_of
from gridwork.graphs.numbers import Tape, example_of, settled, value_of
from gridwork.graphs.reach.objects import tensor_of
from gridwork.graphs.reach.walk import Reach
from gridwork.graphs.recorder import CannotRecord, is_plain
from gridwork.graphs.results import Template
from gridwork.jit.launch import placement
from gridwork.jit.launch.plans import Plans
from gridwork.jit.launch.tables import OUT
from gridwork.lang.tensors.access import WIDEST
from gridwork.ops.dispatch import choice
from gridwork.runtime import recording
from gridwork.runtime.storage import DeviceStorage, address_of
from gridwork.runtime.torch_storage import TorchStorage

MISSED: Any = object()
_MOST_KINDS, _MOST_PATHS, _MOST_REPLAYS, _MOST_TRIES = 64, 16, 256, 8


class Path(NamedTuple):
    """One way through the function, for one kind of arrays, and for the numbers that suit its tape."""

    tape: Tape
    compiled: Compiled
    structure: Any
    numbers: list[Any]  # The plan's, each a literal or one of the tape's.
    origins: list[int]  # The place of each of the plan's leaves among the guards' values.
    guards: list[Any]  # On what kernels read.
    template: Template
    returned: list[Any]  # The numbers in the result.


def path_of(recorder: LazyRecorder, reach: Reach, result: Any) -> Path | None:
    """The one that a finished call took, for just its numbers."""
    segment = recorder.last
    found = segment and results.template_of(result, segment.outputs, recorder, reach, lambda item: item)
    if not segment or not found:
        return None
    tape = Tape([reach.values[place] for place in reach.numbers])
    for number in tape.inputs:
        settled(number)
    guards = list({id(guard): guard for guard in (*segment.guards, *segment.compiled.guards)}.values())
    return Path(tape, segment.compiled, segment.key, segment.numbers, segment.origins, guards, *found)


def for_any_numbers(path: Path, function: Callable[..., Any], reach: Reach, parameters: Sequence[str]) -> Path | None:
    """Record a quiet call again, with stand-ins for its numbers. That serves only if it goes as the real one did."""
    with contextlib.suppress(CannotRecord, Exception):
        tape, recorder, conversion, result = tracing.with_stand_ins(function, reach, parameters)
        memories = results.in_order(recorder.live_memories(), result, reach)
        recorder.graph.outputs = [memory.node for memory in memories]
        made = [(memory, memory.node.dtype, memory.node._layout) for memory in memories]
        original = (lambda item: item) if reach.has_foreign_arguments else conversion.original
        found = results.template_of(result, made, recorder, reach, original)
        structure, given = structure_of(recorder.graph)
        if found and (found[0], structure, recorder.origins) == (path.template, path.structure, path.origins):
            examples = tuple(map(example_of, [*given, *found[1]]))
            if same(examples, (*path.numbers, *path.returned)) and conversion.are_copies_unchanged():
                return path._replace(tape=tape, numbers=given, returned=found[1])
    return None


def kinds_of(tensors: Sequence[Any]) -> Any:
    """All that a function can learn of these tensors, but their elements. None if one cannot be a leaf."""
    if not all(map(is_plain, tensors)):
        return None
    key, addresses = list[Any](), list(map(address_of, tensors))
    for tensor, address, first in zip(tensors, addresses, regions_of(tensors), strict=True):
        memory, layout = tensor._storage, tensor.layout
        key += tensor.dtype, layout.shape, layout.strides, memory.queue, memory.on_host, memory.writable, memory.checked
        key += memory.is_loan, memory.address % WIDEST, address % WIDEST, first, address - addresses[first]
    return tuple(key)


def setting_now() -> Any:
    """What decides a call's work, besides the function and its arguments."""
    return choice.state(), placement.ambient_key()


def _getter(indices: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """A function that picks those items of a list."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class _Ready:
    """A path whose arrays are known to suit it. It remembers what the last call's numbers came to."""

    def __init__(self, path: Path, numbers: list[int]) -> None:
        self._path, self._numbers, self._leaves_in = path, numbers, _getter(path.origins)
        self._is_first_output = path.template.tree is None and path.template.parts == [(results.OUTPUT, 0, None)]
        self._last: tuple[Any, ...] | None = None

    def run(self, values: list[Any]) -> Any:
        path, last = self._path, self._last
        if last is None or self._numbers:
            given = [values[at] for at in self._numbers]
            if last is None or not all(map(operator.is_, given, last[0])):
                found = path.tape.run(given)
                if found is None or (bound := path.compiled.bind([value_of(x, found) for x in path.numbers])) is None:
                    return MISSED
                last = self._last = (
                    given,
                    path.compiled.other_arguments(bound),
                    [value_of(x, found) for x in path.returned],
                )
        for guard in path.guards:
            if not guard.holds():
                return MISSED
        outputs = path.compiled.launches.call(*self._leaves_in(values), *last[1])
        return outputs[0] if self._is_first_output else path.template.fill(outputs, values, last[2])


class Shortcut:
    """For the calls that pass one set of guards."""

    def __init__(self, reach: Reach) -> None:
        self.guards, self._arrays, self._numbers = reach.guards, list(reach.arrays), reach.numbers
        self._both = [*self._arrays, *self._numbers]
        self._paths = Cache(_MOST_KINDS)
        self._replays = Cache(_MOST_REPLAYS)  # By the exact arrays and numbers.
        self._arrays_in = _getter(self._arrays)
        self._keys = Plans(tuple, [OUT] * len(self._arrays), is_for_one_queue=True)  # Of `_Ready` or `Repeat`.
        self._tries = 0  # To make a path for any numbers, since one was last taken.

    def add(self, key: Any, path: Path, for_any_numbers: Callable[[], Path | None] | None) -> None:
        """If a path for these arrays did not suit the call, then its numbers change."""
        if for_any_numbers and key in self._paths and self._tries < _MOST_TRIES:
            self._tries += 1
            path = for_any_numbers() or path
        self._paths.put(key, [path, *self._paths.get(key, ())][:_MOST_PATHS])

    def add_repeat(self, repeat: Any, values: list[Any]) -> None:
        self._keys.go_native()
        if (key := self._key(values)) is not None:
            self._keys.plans.put(key, [repeat, *self._keys.plans.get(key, ())][:_MOST_PATHS])

    def _key(self, values: list[Any]) -> Any:
        key, queues = self._keys.key(*self._arrays_in(values)), placement.current.queues
        return (key, queues[-1]) if key is not None and queues else key

    def run(self, values: list[Any], compilations: Compilations) -> Any:
        """The result, or `MISSED`. `values` are those that the guards found."""
        known, key = self._keys.plans, self._key(values)
        for ready in known.get(key, ()):
            if (result := ready.run(values)) is not MISSED:
                self._tries = 0
                return result
        return self._search(values, compilations, known, key)

    def _search(self, values: list[Any], compilations: Compilations, known: Cache, key: Any) -> Any:
        setting = setting_now()
        may_replay = compilations.replayers and not recording.journal()
        exact = replaying.exactly(map(values.__getitem__, self._both)) if may_replay else None
        if exact is not None and (found := self._replays.get((setting, exact))):
            path, replay, returned = found
            leaves, replayer = list(map(values.__getitem__, path.origins)), compilations.replayers.get(path.compiled)
            if replayer and _may_run(path, leaves) and (outputs := replayer.replay(replay, leaves)) is not None:
                return path.template.fill(outputs, values, returned)
        tensors = {place: tensor_of(values[place]) for place in self._arrays}
        given = [values[place] for place in self._numbers]
        for path in self._paths.get((setting, kinds_of(list(tensors.values()))), ()):
            if (numbers := path.tape.run(given)) is None:
                continue
            bound, leaves = (
                path.compiled.bind([value_of(x, numbers) for x in path.numbers]),
                [tensors[x] for x in path.origins],
            )
            if bound is not None and _may_run(path, leaves):
                outputs, replay = compilations.run(path.compiled, leaves, bound)
                returned = [value_of(x, numbers) for x in path.returned]
                if replay is not None and exact is not None:
                    self._replays.put((setting, exact), (path, replay, returned))
                if key is not None and path.compiled.is_own_work and not path.compiled.queue_to_replay_on:
                    known.put(key, [_Ready(path, self._numbers), *known.get(key, ())][:_MOST_PATHS])
                self._tries = 0
                return path.template.fill(outputs, values, returned)
        return MISSED


def _may_run(path: Path, leaves: list[Any]) -> bool:
    """If so, PyTorch has been told of the writes. If it refuses, the function is run, to raise that at its own line."""
    for guard in path.guards:
        if not guard.holds():
            return False
    try:
        for place, leaf in enumerate(leaves):
            if type(leaf) is Tensor:
                if type(leaf._storage) is not DeviceStorage:
                    leaf._storage.access(writes=place in path.compiled.written)
            elif place in path.compiled.written or leaf.requires_grad or _is_differentiating_forwards():
                TorchStorage(leaf, 0).access(writes=place in path.compiled.written)
    except LaunchError:
        return False
    return True


def _is_differentiating_forwards() -> bool:
    return sys.modules["torch"].autograd.forward_ad._current_level >= 0
