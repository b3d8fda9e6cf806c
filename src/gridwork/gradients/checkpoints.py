"""`gw.checkpoint`: keeps the memory that a function starts from, and runs it again to reverse it."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.core.tensor.tensor import Tensor
from gridwork.gradients import running, saving, structures
from gridwork.gradients.recorder import Recorder
from gridwork.gradients.saving import Saved
from gridwork.gradients.shadows import Buffer, Shadows, next_serial
from gridwork.gradients.tape import Tape
from gridwork.ops.builtin.copy import transfers
from gridwork.runtime import recording
from gridwork.runtime.storage import as_ndarray, byte_span


class _Run:
    """What one run of the function did."""

    def __init__(self, tape: Tape, keeps: bool) -> None:
        self.tape, self.keeps, self.first_serial = tape, keeps, next_serial()
        self.trace: list[Any] = []
        self.older: dict[Any, tuple[Tensor, Saved]] = {}  # The bytes that it found, and what they held.
        self.buffers: dict[Buffer, None] = {}

    def watch(self, what: Any, used: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        self.trace.append((what, [(tensor.dtype, tensor.shape, self._identity(tensor)) for tensor in used]))

    def _identity(self, tensor: Tensor) -> Any:
        buffer, memory = self.tape.buffer_of(tensor), tensor._storage
        if buffer is not None and buffer.serial > self.first_serial and not memory.owner.is_lent:
            return None
        span = saving.bytes_under([tensor])
        if memory.on_host and not saving.is_own(tensor):  # The function may have made it, so only its contents count.
            transfers.wait_for(tensor)
            return zlib.crc32(as_ndarray(tensor, only_to_read=True).tobytes())
        self.buffers.update({buffer: None} if buffer in self.tape.active else {})
        if self.keeps and byte_span(span) not in self.older:
            self.older[byte_span(span)] = span, self.tape.keeper.save(span)
        return byte_span(span) if buffer is not None else None


def call_again_later(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (tape := running.current_tape()) is None:
        return function(*args, **kwargs)
    given, kept_steps = structures.mapped(lambda value: value, (args, kwargs)), tape.keeps_steps
    first, known = _Run(tape, kept_steps), len(tape.active)
    tape.keeps_steps = False
    try:
        with tape.watched_by(first.watch):
            out = function(*args, **kwargs)
    finally:
        tape.keeps_steps = kept_steps
    born = list(tape.active)[known:]
    name = getattr(function, "__name__", "This function")

    def reverse(shadows: Shadows) -> None:
        again, present = Tape(sharing=tape), []
        again.active = {buffer: None for buffer in first.buffers if buffer not in born}
        second, count = _Run(again, False), len(again.active)
        try:
            for span, saved in reversed(first.older.values()):
                if saved.bytes is not span and byte_span(saved.bytes) != byte_span(span):
                    tape.before_write(span)
                    present.append((span, saving.copy_of(span)))
                    transfers.copy(span, saved.bytes)
            with recording.sent_to(Recorder(again)), again.watched_by(second.watch):
                own_args, own_kwargs = structures.mapped(lambda value: value, given)
                function(*own_args, **own_kwargs)
            if second.trace != first.trace:
                raise LaunchError(
                    f"`{name}` did something else when `gw.checkpoint` ran it again. It must not depend on variables "
                    "or NumPy arrays that change, or on random numbers from the host. Pass those as arguments."
                )
            for old, new in zip(born, list(again.active)[count:], strict=True):
                new.size = max(new.size, old.size)
                shadows.by_buffer.update({new: shadows.by_buffer.pop(old)} if old in shadows.by_buffer else {})
            again.reverse(shadows, is_last_time=True)
        finally:
            for span, contents in reversed(present):
                transfers.copy(span, contents)

    tape.add(reverse)
    return out
