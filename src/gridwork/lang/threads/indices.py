"""Where a thread is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import i64, u32
from gridwork.core.target import MAX_THREADS_PER_BLOCK
from gridwork.frontend import registry
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.values import Scalar, scalar
from gridwork.lang.numbers.conversion import cast
from gridwork.lang.python.ranges import Sequence

pinned_rank = SessionVar[Any](lambda: None)  # What `thread_rank` gives under `without_hoisting`.


class _Triple:
    """CUDA's indices and sizes, each as three `i64`s: `.x`, `.y` and `.z`, or by number.

    `global_idx` is `block_idx * block_dim + thread_idx`.
    """

    _described_by_repr = True

    def __init__(self, name: str, along: Callable[[int], Any] | None = None) -> None:
        self._name = name
        self._along = along or (lambda axis: scalar(active().builder.pure(name, type=i64, axis=axis)))

    @property
    @in_cpython
    def x(self) -> Int:
        return self._along(0)

    @property
    @in_cpython
    def y(self) -> Int:
        return self._along(1)

    @property
    @in_cpython
    def z(self) -> Int:
        return self._along(2)

    def __getitem__(self, axis: Any) -> Any:
        return (self.x, self.y, self.z)[axis]

    def __repr__(self) -> str:
        return f"gw.{self._name}"

    if TYPE_CHECKING:  # Kernels unpack it through `registry.iterators`.

        def __iter__(self) -> Iterator[Int]: ...


thread_idx = _Triple("thread_idx")
block_idx = _Triple("block_idx")
block_dim = _Triple("block_dim")
grid_dim = _Triple("grid_dim")
global_idx = _Triple(
    "global_idx", lambda axis: block_idx._along(axis) * block_dim._along(axis) + thread_idx._along(axis)
)


class _Axes(Sequence):
    def each(self, body: Callable[[Any], Any], hints: Any, **attrs: Any) -> None:
        for item in self.items():
            body(item)


registry.iterators[_Triple] = lambda triple: _Axes(3, lambda axis: triple._along(int(axis.__index__())))


@in_cpython
def thread_rank() -> Int:
    """The thread's place in its block, with x fastest."""
    rank = pinned_rank.get()
    return scalar(active().builder.pure("thread_rank", type=i64)) if rank is None else rank


@in_cpython
def pinned(number: Number) -> Any:
    """`number`, in such a way that what is worked out from it stays after this call."""
    if not isinstance(number, Scalar):
        return number
    return scalar(active().emit("pin", [number.value], [number.value.type]).result)


@contextmanager
def rank_pinned() -> Iterator[None]:
    """Keep what is worked out from the thread's rank, inside the `with`, from moving ahead of it.

    An optimiser would hoist all of that out of the loops around it, and run out of registers.
    """
    session = active()
    threads = math.prod(session.function.block or (MAX_THREADS_PER_BLOCK,))
    rank = cast(i64, pinned(cast(u32, scalar(session.builder.pure("thread_rank", type=i64)))))
    with pinned_rank.holding(rank & (1 << (threads - 1).bit_length()) - 1):
        yield


@in_cpython
def without_hoisting(function: Any) -> Any:
    """`rank_pinned`, for kernel code."""
    with rank_pinned():
        return call(function)
