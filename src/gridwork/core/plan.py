"""Everything that launching compiled code needs, as plain data."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gridwork.core.dtypes import DType
from gridwork.core.errors import Location
from gridwork.core.expression import Expression, apply, leaf

# Packages hold code that relies on all of these numbers, so a change to one needs a new package format.
# The words of a queue's status block, through which kernels report faults and print.
FAULT_LOCK, FAULT_RECORD, PRINT_USED, PRINT_BUFFER, PRINT_CAPACITY, STATUS_WORDS = range(6)
# A record is the kernel's number, the site's, the block's three indices and the thread's, then the values.
RECORD_HEADER_WORDS = 8
MAX_RECORD_VALUES = 504
# While a fault record's last word, which no values reach, is `HOLD`, the failed thread keeps a CUDA kernel from ending.
HOLD_WORD, HOLD, MOST_HOLD_NANOSECONDS = RECORD_HEADER_WORDS + 6 + MAX_RECORD_VALUES - 1, 0x686F6C64, 10**9
# The words of a CPU job. The counter that workers share has a cache line to itself. The parameters come last.
JOB_NEXT_BLOCK, JOB_STOP, JOB_CHUNK, JOB_GRID = 0, 8, 9, 10
# For blocks that take turns: the bytes of scratch memory that each has, and a function that gives up the processor.
JOB_BLOCK_BYTES, JOB_YIELD, JOB_BLOCK, JOB_PARAMETERS = 13, 14, 15, 18
# If this word is not 0, it is where the workers' memories lie one after another, so that each can run any
# block. The last `BLOCK_STATE_BYTES` before each block's shared memory must then start with a word of zeros.
JOB_ALL_BLOCKS, BLOCK_STATE_BYTES = 1, 64


class Field(NamedTuple):
    """A run-time number in a message."""

    dtype: DType
    conversion: str = ""  # As in an f-string: "", "s", "r" or "a".
    spec: str = ""


@dataclass(frozen=True)
class Site:
    """A place in a kernel that prints, or that can fail."""

    error: type[Exception] | None  # None for a print.
    message: tuple[str | Field | Expression, ...]  # A `print` or `fail` has fields; a check has expressions.
    location: Location | None


MAX_PARAMETER_BYTES, TENSOR_MAP_BYTES = 4096, 128  # On CUDA.
SMALL = 2**29  # Sums of a few such numbers fit in 32 bits.
SMALL_GRID = 2**23
TOO_LARGE = 2**62  # The size of memory with a negative extent, or with more bytes than this.
WORTH_SHARING = 1 << 16  # Threads, times their trips round loops. Fewer are done before another core has woken.


class Limits(NamedTuple):
    """What some compiled code assumes. Along each axis, it also assumes at most `SMALL` threads."""

    small: tuple[int, ...]  # The parameters that are at most `SMALL` in size.
    block: tuple[int, int, int]

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def tests(self) -> tuple[Expression, ...]:
        """All are true of a launch that is within the limits."""
        grid, block = leaf("grid_dim", 0), [leaf("block_dim", axis) for axis in range(3)]
        bounds = [(grid, SMALL_GRID), (apply("mul", grid, block[0]), SMALL), *zip(block, self.block, strict=True)]
        small = (apply("inrange", apply("add", leaf("parameter", at), SMALL), 2 * SMALL + 1) for at in self.small)
        return *(apply("le", *bound) for bound in bounds), *small

    def admit(self, parameters: Any, grid: Any, block: Any) -> bool:
        """A parameter or a grid that is None is not known yet, and passes."""
        known = [number or 0 for number in parameters]
        return all(test.evaluate(known, grid or (1, 1, 1), block) for test in self.tests())


class Allocation(NamedTuple):
    """One call of `gw.shared` or `gw.workspace`."""

    extents: tuple[Expression, ...]
    itemsize: int
    location: Location | None


class Workspace(NamedTuple):
    """Global memory that lasts for one launch."""

    allocations: tuple[Allocation, ...]
    zeroed_bytes: Expression  # These come first.
    total_bytes: Expression


class TensorMap(NamedTuple):
    """Describes a view of global memory to a GPU's tensor memory accelerator, which moves one `box` of it at a time."""

    dtype: DType
    box: tuple[int, ...]
    swizzle: int  # The bytes in a line of the box, or 0 for none.
    rounds_to_tf32: bool
    is_usable: Expression
    offset: Expression  # In elements, as the strides are.
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]  # All but the last, which is 1.

    def __repr__(self) -> str:
        return f"<{self.dtype} box={self.box} swizzle={self.swizzle}>"


