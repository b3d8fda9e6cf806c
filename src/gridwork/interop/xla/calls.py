"""What each custom call in XLA's programs is to do, and the parts of doing it that are left to Python."""

from __future__ import annotations

import ctypes
import hashlib
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gridwork.core.dtypes import DType
from gridwork.core.errors import Error, LaunchError
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch.launchers import kernel_of
from gridwork.runtime import unraised
from gridwork.runtime.cuda import devices as cuda_devices
from gridwork.runtime.cuda.queues import CudaQueue, queue_for_stream
from gridwork.runtime.storage import DeviceStorage


@dataclass(slots=True, eq=False)
class Call:
    """A launch on buffers of fixed shapes and types. Its outputs come first."""

    name: str
    launch: Callable[..., object]
    arguments: tuple[Any, ...]  # In place of each buffer is a tensor from `template`.
    client: Any  # On a GPU, what keeps XLA's streams alive. None on the CPU.
    turn: Any = field(init=False, repr=False)  # Only for `kernel[sizes]`. The handler takes it out while it launches.

    def __post_init__(self) -> None:
        if kernel_of(self.launch):
            self.turn = True


# XLA does not say when it has finished with a program, so these are kept.
by_number: dict[int, Call] = {}
_numbers: dict[Any, int] = {}
queues: dict[int, CudaQueue] = {}  # By 256 times the stream's handle, plus the GPU's ordinal.
entered, left, is_closed = (ctypes.c_int32() for _ in range(3))  # The first two count the handler's calls.


def template(shape: Sequence[int], dtype: DType, is_output: bool, on_host: bool) -> Tensor:
    """A tensor that lacks only its address, and on a GPU its queue."""
    return Tensor._make(DeviceStorage(0, None, None, on_host, writable=is_output), dtype, Layout.row_major(*shape))


def register(key: Any, call: Call) -> int:
    """The number by which programs name the call, which is the same for equal keys.

    It is a hash, so that JAX's cache on disk still finds a program, and one from elsewhere meets no other op's buffers.
    """
    if key not in _numbers:
        buffers = [(item.dtype.name, item.shape) if type(item) is Tensor else None for item in call.arguments]
        digest = hashlib.sha256(ascii((call.name, buffers, call.client is None)).encode()).digest()
        number = int.from_bytes(digest[:7], "little")
        while by_number.setdefault(number, call) is not call:
            number += 1
        _numbers[key] = number
    return _numbers[key]


def find_queue(call: Call, key: int) -> CudaQueue:
    stream, ordinal = divmod(key, 256)
    return queues.setdefault(key, queue_for_stream(cuda_devices.find_gpu(ordinal), stream, owner=call.client))


class _Returned(DeviceStorage):
    """A buffer that XLA has taken back."""

    __slots__ = ()

    @property
    def address(self) -> int:  # type: ignore[override]
        raise LaunchError("This tensor was lent by JAX for one call of an op, which has ended. Keep a copy instead.")


def take_back(storage: DeviceStorage) -> None:
    storage.__class__ = _Returned


def explain(call: Call, error: BaseException) -> bytes:
    """XLA carries only text to the caller. gridwork's own errors have the kernel's line in theirs."""
    lines = traceback.format_exception_only(error) if isinstance(error, Error) else traceback.format_exception(error)
    return f"The op `{call.name}` failed. {''.join(lines).rstrip()}".encode(errors="backslashreplace")


def close() -> None:
    """At exit XLA may still be running, and a thread that asks for the GIL of a finished interpreter is killed."""
    is_closed.value = True
    while entered.value != left.value:
        time.sleep(0.001)
    for queue in queues.values():  # JAX is about to destroy their streams.
        unraised.report(queue)
        queue.stream_owner = None
