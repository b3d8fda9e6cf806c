"""A launch while a gradient is being taken. Its reverse launches its backward kernel, on the arguments as they were."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import f32, i64
from gridwork.core.errors import CompileError, Error, LaunchError
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.gradients import saving
from gridwork.gradients.backward import MEASURED_LOOPS, Call, at_addresses
from gridwork.gradients.numbers import Number
from gridwork.gradients.shadows import Shadows, overlaps_itself
from gridwork.gradients.tape import Tape, has_floats
from gridwork.host.context import context_of
from gridwork.jit.arguments import Arguments
from gridwork.jit.compiler import Specialization
from gridwork.jit.launch import placement
from gridwork.jit.launch.python import launch_of, run_ready, target_of
from gridwork.jit.requests import launch_meets
from gridwork.lib.autodiff.atomic_log import size_of_log
from gridwork.lib.autodiff.kernels import Extras, Recipe
from gridwork.ops.builtin.copy import transfers
from gridwork.runtime.device import Queue, Triple
from gridwork.runtime.storage import DeviceStorage

_FAR_APART = 1 << 44
_NO_COUNTS = (0,) * MEASURED_LOOPS


def launch(tape: Tape, kernel: Any, sizes: Any, args: Any, kwargs: Any) -> None:
    grid, block, named = kernel._check_sizes(sizes)
    arguments, keywords = kernel._take(args, kwargs)
    queue = placement.choose_queue(named, arguments)
    if grid is not None and 0 in grid:
        return
    variant, ready = kernel._prepare(queue, arguments, keywords, grid, block)
    plan, tensors = variant._plan, {place: tensor for place, (_, tensor) in arguments.tensors.items()}
    written = {place: tensors[place] for place in sorted(plan.written | plan.exposed)}
    numbers = {place: number for place, (number, _) in arguments.variables.items() if isinstance(number, Number)}
    scalars = [value for place, value in enumerate(arguments.values) if place not in tensors]
    used, step = [*tensors.values(), *numbers.values()], None
    what = variant.ir, grid, block, repr(scalars)
    tape.begin(what, used, list(written.values()))
    if any(map(tape.is_active, used)) and any(map(has_floats, written.values())):
        call = Call(kernel, arguments, keywords, target_of(queue.device.kind, queue.device.arch), block)
        step = _Step(tape, call, queue, ready[1], tensors, written, numbers, (variant, what))
        if grid is None and (blocks := step.resident_grid()) < ready[1]:
            step.grid, ready = blocks, launch_of(variant, queue, arguments.values, blocks, block)
        for place in step.used.intersection(written):
            tape.activate(tensors[place], f"`{arguments.tensors[place][0]}`")
        tape.add(step.reverse)
    for tensor in written.values():
        tape.before_write(tensor)
    if step is not None and step.needs_log:
        step.run_with_log(arguments, list(written.values()))
    else:
        run_ready(queue, variant, arguments, ready)


class _Step:
    """The backward kernel is compiled before the forward one runs, since it shows what has to be kept."""

    def __init__(
        self,
        tape: Tape,
        call: Call,
        queue: Queue,
        grid: Triple,
        tensors: dict[int, Tensor],
        written: dict[int, Tensor],
        numbers: dict[int, Number],
        forward: Any,
    ) -> None:
        """`forward` is equal for launches that differ only in their tensors' addresses."""
        self.call, self.queue, self.grid = call, queue, grid
        groups = sorted(tuple(sorted(group)) for group in placement.overlapping_groups(tensors))
        inputs = [place for place, tensor in tensors.items() if tape.is_active(tensor)]
        outputs = [place for group in groups if not written.keys().isdisjoint(group) for place in group]
        self.views = {
            x: tape.view_or_stand_in(tensors[x]) for x in sorted({*inputs, *outputs}) if has_floats(tensors[x])
        }
        self.words = {place: view.words for place, view in self.views.items()}
        self.origins = [(x.start - x.span[0]) * x.buffer.scale // f32.itemsize or None for x in self.views.values()]
        self.written = [self.views[place] for place in written if place in self.views]
        self.numbers = {place: tape.view(number) for place, number in numbers.items()}
        self.recipe = Recipe(
            getattr(call.kernel, "_function", None),
            tuple(inputs),
            tuple((place, view.buffer.scale) for place, view in self.views.items()),
            tuple(place + part for place, x in numbers.items() for part in range(1 + x.dtype.is_complex)),
            tuple(group for group in groups if len(group) > 1),
            tuple(axis for axis in (1, 2) if grid[axis] == 1),
            tuple(place for place, tensor in tensors.items() if overlaps_itself(saving.strided(tensor).layout)),
            tuple(place for place in tensors if place not in outputs),
        )
        self.used = set(self.views)  # The places of the tensors whose shadows are used.
        self.variant: Specialization | None = None
        self.problem: Error | None = None  # It is raised only if a gradient turns out to come this way.
        self.is_measured = self.needs_log = False
        self.log: Tensor | None = None
        self._compile(tensors, tape.derived.setdefault(forward, {}))
        needed = self.variant._plan.read | self.variant._plan.written if self.variant else frozenset[int]()
        self.saved = {x: tape.save(*(tensors[place] for place in x)) for x in groups if not needed.isdisjoint(x)}
        self.others = {place: tensors[place] for group in groups if group not in self.saved for place in group}

    def _compile(self, tensors: dict[int, Tensor], earlier: dict[Any, Any]) -> None:
        """A simulation makes the same launches again and again, so `earlier` has what was found for those."""
        if self.recipe.function is None:
            problem = (
                f"`{self.call.kernel.__name__}` comes from a package, which has no source to derive a gradient from"
            )
            self.problem = LaunchError(f"{problem}. Launch it in a function with `gw.with_gradient`.")
            return
        buffers = list(dict.fromkeys(view.buffer for view in self.views.values()))
        spans = [(buffers.index(x.buffer), self.words[at].start, self.words[at].stop) for at, x in self.views.items()]
        key = self.recipe[1:], self.grid, *spans, *self.origins
        if key not in earlier or not all(guard.holds() for guard in earlier[key][0]._guards):
            # Shadows with no memory, which lie as the real ones will.
            shadows = [self._nowhere(number, stop, f32)[start:] for number, start, stop in spans]
            arguments = self.call.joined(tensors, self._extras(shadows, self._nowhere(-1, MEASURED_LOOPS, i64)))
            try:
                variant = self.call.find(arguments, self.grid)
            except CompileError as error:
                self.problem = error.with_traceback(None)
                return
            touched = variant._plan.read | variant._plan.written
            earlier[key] = variant, arguments.values, {x: x in touched for x in arguments.tensors if x not in tensors}
        self.variant, self._values, self._extra_places = earlier[key]
        *uses, _, self.is_measured, self.needs_log = self._extra_places.values()
        self.used = {place for place, is_used in zip(self.views, uses, strict=True) if is_used}

    def _nowhere(self, number: int, size: int, dtype: Any) -> Tensor:
        memory = DeviceStorage((number + 2) * _FAR_APART, None, self.queue, False)
        return Tensor._make(memory, dtype, Layout._trusted((size,), (1,)))

    def _extras(self, shadows: list[Tensor], spare: Tensor) -> Extras:
        """`spare` stands for whatever is not used."""
        pairs, log = tuple(zip(shadows, self.origins, strict=True)), spare if self.log is None else self.log
        return Extras(self.recipe, pairs, spare.view(self.call.float), False, _NO_COUNTS, spare, log)

    def resident_grid(self) -> Triple:
        """The most blocks that both kernels can run at once, if they must."""
        if self.variant is None or not self.variant._plan.needs_residency:
            return self.grid
        return launch_of(self.variant, self.queue, self._values, None, self.call.block)[1]

    def run_with_log(self, given: Arguments, written: list[Tensor]) -> None:
        """The forward launch. It is undone and made again until its log has had enough room."""
        ctx, threads = context_of(self.queue), Layout.row_major(*self.grid, *self.call.block).size
        tensors = {place: tensor for place, (_, tensor) in given.tensors.items()}
        before = [(span := saving.bytes_under([tensor]), saving.copy_of(span)) for tensor in written]
        room = max(threads, *(len(tensor) for tensor in tensors.values() if tensor.ndim), 0)
        while True:
            self.log = log = ctx.zeros(size_of_log(threads, room), i64)
            recipe = Recipe(self.recipe.function, (), (), (), (), (), only_logs=True)
            arguments = self.call.joined(tensors, Extras(recipe, (), None, False, (), None, log))
            arguments.tensors, arguments.copies = arguments.tensors | given.tensors, given.copies
            self._launch(self.call.find(arguments, self.grid), arguments)
            if (count := int(log[0])) <= room:
                return
            room = count + count // 4
            for span, contents in before:
                transfers.copy(span, contents)

    def reverse(self, shadows: Shadows) -> None:
        if not self.used or not any(view in shadows for view in self.written):
            return
        if self.problem is not None:
            raise self.problem
        ctx = context_of(self.queue)
        spare = (ctx.zeros if self.is_measured else ctx.empty)(MEASURED_LOOPS, i64)

        def unused(words: slice) -> Tensor:
            """The interpreter makes even the loads that nothing needs."""
            return ctx.zeros(words.stop, f32)[words] if self.call.target.interpreted else spare.view(f32)

        given = [
            shadows.whole(x.buffer)[self.words[at]] if at in self.used else unused(self.words[at])
            for at, x in self.views.items()
        ]
        extras = self._extras(given, spare)
        if self.numbers:
            extras = extras._replace(of_numbers=ctx.zeros(len(self.recipe.numbers), self.call.float))
        if self.is_measured:
            self._run(extras._replace(is_counting=True))
            # Floats that are added atomically may make a loop a little longer the second time.
            extras = extras._replace(capacities=tuple(count + count // 8 + 1 for count in spare.numpy().tolist()))
        self._run(extras)
        for place, view in self.numbers.items():
            parts = extras.of_numbers[self.recipe.numbers.index(place) :]
            shadows.add(view, parts[0, ...] + 1j * parts[1, ...] if view.dtype.is_complex else parts[0, ...])

    def _run(self, extras: Extras) -> None:
        variant, tensors = self.variant, dict(self.others)
        assert variant is not None
        for group, saved in self.saved.items():
            is_written = not variant._plan.written.isdisjoint(group)
            tensors.update(zip(group, saved.scratch() if is_written else saved.tensors, strict=True))
        if self.is_measured or self.needs_log or self.numbers:
            arguments = self.call.joined(tensors, extras)
        else:  # All but the addresses are as they were compiled for.
            given = [*(shadow for shadow, _ in extras.shadows), extras.of_numbers, extras.counts, extras.log]
            arguments = at_addresses(self._values, tensors | dict(zip(self._extra_places, given, strict=True)))
        # The variant has the globals that the forward launch saw, even if they have changed since.
        if not launch_meets(variant._plan.limits, variant._plan.guards, arguments.values, self.grid, self.call.block):
            if changed := next((guard.name for guard in variant._guards if not guard.holds()), None):
                raise LaunchError(f"{changed} has changed since `{self.call.kernel.__name__}` ran. Pass it to that.")
            variant = self.call.find(arguments := self.call.joined(tensors, extras), self.grid)
        self._launch(variant, arguments)

    def _launch(self, variant: Specialization, arguments: Arguments) -> None:
        ready = launch_of(variant, self.queue, arguments.values, self.grid, self.call.block)
        run_ready(self.queue, variant, arguments, ready)
