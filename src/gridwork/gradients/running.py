"""Runs a function on the host with a tape, and gives the function that finds its gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gridwork import ops
from gridwork.core.errors import LaunchError, also_builtin
from gridwork.core.tensor.tensor import Tensor
from gridwork.gradients import numbers, structures
from gridwork.gradients.numbers import Number, plain
from gridwork.gradients.recorder import Recorder
from gridwork.gradients.shadows import Shadows, View
from gridwork.gradients.tape import Tape, has_floats
from gridwork.host.context import DeviceContext, context_of
from gridwork.jit.launch import placement
from gridwork.lib.autodiff.emitting import gradient_type
from gridwork.ops.builtin.copy import transfers
from gridwork.runtime import arrays, recording


def current_tape() -> Tape | None:
    recorder = recording.recorder()
    return recorder.tape if isinstance(recorder, Recorder) else None


@contextlib.contextmanager
def _apart_from_outer_work(tape: Tape) -> Iterator[None]:
    """A graph runs what it has put off. Another gradient hears of writes, and must not depend on this one."""
    outer = current_tape()
    recording.flush()

    def watch(what: Any, used: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        assert outer is not None
        outer.begin(what, used, written)
        if any(map(outer.is_active, used)):
            raise LaunchError(
                "On the host, a gradient cannot itself be differentiated. Take the inner one in a kernel, or use "
                "`gw.stop_gradient`."
            )
        for tensor in written:
            outer.before_write(tensor)

    with recording.sent_to(None), tape.watched_by(watch) if outer else contextlib.nullcontext():
        yield


def home_of(values: Any) -> DeviceContext:
    """Where the copies of host arrays go: to the other arrays' device, or else to the current one."""
    tensors = [arrays.view_of(value) for value in structures.leaves(values) if structures.is_array(value)]
    queues = [x._storage.queue for x in sorted(tensors, key=lambda x: x._storage.on_host) if x._storage.queue]
    return context_of(queues[0].for_work() if queues else placement.ambient_queue())


def own_copy(tape: Tape, value: Any, home: DeviceContext) -> Tensor:
    source = transfers.detached(transfers.from_host_data(value))
    tape.begin("copy", [source])
    return tape.made((source.ctx if isinstance(value, Tensor) else home).tensor(source))


def fields_of(tape: Tape, tensor: Tensor) -> list[tuple[tuple[str, ...], View]]:
    """Its views of floats, each with the names that pick it."""
    if tensor.dtype.kind != "V":
        return [((), tape.view(tensor))] * has_floats(tensor)
    names = tensor.dtype.dtype.names or ()
    return [((name, *path), view) for name in names for path, view in fields_of(tape, tensor[name])]


