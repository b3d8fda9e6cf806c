"""The memory of a PyTorch tensor, which can move, and whose reads and writes autograd must hear of."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.runtime.cuda import devices as cuda_device
from gridwork.runtime.cuda.queues import CudaQueue, queue_for_stream
from gridwork.runtime.storage import DeviceStorage


class GradientError(LaunchError, RuntimeError):
    """Work that autograd would not see. PyTorch's own refusals are `RuntimeError`s."""


class TorchStorage(DeviceStorage):
    """Holds the storage that a tensor had when it was viewed, and follows it as PyTorch's own views do."""

    __slots__ = ("_end", "_handle", "_ordinal", "_queue", "_start", "_untyped")

    def __init__(self, array: Any, span_bytes: int) -> None:
        self.owner, self._untyped = array, array.untyped_storage()
        self._handle = self._untyped._cdata  # For native launchers.
        self._start = array.storage_offset() * array.element_size()
        self._end = span_bytes and self._start + span_bytes
        self._ordinal = array.get_device()
        self._queue: CudaQueue | None = None
        self.on_host = self._ordinal < 0
        self.writable = self.checked = self.freed_in_order = True
        self.is_constant = self.is_loan = False
        self.resize_lock = self.recorder = self.node = self.slot = None

    @property
    def address(self) -> int:  # type: ignore[override]
        if self._untyped.nbytes() < self._end:
            raise LaunchError(
                f"A PyTorch tensor needs {self._end:,} bytes, but its storage has been resized to "
                f"{self._untyped.nbytes():,}."
            )
        return self._untyped.data_ptr() + self._start

    @property
    def queue(self) -> CudaQueue | None:  # type: ignore[override]
        """PyTorch's current stream."""
        if self.on_host:
            return None
        torch = sys.modules["torch"]
        handle, queue = torch._C._cuda_getCurrentRawStream(self._ordinal), self._queue
        if queue is None or queue.handle != handle:
            queue = self._queue = queue_for_stream(cuda_device.find_gpu(self._ordinal), handle, owner=torch)
            if handle:  # It may have been made on another stream, which could reuse its memory too soon.
                self._alias().record_stream(torch.cuda.current_stream(self._ordinal))
        return queue

    def _alias(self) -> Any:
        """A tensor over the same storage, which the owner may have given up."""
        array, torch = self.owner, sys.modules["torch"]
        if array.untyped_storage() is self._untyped:
            return array
        return torch.empty(0, dtype=torch.uint8, device=self._untyped.device).set_(self._untyped)

    def access(self, writes: bool) -> None:
        array, torch = self.owner, sys.modules["torch"]
        if (array.requires_grad and torch.is_grad_enabled()) or has_tangent(array):
            raise GradientError(
                f"A PyTorch tensor of shape {tuple(array.shape)} needs a gradient, and autograd cannot see what a "
                "launch or an op does with it. Use `with torch.no_grad():` or pass `.detach()`; or, to differentiate "
                "the launch, wrap it with `gridwork.interop.torch.custom_op`."
            )
        if writes:
            if protecting:
                expect_unprotected(self._alias())
            if not array.is_inference():
                torch.autograd.graph.increment_version(array)

    def snapshot(self) -> DeviceStorage:
        return DeviceStorage(self.address, self, self.queue, self.on_host, checked=self.checked)

    def fix_address(self) -> None:
        if self.on_host:  # PyTorch refuses to resize a storage that NumPy has seen.
            torch = sys.modules["torch"]
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._untyped).numpy()

    def clone(self) -> DeviceStorage:
        memory = object.__new__(TorchStorage)
        for name in {*self.__dataclass_fields__, *self.__slots__} - {"address", "queue"}:
            setattr(memory, name, getattr(self, name))
        return memory


def has_tangent(array: Any) -> bool:
    """Whether forward-mode differentiation is following `array`."""
    forward_ad = sys.modules["torch"].autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None


class _Protected(threading.local):
    def __init__(self) -> None:
        self.problems: dict[int, str] = {}  # By storage.


_protected, _counting = _Protected(), threading.Lock()
protecting = ctypes.c_int64()  # How many `protected` blocks all threads are in. Native launchers read it.


@contextlib.contextmanager
def protected(problems: dict[int, str]) -> Iterator[None]:
    """Refuse this thread's writes to some storages. Each is given by `storage_id`, with the error's message."""
    outer, _protected.problems = _protected.problems, _protected.problems | problems
    with _counting:
        protecting.value += 1
    try:
        yield
    finally:
        _protected.problems = outer
        with _counting:
            protecting.value -= 1


def storage_id(array: Any) -> int:
    return array.untyped_storage()._cdata


def expect_unprotected(array: Any) -> None:
    if problem := _protected.problems.get(storage_id(array)):
        raise GradientError(problem)
