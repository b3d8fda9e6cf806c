"""What PyTorch's and JAX's custom ops have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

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