def _picked(tensor: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        tensor = tensor[name]
    return tensor


class Place:
    """Where one array or number keeps its gradient."""

    def __init__(self, tape: Tape, tensor: Tensor) -> None:
        self.is_number, self.dtype, self.shape = isinstance(tensor, Number), tensor.dtype, tensor.shape
        self.fields = fields_of(tape, tensor)
        self.ctx = self.fields[0][1].buffer.ctx

    def read(self, shadows: Shadows) -> Any:
        """The gradient, in the type of the array."""
        if self.dtype.kind != "V":
            found = shadows.of(self.fields[0][1])
            return found.item() if self.is_number else ops.astype(found, self.dtype, copy=False)
        found = self.ctx.zeros(self.shape, self.dtype)
        for path, view in self.fields:
            _picked(found, path)[...] = shadows.of(view)
        return found

    def add(self, shadows: Shadows, gradient: Any, what: str) -> None:
        if type(gradient) is float and self.dtype.is_float:  # With no host array, which a plan could not repeat.
            view = self.fields[0][1]
            return shadows.add(view, self.ctx.full(self.shape, gradient, gradient_type(view.dtype)), is_spare=True)
        given = transfers.detached(transfers.from_host_data(gradient))
        if given.shape != self.shape and given.ndim:
            raise also_builtin(ValueError, f"{what} has the shape {given.shape}, but must have the shape {self.shape}.")
        for path, view in self.fields:
            part = _picked(given, path) if given.dtype.kind == "V" else given
            shadows.add(
                view, self.ctx.tensor(part._broadcast(view.layout.shape, ""), _type_for(view, part)), is_spare=True
            )


def _type_for(view: View, given: Tensor) -> Any:
    wanted = gradient_type(view.dtype)
    return given.dtype if given.dtype.is_complex and not wanted.is_complex else wanted


def place_of(tape: Tape, value: Any) -> Place | None:
    return Place(tape, value) if tape.is_active(value) else None


def vjp(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], places: Sequence[int], is_once: bool
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """The result, and a function from its gradient to those of the arguments in `places`."""
    tape = Tape()
    with _apart_from_outer_work(tape):
        home = home_of((args, kwargs))

        def taken(value: Any, is_wanted: bool) -> Any:
            if isinstance(value, Number):
                tape.begin("copy", [value])
            if is_wanted and (structures.is_inexact(value) or isinstance(value, Number)):
                value = Number.over(tape.made(numbers.as_tensor(plain(value))))
            elif structures.is_array(value):
                value = own_copy(tape, value, home)
            if is_wanted and isinstance(value, Tensor) and has_floats(value):
                tape.active[tape.view(value).buffer] = None
            return value

        given = [structures.mapped(lambda x, at=at: taken(x, at in places), arg) for at, arg in enumerate(args)]  # type: ignore[misc]
        named = structures.mapped(lambda x: taken(x, False), kwargs)
        inputs = [structures.mapped(lambda x: place_of(tape, x), given[at]) for at in places]
        recorder = Recorder(tape)
        with recording.sent_to(recorder):
            out = structures.mapped(recorder._strided, function(*given, **named))
        outputs = structures.mapped(lambda x: place_of(tape, x), out)
        if not is_once:
            tape.keeper.copy_all()

    def pull(out_gradient: Any) -> tuple[Any, ...]:
        shadows, what = Shadows(), "The gradient of the result"
        with _apart_from_outer_work(tape):
            for place, gradient in structures.paired(outputs, out_gradient, what):
                tape.begin("seed", [gradient])
                place and place.add(shadows, plain(gradient), what)
            tape.reverse(shadows, is_once)
            found = [structures.mapped(lambda place: place and place.read(shadows), item) for item in inputs]
        return tuple(x if any(structures.leaves(item)) else None for x, item in zip(found, inputs, strict=True))

    return structures.mapped(plain, out), pull


def value_and_grad(function: Any, places: Sequence[int], has_aux: bool, args: Any, kwargs: Any) -> Any:
    for at in places:
        found = [x for x in structures.leaves(args[at]) if structures.is_inexact(x) or structures.is_array(x)]
        if not any(structures.is_inexact(x) or has_floats(transfers.from_host_data(x)) for x in found):
            kind = type(args[at]).__name__
            raise also_builtin(TypeError, f"Argument {at} is a {kind} with no floats in it, so it has no gradient.")
    out, pull = vjp(function, args, kwargs, places, is_once=True)
    if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
        raise also_builtin(TypeError, f"With `has_aux`, the function must give a pair, not a {type(out).__name__}.")
    value = out[0] if has_aux else out
    is_one = isinstance(value, Tensor) and value.size == 1 and value.dtype.is_float
    if not (is_one or (isinstance(value, float | np.floating))):
        kind = (
            f"a tensor of {value.dtype} and shape {value.shape}"
            if isinstance(value, Tensor)
            else f"a {type(value).__name__}"
        )
        raise also_builtin(
            TypeError, f"`gw.grad` needs a function that gives one float, not {kind}. Sum it, or use `gw.vjp`."
        )
    return out, pull((1.0, None) if has_aux else 1.0)


def stop_gradient(value: Any) -> Any:
    tape = current_tape()

    def stopped(item: Any) -> Any:
        if tape is None or not tape.is_active(item):
            return item
        with recording.sent_to(None):
            return item.value if isinstance(item, Number) else own_copy(tape, item, item.ctx)

    return value if tape is None else structures.mapped(stopped, value)