class PlacedMap(NamedTuple):
    map: TensorMap
    base: int | Expression  # A parameter's place, or an offset in bytes into the workspace.


@dataclass(frozen=True)
class LaunchPlan:
    """Compiled code takes `parameters`, the addresses of its workspace and the queue's status block, its number, and
    its `tensor_maps`.
    """

    name: str
    parameters: tuple[DType | None, ...]  # None is an address.
    written: frozenset[int]  # The addresses that the kernel may write through.
    exposed: frozenset[int]  # Those that inline assembly is given, which it may or may not write through.
    guards: tuple[tuple[Expression, Any], ...]  # The code is right only while each has this value.
    limits: Limits | None
    shared: tuple[Allocation, ...]
    shared_bytes: Expression
    workspace: Workspace | None
    needs_residency: bool  # Whether all blocks must run at once.
    starts_early: bool  # Whether it waits by itself for the launch ahead of it.
    spins: bool  # Whether a block may be waiting, in a loop, for another.
    sites: tuple[Site, ...]
    reported: tuple[int, ...]  # The parameters that follow the grid's and block's sizes in a check's record.
    prints: bool
    loops: tuple[tuple[Expression, ...], ...] | None  # The most trips of each nest's loops. None if that is not known.
    max_threads: int | None
    cluster: int  # How many blocks run side by side, as one cluster.
    tensor_maps: tuple[PlacedMap, ...]
    features: tuple[tuple[str, Location | None], ...] = ()  # Those that a device may lack, with their first uses.
    read: frozenset[int] = frozenset()  # The addresses that it may read through. A package does not say.

    # The rules of a launch, which every kind of launcher evaluates.

    @functools.cached_property
    def shared_size(self) -> Expression:
        return _size(self.shared_bytes, self.shared) if self.shared else leaf("constant", 0)

    @functools.cached_property
    def workspace_size(self) -> Expression:
        return _size(self.workspace.total_bytes, self.workspace.allocations) if self.workspace else leaf("constant", 0)

    @functools.cached_property
    def is_brief(self) -> Expression:
        """Whether a launch on the CPU ends too soon to need other cores, or Ctrl-C."""
        if self.loops is None or self.needs_residency or self.spins:
            return leaf("constant", 0)
        threads = _bounded_product(leaf(name, axis) for name in ("grid_dim", "block_dim") for axis in range(3))
        trips = functools.reduce(
            functools.partial(apply, "add"), map(_bounded_product, self.loops), leaf("constant", 0)
        )
        return apply("lt", _bounded_product([threads, trips]), WORTH_SHARING)

    def requires(self, most_shared: int, most_memory: int) -> list[tuple[Expression, str]]:
        """What must be true of a launch on a device with these limits, each with the name of what is at fault."""
        tests = [(apply("le", self.shared_size, most_shared), "shared")]
        tests.append((apply("le", self.workspace_size, most_memory), "workspace"))
        if self.cluster > 1:
            tests.append((apply("eq", apply("mod", leaf("grid_dim", 0), self.cluster), 0), "cluster"))
        return tests


def _size(total: Expression, allocations: Iterable[Allocation]) -> Expression:
    """If an extent is negative or huge, the total may have wrapped, so each part counts too."""
    for allocation in allocations:
        size = leaf("constant", allocation.itemsize)
        for extent in allocation.extents:
            fits = apply("le", size, apply("floordiv", TOO_LARGE, apply("max", extent, 1)))
            size = apply("select", fits, apply("mul", size, extent), TOO_LARGE)
            total = apply("select", apply("lt", extent, 0), TOO_LARGE, total)
        total = apply("max", total, size)
    return total


def _bounded_product(factors: Iterable[Expression]) -> Expression:
    """It stops at `WORTH_SHARING`, and takes each factor to be at least 1."""
    product = leaf("constant", 1)
    for factor in factors:
        bounded = apply("min", apply("max", factor, 1), WORTH_SHARING)
        product = apply("min", apply("mul", product, bounded), WORTH_SHARING)
    return product


@dataclass(frozen=True)
class Binary:
    """What a target makes of a kernel."""

    image: bytes  # PTX, an object file, or whatever else a target hands to its runtime.
    scratch_bytes: int = 0  # On the CPU, what a block needs beside its shared memory.
    work_bytes: int = 0  # And what a worker needs, however many blocks it runs.
    interpret: Any = None  # For the `check` device, the function that carries out a launch.
