"""Everything that launching compiled code needs, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from gridwork.core.arithmetic import compute
from gridwork.core.dtypes import DType
from gridwork.core.errors import Location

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


@dataclass(frozen=True)
class Expression:
    """A number computed at launch. Each step is (operation, type, *earlier steps), or a leaf.

    The leaves are ("constant", type, number), ("parameter", type, index), and ("block_dim" or "grid_dim", type, axis).
    """

    steps: tuple[tuple[Any, ...], ...]

    def evaluate(self, parameters: Any, grid: Any, block: Any) -> Any:
        leaves = {"parameter": parameters, "grid_dim": grid, "block_dim": block}
        results: list[Any] = []
        for name, dtype, *operands in self.steps:
            if name == "constant":
                results.append(operands[0])
            elif name in leaves:
                results.append(leaves[name][operands[0]])
            else:
                results.append(compute(name, dtype, *(results[step] for step in operands)))
        return results[-1]

    def leaves(self, name: str) -> list[int]:
        """The indices of the parameters, or the axes, that this reads."""
        return [step[2] for step in self.steps if step[0] == name]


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


class Limits(NamedTuple):
    """What some compiled code assumes. Along each axis, it also assumes at most `SMALL` threads."""

    small: tuple[int, ...]  # The parameters that are at most `SMALL` in size.
    block: tuple[int, int, int]

    def admit(self, parameters: Any, grid: Any, block: Any) -> bool:
        """A parameter or a grid that is None is not known yet, and passes."""
        for place in self.small:
            if abs(parameters[place] or 0) > SMALL:
                return False
        if grid is not None and (grid[0] > SMALL_GRID or grid[0] * block[0] > SMALL):
            return False
        return block[0] <= self.block[0] and block[1] <= self.block[1] and block[2] <= self.block[2]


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


@dataclass(frozen=True)
class Binary:
    """What a target makes of a kernel."""

    image: bytes  # PTX, an object file, or whatever else a target hands to its runtime.
    scratch_bytes: int = 0  # On the CPU, what a block needs beside its shared memory.
    work_bytes: int = 0  # And what a worker needs, however many blocks it runs.
    interpret: Any = None  # For the `check` device, the function that carries out a launch.
