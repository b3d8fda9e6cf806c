"""Barriers in shared memory, which count both arrivals and the bytes of copies."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Bool, Index, Int
from gridwork.core.dtypes import bool_, i64, u32, u64
from gridwork.core.layout.symbolic import as_index, known
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import registry
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import Composite, in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import describe, scalar
from gridwork.ir.nodes import Value
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.nvidia.hopper.groups import cluster_rendezvous, cluster_size
from gridwork.lang.nvidia.instruction_operands import need, one_of
from gridwork.lang.tensors import freshness
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.tensors.storage import report_if_invalid
from gridwork.lang.threads.hooks import prologue
from gridwork.lang.threads.indices import pinned_rank, thread_rank

_COUNT_LIMIT = 1 << 20
_MOST_BARRIERS = 256


class Mbarrier:
    """A barrier in shared memory. A phase ends once all of its arrivals, and the bytes that they expect, have come."""

    __module__ = "gridwork.cuda"

    def __init__(self, words: Tensor) -> None:
        self._words = words

    @in_cpython
    def __getitem__(self, index: Index) -> Mbarrier:
        if not self._words.ndim:
            raise TypeError("This is one barrier, and cannot be indexed. `gw.cuda.mbarrier([1, 1])` makes two.")
        return Mbarrier(self._words._pick(index)[0])

    @in_cpython
    def arrive(self, expect_bytes: Int = 0, block: Int | None = None) -> None:
        """Arrive, and make the phase wait for that many more bytes. `block` is a rank in the cluster."""
        count, memory = as_index(expect_bytes, "`expect_bytes`"), self._words._storage
        memory = memory.require((count >= 0) & (count < _COUNT_LIMIT), "`expect_bytes` must be from 0 to 2**20 - 1.")
        remote = []
        if block is not None:
            block, size = as_index(block, "`block`"), cluster_size()
            memory = memory.require((block >= 0) & (block < size), f"`block` must be a rank in a cluster of {size}.")
            remote = [value_of(block, u32)] * (size > 1)
        freshness.note_store()
        active().emit("mbarrier_arrive", [*self._operands(memory.valid), value_of(count, u32), *remote])

    @in_cpython
    def wait(self, parity: Int) -> None:
        """Wait for the end of the phase whose number has this parity. Before phase 0 has ended, `wait(1)` goes on."""
        operands = [*self._operands(), value_of(as_index(parity, "A parity") & 1, u32)]
        freshness.note_store()
        if active().target.interpreted:
            call(_spin, *map(scalar, operands[::3]), self)
        else:
            active().emit("mbarrier_wait", operands)

    def _operands(self, is_right: Bool = True) -> list[Value]:
        """A predicate, a pointer and an index."""
        words = self._words
        if words.ndim:
            raise TypeError("These are several barriers. Index one of them.")
        report_if_invalid(words._storage)
        predicate = known(words._storage.valid & is_right)
        return [value_of(predicate, bool_), words._storage.address.value, value_of(words._offset, i64)]


def _spin(predicate: Bool, parity: Int, barrier: Mbarrier) -> None:
    while predicate and not _test(barrier, parity):
        pass


@in_cpython
def _test(barrier: Mbarrier, parity: Int) -> Any:
    words = barrier._words
    operands = [words._storage.address.value, value_of(words._offset, i64), value_of(parity, u32)]
    return scalar(active().emit("mbarrier_test", operands, [bool_]).result)


@in_cpython
def mbarrier(arrivals: Any) -> Mbarrier:
    """A barrier for that many arrivals in each phase, or one for each number in a list. It is set up at the launch."""
    need("`gw.cuda.mbarrier`", 90)
    is_list = isinstance(arrivals, list | tuple)
    counts = [
        one_of("A barrier's count of arrivals", count, range(1, _COUNT_LIMIT), "from 1 to 2**20 - 1")
        for count in (arrivals if is_list else [arrivals])
    ]
    if not 0 < len(counts) <= _MOST_BARRIERS:
        raise ValueError(f"`gw.cuda.mbarrier` makes from 1 to {_MOST_BARRIERS} barriers, not {len(counts)}.")
    with pinned_rank.holding(None), active().builder.inside(prologue.get()):  # That rank belongs to later code.
        words = shared(u64, len(counts))
        words._storage.address.value.op.attrs["number"] = 0  # No call gives it up on returning.
        call(_set_up, words, tuple(counts))
    return Mbarrier(words) if is_list else Mbarrier(words)[0]


def _set_up(words: Tensor, counts: tuple[int, ...]) -> None:
    if thread_rank() == 0:
        _initialise(words, counts)
    cluster_rendezvous()


@in_cpython
def _initialise(words: Tensor, counts: tuple[int, ...]) -> None:
    active().emit("mbarrier_init", [words._storage.address.value], arrivals=counts)


def expect_barrier(barrier: Any, what: str) -> Mbarrier:
    if not isinstance(barrier, Mbarrier):
        raise TypeError(f"{what} comes from `gw.cuda.mbarrier`, but this is {describe(barrier)}.")
    return barrier


registry.composites[Mbarrier] = Composite(lambda barrier: (barrier._words,), lambda parts: Mbarrier(*parts))
