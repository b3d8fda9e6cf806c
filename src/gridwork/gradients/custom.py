"""`gw.with_gradient` on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core.errors import LaunchError, also_builtin
from gridwork.core.tensor.tensor import Tensor
from gridwork.gradients import numbers, running, structures
from gridwork.gradients.numbers import Number, plain
from gridwork.gradients.saving import Saved, strided
from gridwork.gradients.shadows import Shadows
from gridwork.gradients.tape import Tape, has_floats
from gridwork.runtime import arrays, recording


def call_with_backward(function: Callable[..., Any], backward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    tape, recorder = running.current_tape(), recording.recorder()
    if tape is None or not any(map(tape.is_active, structures.leaves(args))):
        return function(*args)
    name, args = getattr(function, "__name__", "this function"), structures.mapped(recorder._strided, args)
    inputs, given = structures.mapped(lambda x: running.place_of(tape, x), args), running.stop_gradient(args)
    copies = {id(x._storage.owner) for x, place in structures.paired(given, inputs, "") if isinstance(x, Tensor)}

    def watch(what: Any, used: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        if any(map(tape.is_active, used)):
            problem = "uses a tensor that carries a gradient, but is not one of its arguments. Pass it as one"
        elif any(id(strided(tensor)._storage.owner) in copies for tensor in written):
            problem = "writes to an argument that carries a gradient. Return a new tensor"
        else:
            return
        raise LaunchError(f"`{name}` has its own backward function, but it {problem}.")

    with recording.sent_to(None):
        kept_args = _kept(tape, given)
    with tape.watched_by(watch):
        answer = function(*given)
    with recording.sent_to(None):
        home = running.home_of(given)
        out = structures.mapped(lambda value: _as_result(tape, value, home), answer)
        outputs, kept_out = structures.mapped(lambda x: running.place_of(tape, x), out), _kept(tape, out)

    def reverse(shadows: Shadows) -> None:
        if not any(view in shadows for place in structures.leaves(outputs) if place for _, view in place.fields):
            return
        gradient = structures.mapped(lambda place: place and place.read(shadows), outputs)
        found = backward(gradient, kept_out(), *kept_args())
        if not isinstance(found, tuple | list) or len(found) != len(args):
            problem = f"The backward function of `{name}` must give a tuple of {len(args)}, one for each argument"
            raise also_builtin(TypeError, f"{problem}, but it gives a {type(found).__name__}.")
        for at, pair in enumerate(zip(inputs, found, strict=True)):
            what = f"The gradient of argument {at} of `{name}`"
            for place, part in structures.paired(*pair, what):
                place and place.add(shadows, part, what)

    tape.add(reverse)
    return out


def _as_result(tape: Tape, value: Any, home: Any) -> Any:
    """In new memory, since it may be an argument, or another library's."""
    if structures.is_inexact(value):
        value = Number.over(tape.made(numbers.as_tensor(value)))
    elif structures.is_array(value):
        value = running.own_copy(tape, value, home)
    if isinstance(value, Tensor) and has_floats(value):
        tape.activate(value)
    return value


def _kept(tape: Tape, values: Any) -> Callable[[], Any]:
    """A function that gives copies of them as they are now. The backward function may do as it likes with those."""

    def keep(value: Any) -> Any:
        return tape.save(arrays.view_of(value)) if structures.is_array(plain(value)) else plain(value)

    kept = structures.mapped(keep, values)
    return lambda: structures.mapped(lambda x: x.scratch()[0] if isinstance(x, Saved) else x, kept)
