"""Threads that act together in ways that scopes do not cover: named barriers, clusters, and shares of registers."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import bool_, i64, u32
from gridwork.core.layout.symbolic import as_index, is_static, select
from gridwork.core.target import MAX_THREADS_PER_BLOCK, WARP_SIZE
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.nvidia.instruction_operands import need, need_hopper, one_of
from gridwork.lang.tensors import freshness
from gridwork.lang.threads.indices import block_idx, thread_rank
from gridwork.lang.threads.launch_bounds import fixed_block_size
from gridwork.lang.threads.synchronisation import require, synchronise

WARPGROUP_SIZE = 4 * WARP_SIZE
_NAMED_BARRIERS = 16
_FOR_THE_CLUSTER = -1  # As a meeting's number. Those of warpgroups follow the named barriers.


@in_cpython
def barrier_sync(number: Int, threads: int) -> None:
    """Wait at barrier `number`, from 1 to 15, until `threads` of the block have arrived there. Whole warps call it."""
    _named_barrier("barrier_sync", number, threads, waits=True)


@in_cpython
def barrier_arrive(number: Int, threads: int) -> None:
    """Count towards a `barrier_sync` of other warps, without waiting."""
    _named_barrier("barrier_arrive", number, threads, waits=False)


def _named_barrier(name: str, number: Int, threads: Int, waits: bool) -> None:
    need(f"`gw.cuda.{name}`", 75)
    counts = range(WARP_SIZE, MAX_THREADS_PER_BLOCK + 1, WARP_SIZE)
    threads = one_of(f"`threads` in `gw.cuda.{name}`", threads, counts, "a multiple of 32, up to 1024")
    if threads > fixed_block_size() + -fixed_block_size() % WARP_SIZE:
        raise ValueError(f"This barrier waits for {threads} threads, but the block has {fixed_block_size()}.")
    if is_static(number := as_index(number, "A barrier's number")):
        one_of("A barrier's number", number, range(1, _NAMED_BARRIERS), "from 1 to 15")
    require(is_right := (number >= 1) & (number < _NAMED_BARRIERS), "A barrier's number must be from 1 to 15")
    number = select(is_right, number, 1)
    freshness.note_store()
    if active().target.interpreted:
        call(_emulate_for_warp, number, threads, waits)
    else:
        active().emit("named_barrier", [value_of(number, u32)], threads=threads, waits=waits)


def _emulate_for_warp(number: Int, threads: int, waits: bool) -> None:
    synchronise("warp")
    if thread_rank() % WARP_SIZE == 0:
        ticket = _arrive(number, WARP_SIZE, threads)
        while waits and not _have_all_arrived(number, ticket):
            pass
    synchronise("warp")


def _emulate_for_block(blocks: int) -> None:
    synchronise("block")
    if thread_rank() == 0:
        ticket = _arrive(_FOR_THE_CLUSTER, 1, blocks)
        while not _have_all_arrived(_FOR_THE_CLUSTER, ticket):
            pass
    synchronise("block")


def emulate_warpgroup_barrier() -> None:
    """Wait for the warpgroup in the interpreter, whose warps otherwise go their own ways."""
    _emulate_for_warp(_NAMED_BARRIERS + thread_rank() // WARPGROUP_SIZE, WARPGROUP_SIZE, True)


@in_cpython
def _arrive(number: Int, count: int, total: int) -> Any:
    operands = [value_of(number, i64), value_of(count, i64)]
    return scalar(
        active().emit("barrier_arrive", operands, [i64], total=total, in_cluster=number is _FOR_THE_CLUSTER).result
    )


@in_cpython
def _have_all_arrived(number: Int, ticket: Int) -> Any:
    operands = [value_of(number, i64), value_of(ticket, i64)]
    return scalar(active().emit("barrier_test", operands, [bool_], in_cluster=number is _FOR_THE_CLUSTER).result)


@in_cpython
def cluster_size() -> int:
    return active().options.cluster or 1


def cluster_rank() -> Int:
    """This block's rank in its cluster."""
    return block_idx.x % cluster_size()


@in_cpython
def cluster_sync() -> None:
    """Wait for all threads of the cluster's blocks, and see what they have written."""
    cluster_rendezvous(fences=True)


@in_cpython
def cluster_rendezvous(fences: bool = False) -> None:
    """Wait for the cluster's blocks. A fence for all of them is slow, and barriers in memory do not need it."""
    freshness.note_store()
    if cluster_size() == 1:
        synchronise("block")
    elif active().target.interpreted:
        call(_emulate_for_block, cluster_size())
    else:
        if not fences:
            synchronise("block")
        active().emit("cluster_barrier", fences=fences)


@in_cpython
def elect() -> Bool:
    """True in one lane of the warp, always the same. All 32 make the call."""
    need("`gw.cuda.elect`", 90)
    return scalar(active().emit("elect", types=[bool_]).result)


@in_cpython
def setmaxnreg(count: int, grows: bool) -> None:
    """Change the registers of each thread in this warpgroup. To grow, it waits until others have given enough up."""
    need_hopper("`gw.cuda.setmaxnreg`")
    count = one_of("The count of `gw.cuda.setmaxnreg`", count, range(24, 257, 8), "a multiple of 8, from 24 to 256")
    if (threads := fixed_block_size()) % WARPGROUP_SIZE:
        raise ValueError(f"`gw.cuda.setmaxnreg` needs a block of whole warpgroups of 128 threads, not {threads}.")
    active().emit("setmaxnreg", count=count, grows=bool(one_of("`grows`", grows, (False, True), "True or False")))


@in_cpython
def barrier_count() -> Int:
    """Wait for the block, and give how many of its threads have not ended."""
    if active().target.interpreted:
        synchronise("block")
    return scalar(active().emit("barrier_count", types=[u32]).result)


@in_cpython
def warp_number() -> Int:
    """The warp's number in its block. What is worked out from it can stay in uniform registers."""
    number = active().emit("same_in_warp", [value_of(thread_rank() // WARP_SIZE, u32)], [u32]).result
    return scalar(value_of(scalar(number), i64)) % (MAX_THREADS_PER_BLOCK // WARP_SIZE)


@in_cpython
def grid_dependency_sync() -> None:
    """Let a kernel set itself up while the last one finishes. Every thread calls this before it uses global memory."""
    active().emit("grid_dependency_sync")
