"""Takes a thread's work while a function is being differentiated. It does each step at once, and notes its reverse."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from gridwork import ops
from gridwork.core.dtypes import DType
from gridwork.core.errors import LaunchError
from gridwork.core.target import AUTO
from gridwork.core.tensor.tensor import Tensor
from gridwork.gradients import launches, rules, saving
from gridwork.gradients.numbers import Number, plain
from gridwork.gradients.shadows import Shadows, View
from gridwork.gradients.tape import Tape, has_floats
from gridwork.host.context import context_of
from gridwork.lib.autodiff.emitting import gradient_type
from gridwork.ops import builtin
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.runtime import arrays, recording
from gridwork.runtime.device import Queue

F = TypeVar("F", bound=Callable[..., Any])
_TAKEN_OUT = (
    "This value carries a gradient, which would be lost outside gridwork. Compute with it as a `Tensor`, by operators, "
    "`gw.ops` or NumPy's ufuncs; or take it out as `gw.stop_gradient(x)`."
)


def _paused(method: F) -> F:
    """The work that it asks for is really done."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        with recording.sent_to(None):
            return method(*args, **kwargs)

    return run  # type: ignore[return-value]


class Recorder:
    """It has the methods of a graph's recorder."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    def flush(self) -> None:
        """Nothing is ever put off."""

    read = flush

    @_paused
    def realise(self, tensor: Tensor) -> Tensor:
        self.tape.begin("read", [tensor])
        if self.tape.is_active(tensor):
            raise LaunchError(_TAKEN_OUT)
        self.tape.before_write(tensor)  # Whoever gets it may write to it.
        return tensor

    lend = realise

    def carries_gradient(self, tensor: Tensor) -> bool:
        return self.tape.is_active(tensor)

    @_paused
    def allocate(self, queue: Queue, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        return self.tape.made(transfers.allocate(queue, dtype, shape))

    @_paused
    def launch(self, kernel: Any, sizes: Any, args: Any, kwargs: Any) -> None:
        launches.launch(self.tape, kernel, sizes, args, kwargs)

    def _result(self, result: Tensor, reverse: Callable[[Shadows, Tensor], None] | None) -> Tensor:
        """Note a new tensor. If it carries a gradient, `reverse` passes that on."""
        self.tape.made(result)
        if reverse is not None and has_floats(result):
            view = self.tape.activate(result)
            self.tape.add(lambda shadows: reverse(shadows, shadows.of(view)) if view in shadows else None)
        return result

    def _delivered(self, result: Tensor, out: Any) -> Any:
        if out is None:
            return result
        self.store(arrays.view_of(out), result)
        return out

    def _strided(self, value: Any) -> Any:
        """A dense copy of a tensor with a nested or swizzled layout, and anything else as it is."""
        if not isinstance(value, Tensor) or not value._parts:
            return value
        self.store(copy := self.allocate(arithmetic.queue_for([value]), value.dtype, value.shape), value)
        return copy

    # Assignments.

    def fill(self, destination: Tensor, value: Any) -> None:
        self.store(destination, value)

    @_paused
    def store(self, destination: Tensor, source: Any) -> None:
        tape = self.tape
        carries = tape.is_active(source) and has_floats(destination)
        is_plain = not any(isinstance(x, Tensor) and (x._parts or x.dtype.kind == "V") for x in (destination, source))
        if (carries or tape.is_active(destination)) and not is_plain:
            self._store_by_kernel(destination, source)
            return
        tape.begin(("store", None if isinstance(source, Tensor) else repr(source)), [source], [destination])
        if carries or tape.is_active(destination):
            is_first = not tape.is_active(destination)
            origin = tape.view(source) if carries else None
            tape.add(functools.partial(_reverse_store, tape.activate(destination), origin, is_first))
        tape.before_write(destination)
        destination[...] = plain(source)

    def _store_by_kernel(self, destination: Tensor, source: Any) -> None:
        if not isinstance(source, Tensor):
            source = arrays.view_of(np.array(transfers.as_element(destination.dtype, source)))
        queue = arithmetic.queue_for([destination, source])
        if transfers.overlap(destination, source):
            original, source = source, self.allocate(queue, source.dtype, source.shape)
            self.store(source, original)
        source = source._broadcast(destination.shape, "")
        self.launch(transfers.copy_elements, (AUTO, 256, context_of(queue)), (destination, source), {})

    # Ops.

    @_paused
    def apply(self, function: Any, given: tuple[Any, ...], out: Any) -> Any:
        tape = self.tape
        if not isinstance(given[-1], Number):
            function, given = arithmetic.with_exponent_compiled_in(function, given)
        values = [
            self._strided(x if isinstance(x, int | float | complex | np.generic) else transfers.from_host_data(x))
            for x in given
        ]
        is_number = all(isinstance(x, Number) or not isinstance(x, Tensor) for x in values)
        numbers = values if is_number else list(map(plain, values))
        tape.begin((getattr(function, "__name__", None), [repr(x) for x in given if np.isscalar(x)]), values)
        numbers = [Tensor(x) if isinstance(x, Number) else x for x in numbers]
        destination = None if out is None else arrays.view_of(out, "`out`")
        if destination is not None:
            arithmetic.check(function, tuple(numbers), destination)
        result = ops.map(function, *numbers)
        views = {at: tape.view(x) for at, x in enumerate(values) if tape.is_active(x)}
        self._result(
            result, self._elementwise(function, numbers, views, result) if views and has_floats(result) else None
        )
        is_weak = is_number and out is None and has_floats(result) and not isinstance(function, DType)
        return Number.over(result) if is_weak and views else self._delivered(result, out)

    def _elementwise(self, function: Any, values: list[Any], views: dict[int, View], result: Tensor) -> Any:
        steps: dict[int, tuple[Any, list[Any]]] = {}
        signs, one = rules.signs_of(function), gradient_type(result.dtype)(1)
        for at in views:
            if signs:
                steps[at] = None if signs[at] > 0 else np.negative, []
            elif function in (operator.mul, np.multiply):
                steps[at] = rules.times, [values[1 - at]]
            elif not arithmetic.is_users(function):
                steps[at] = rules.pullback(function, at), values
            else:  # What it reads may change, so its slopes are found now.
                seeds = [one, one.dtype.type(1j)] if result.dtype.is_complex else [one]
                slopes = [ops.map(rules.pullback.__wrapped__(function, at), seed, *values) for seed in seeds]
                is_real = not (result.dtype.is_complex or slopes[0].dtype.is_complex)
                steps[at] = (rules.times, slopes) if is_real else (rules.by_parts, [*slopes, 0][:2])
        kept = {at: (step, list(map(self._kept, needed))) for at, (step, needed) in steps.items()}

        def reverse(shadows: Shadows, gradient: Tensor) -> None:
            for at, (step, needed) in kept.items():
                found = gradient if step is None else ops.map(step, gradient, *(get() for get in needed))
                shadows.add(views[at], found, is_spare=step is not None or len(kept) == 1)

        return reverse

    def _kept(self, value: Any) -> Callable[[], Any]:
        saved = self.tape.save(value) if isinstance(value, Tensor) else None
        return (lambda: saved.tensors[0]) if saved else lambda: value

    @_paused
    def reduce(self, name: str, x: Tensor, axes: Sequence[int], result: Any, out: Any, *_: Any) -> Any:
        x, axes, (shape, dtype) = self._strided(x), tuple(axes), result
        self.tape.begin((name, axes), [x])
        options = {"dtype": dtype} if name in ("sum", "prod", "mean") else {}
        axis = (axes[0] if len(axes) == 1 else None) if name.startswith("arg") and len(axes) in (1, x.ndim) else axes
        found = builtin.load(name)(x, axis, keepdims=True, **options)
        if not self.tape.is_active(x):
            return self._delivered(self._result(found, None).reshape(shape), out)
        view, count = self.tape.view(x), math.prod(x.shape[axis] for axis in axes)
        kept = self._kept(x) if name in ("prod", "min", "max") else None

        def reverse(shadows: Shadows, gradient: Tensor) -> None:
            if kept is not None:
                shadows.add(view, rules.reduction(name, gradient, kept(), axes), is_spare=True)
            else:
                gradient = gradient / max(count, 1) if name == "mean" else gradient
                shadows.add(view, gradient._broadcast(view.layout.shape, ""))

        return self._delivered(self._result(found, reverse).reshape(shape), out)

    @_paused
    def matmul(self, a: Tensor, b: Tensor, result: Any, out: Any, precision: Any) -> Tensor:
        factors = [self._strided(a), self._strided(b)]
        self.tape.begin("matmul", factors)
        found = ops.matmul(*factors, dtype=result[1], precision=precision)
        needs = {
            at: (self.tape.view(x), self._kept(factors[1 - at]))
            for at, x in enumerate(factors)
            if self.tape.is_active(x)
        }
        details = [x.shape for x in factors], all(x.dtype.is_float and x.dtype.bits < 32 for x in factors), precision

        def reverse(shadows: Shadows, gradient: Tensor) -> None:
            for at, (view, other) in needs.items():
                shadows.add(view, rules.matmul(gradient, other(), at, *details), is_spare=True)

        return self._delivered(self._result(found, reverse if needs else None), out)

    def implementation(self, op: Any, chosen: Any) -> Any:
        """Most ops are seen through: their steps are recorded as any function's are."""
        name = op.name.removeprefix("gridwork.")
        is_one_step = name != op.name and name in builtin.NAMES and name not in builtin.FUSED
        return functools.partial(self._one_step, name, op, chosen) if is_one_step else chosen

    def _one_step(self, name: str, op: Any, chosen: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = op.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        (first, *_), options = bound.arguments, dict(bound.arguments)
        x, out = self._strided(transfers.from_host_data(options.pop(first))), options.pop("out", None)
        carries = name != "argsort" and any(map(self.tape.is_active, (x, *options.values())))
        if carries and name in ("sort", "sort_pairs"):
            return self._sorted(x, **options)
        if carries and name not in rules.OF_ONE_ARRAY:
            raise LaunchError(f"No gradient can pass through `{name}`. Use `gw.stop_gradient` on what goes in.")
        with recording.sent_to(None):
            self.tape.begin((name, [repr(x) for x in options.values() if np.isscalar(x)]), [x, *options.values()])
            found = chosen(x, **options)
            if isinstance(found, tuple):
                return found
            if out is not None:
                operands.checked_out(name, out, found.shape, found.dtype)
            if not carries:
                return self._delivered(found, out)
            view, kept = self.tape.view(x), self._kept(x) if name in rules.NEEDS_VALUES else None
            found = arrays.view_of(found) if saving.is_own(arrays.view_of(found)) else x.ctx.tensor(found)

        def reverse(shadows: Shadows, gradient: Tensor) -> None:
            shadows.add(view, rules.OF_ONE_ARRAY[name](gradient, kept() if kept else view.layout, **options))

        return self._delivered(self._result(found, reverse), out)

    def _sorted(self, keys: Tensor, axis: Any = -1, values: Any = None, bits: Any = None, **options: Any) -> Any:
        """A sort is a gather, by the order that it finds."""
        if values is None:
            keys, axis = (ops.reshape(keys, -1), 0) if axis is None else (keys, axis)
            return ops.take_along_axis(keys, ops.argsort(keys, axis, **options), axis)
        values = transfers.from_host_data(values)
        with recording.sent_to(None):
            self.tape.begin("sort_pairs", [keys])
            places = ops.broadcast_to(ops.arange(keys.shape[-1], device=keys.ctx), keys.shape)
            order = ops.sort_pairs(keys, places, bits)[1]
        spread = order[(..., *[None] * (values.ndim - keys.ndim))]
        return ops.take_along_axis(keys, order, -1), ops.take_along_axis(values, spread, keys.ndim - 1)


def _reverse_store(destination: View, source: View | None, is_first: bool, shadows: Shadows) -> None:
    if destination not in shadows:
        return
    gradient = own = shadows.of(destination)
    if source is not None and source.buffer is destination.buffer:
        gradient = own.copy()
    elif source is not None:
        shadows.add(source, own, is_spare=is_first)
    if not is_first:  # Otherwise its shadow is dropped next.
        own.fill(0)
    if gradient is not own and source is not None:
        shadows.add(source, gradient)
