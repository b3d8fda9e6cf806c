"""What PyTorch's and JAX's custom ops have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gridwork as gw
from gridwork.core.errors import also_builtin
from gridwork.jit.kernel import Kernel
from gridwork.jit.launch.launchers import kept_current

Launch = Callable[..., object]


def as_launch(what: str, launch: Any) -> Launch:
    if isinstance(launch, Kernel) or not callable(launch):
        raise also_builtin(
            TypeError, f"`{what}` must be `kernel[grid, block]`, or a function that launches kernels, not {launch!r}."
        )
    return kept_current(launch)


def as_backward(backward: Any, takes_outputs: bool) -> Any:
    if backward is gw.AUTO and takes_outputs:
        raise also_builtin(ValueError, "`backward_takes_outputs` is for a `backward` of your own, not for `gw.AUTO`.")
    return backward if backward is None or backward is gw.AUTO else as_launch("backward", backward)


def pull_back(
    forward: Callable[[list[Any]], Sequence[Any]],
    inputs: Sequence[Any],
    output_grads: Sequence[Any],
    input_grads: Sequence[Any],
) -> None:
    """The backward pass for `gw.AUTO`. `forward(inputs)` allocates the outputs, launches, and gives them.

    A gradient that does not exist, or is not wanted, is None. Complex ones are in PyTorch's convention.
    """
    wanted = [place for place, grad in enumerate(input_grads) if grad is not None]

    def function(*arrays: Any) -> tuple[Any, ...]:
        changed = dict(zip(wanted, arrays, strict=True))
        outputs = forward([changed.get(place, value) for place, value in enumerate(inputs)])
        return tuple(output for output, grad in zip(outputs, output_grads, strict=True) if grad is not None)

    _, pull = gw.vjp(function, *(inputs[place] for place in wanted))
    for place, grad in zip(wanted, pull(tuple(grad for grad in output_grads if grad is not None)), strict=True):
        if grad is not None:
            input_grads[place][...] = grad
