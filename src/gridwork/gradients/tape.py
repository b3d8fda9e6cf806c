"""Follows which memory carries a gradient while a function runs, and keeps the reverse of each of its steps."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.core.structs import number_types
from gridwork.core.tensor.tensor import Tensor
from gridwork.gradients.saving import Keeper, Saved, is_own, strided
from gridwork.gradients.shadows import Buffer, Shadows, View
from gridwork.host.context import DeviceContext
from gridwork.runtime import recording
from gridwork.runtime.pool import Allocation
from gridwork.runtime.storage import address_of, byte_span

Step = Callable[[Shadows], None]
Watcher = Callable[[Any, Sequence[Tensor], Sequence[Tensor]], None]  # Hears what a step is, uses and writes.


def has_floats(tensor: Any) -> bool:
    return any(dtype.kind in "fc" for dtype in number_types(tensor.dtype))


def _types_of(tensor: Tensor) -> frozenset[Any]:
    return frozenset(dtype.real for dtype in number_types(tensor.dtype))


class Tape:
    def __init__(self, sharing: Tape | None = None) -> None:
        """One that is `sharing` with another has the same buffers."""
        self.steps: list[Step] = []
        self.keeper: Keeper = sharing.keeper if sharing else Keeper()
        self._buffers: Any = sharing._buffers if sharing else weakref.WeakKeyDictionary()
        self.derived: dict[Any, Any] = sharing.derived if sharing else {}  # Backward kernels, by kind of launch.
        self.active: dict[Buffer, None] = {}  # In the order in which they came to carry a gradient.
        self.watchers: list[Watcher] = []
        self.keeps_steps = True

    def buffer_of(self, tensor: Tensor) -> Buffer | None:
        owner = tensor._storage.owner
        return self._buffers.get(owner) if isinstance(owner, Allocation) else None

    def made(self, tensor: Tensor) -> Tensor:
        """Note a new allocation."""
        self._buffers[tensor._storage.owner] = Buffer(DeviceContext.of(tensor), _types_of(tensor))
        return tensor

    def is_active(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or (buffer := self.buffer_of(value)) not in self.active:
            return False
        if not _types_of(value) <= buffer.types:
            raise LaunchError(
                f"This memory carries a gradient, which cannot pass through a view of it as {value.dtype}. "
                "Convert it with `.astype`, or use `gw.stop_gradient`."
            )
        return has_floats(value)

    def view(self, tensor: Tensor) -> View:
        """Of a strided tensor in gridwork's own memory."""
        buffer = self.buffer_of(tensor) or self.buffer_of(self.made(tensor))
        assert buffer is not None
        if buffer not in self.active and not _types_of(tensor) <= buffer.types:
            buffer.types = _types_of(tensor)
        base = tensor._storage.owner.address
        buffer.size = max(buffer.size, byte_span(tensor)[1] - base)
        return View(buffer, tensor.dtype, tensor.layout, address_of(tensor) - base)

    def view_or_stand_in(self, tensor: Tensor) -> View:
        """Another library's memory gets a view only to find out whether it needs a shadow, which is an error."""
        if is_own(tensor) or self.is_active(tensor):
            return self.view(tensor)
        buffer = Buffer(DeviceContext.of(tensor), _types_of(tensor))
        return View(buffer, tensor.dtype, tensor.layout, address_of(tensor) - byte_span(tensor)[0])

    def activate(self, tensor: Tensor, name: str = "This array") -> View:
        """Note that the step that is recorded next writes values that carry a gradient."""
        if not (is_own(tensor) or self.is_active(tensor)):
            raise LaunchError(
                f"{name} is given values that carry a gradient, but another library has it, and would drop that. "
                "Write to a `Tensor`, as from `x.ctx.zeros(...)`, or use `gw.stop_gradient`."
            )
        view = self.view(tensor)
        if view.buffer not in self.active:
            self.active[view.buffer] = None
            self.add(functools.partial(_forget, view.buffer))
        return view

    def begin(self, what: Any, used: Sequence[Any], written: Sequence[Tensor] = ()) -> None:
        """Each step calls this first. `what` is equal for steps that do the same."""
        tensors = [strided(value) for value in (*used, *written) if isinstance(value, Tensor)]
        for watcher in self.watchers:
            watcher(what, tensors, written)

    def before_write(self, tensor: Tensor) -> None:
        self.keeper.before_write(tensor)

    def save(self, *tensors: Tensor) -> Saved:
        return self.keeper.save(*tensors) if self.keeps_steps else Saved(tensors)

    def add(self, step: Step) -> None:
        self.steps += [step] * self.keeps_steps

    @contextlib.contextmanager
    def watched_by(self, watcher: Watcher) -> Iterator[None]:
        self.watchers.append(watcher)
        try:
            yield
        finally:
            self.watchers.pop()

    def reverse(self, shadows: Shadows, is_last_time: bool) -> None:
        """The last time, what each step has kept is freed as soon as it has been used."""
        steps = self.steps if is_last_time else list(self.steps)
        with recording.sent_to(None):
            while steps:
                steps.pop()(shadows)


def _forget(buffer: Buffer, shadows: Shadows) -> None:
    """Nothing that it held before this carried a gradient."""
    shadows.by_buffer.pop(buffer, None)
