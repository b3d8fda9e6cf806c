"""What a kernel is compiled for, and with which options."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gridwork.core.dtypes import DType

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.

WARP_SIZE = 32
MAX_THREADS_PER_BLOCK = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCKS = 2**44
MAX_EXTENT = 2**56  # Leaves room for index arithmetic that cannot overflow.
# The most shared memory that a block can ask for, by compute capability.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
_SHARED_KIB_SINCE_AMPERE = 99  # The least, which serves for a GPU that is not listed.
CPU_SHARED_BYTES = 1 << 20
CPU_LINE_BYTES = 64  # Of its caches. It is also the longest row that a lane moves at once.


class dim3(NamedTuple):
    """The size of a grid or a block."""

    x: Any = 1
    y: Any = 1
    z: Any = 1


class ThreadGroup:
    """The base of every scope, by which a launch knows one without importing the library."""


class SwizzledTile(NamedTuple):
    """How an operand of `wgmma` lies in shared memory."""

    swizzle: int  # The bytes in a line.
    transposed: bool  # Whether a line runs across K, and not along it.
    panel_bytes: int  # If so, from the lines of some rows to those of the next.


class _Auto:
    """A size that the launch chooses: blocks of 256 threads, and as many of them as the device holds at once."""

    def __repr__(self) -> str:
        return "AUTO"

    def __reduce__(self) -> str:
        return "AUTO"


AUTO: Any = _Auto()


@dataclass(frozen=True)
class Target:
    """A kind of device and its architecture."""

    kind: str
    arch: str
    intrinsics: frozenset[str] = field(default=frozenset(), repr=False)  # Those that need no portable body.
    features: str = field(default="", repr=False)  # LLVM's list, for a CPU.
    is_gpu: bool = field(default=False, repr=False)  # Whether 32-bit integers and unrolling pay.
    fixed_block: bool = field(default=False, repr=False)  # Whether code is compiled for one shape of block.
    interpreted: bool = field(default=False, repr=False)  # Whether it runs unoptimised, with every index checked.
    hides_source: bool = field(default=False, repr=False)  # For a package: messages name only the parameters.
    emulates_warps: bool = field(default=False, repr=False)  # Whether a shuffle or a ballot may cost a barrier.
    loops_over_threads: bool = field(default=False, repr=False)  # If its driver does, more for each thread is no gain.
    may_lack_features: bool = field(default=False, repr=False)  # Whether only its device can say if it has `f64`, say.
    shared_bytes: int = field(default=0, repr=False)  # For a block, if it is not a CPU's or an NVIDIA GPU's.
    poses_as: str | None = field(default=None, repr=False)  # The kind that `gw.target` reports, if not its own.

    @property
    def apparent_kind(self) -> str:
        """The kind whose version of the library's code this runs."""
        return self.poses_as or self.kind

    @property
    def has_wide_accesses(self) -> bool:
        """Whether one thread's neighbouring elements can be moved at once."""
        return (self.is_gpu and not self.loops_over_threads) or self.poses_as == "cuda"

    @property
    def has_fma(self) -> bool:
        """Whether it has a fused multiply-add. Only the oldest x86 processors lack it."""
        features = self.features.split(",")
        return "-fma" not in features and (not self.arch.startswith("x86-64") or "+fma" in features)

    @property
    def capability(self) -> int:
        """A GPU's compute capability, such as 89; 0 for anything else."""
        return int(self.arch.removeprefix("sm_")) if self.apparent_kind == "cuda" else 0

    @property
    def max_shared_bytes(self) -> int:
        """The most that one block can have."""
        if self.shared_bytes:
            return self.shared_bytes
        return SHARED_KIB.get(self.capability, _SHARED_KIB_SINCE_AMPERE) * 1024 if self.capability else CPU_SHARED_BYTES

    def __str__(self) -> str:
        return f"{self.kind}:{self.arch}"


class Machine(NamedTuple):
    """A target, and what it takes to run its code."""

    kind: str
    arch: str
    platform: str  # For a CPU: its family and its operating system.
    features: tuple[str, ...]  # For a CPU, by LLVM's names.

    def __str__(self) -> str:
        return f"{self.kind}:{self.arch}" + f" on {self.platform}" * bool(self.platform)


@dataclass(frozen=True)
class Options:
    """The arguments of `gw.kernel`."""

    checked: bool = True
    fast_math: bool = False
    float: DType | None = None
    max_threads: int | None = None
    min_blocks: int | None = None
    max_registers: int | None = None
    cluster: int | None = None


# The scopes whose threads are all in one warp, and how many lanes each has.
LANE_SCOPES = {"warp": WARP_SIZE} | {f"group of {lanes} lanes": lanes for lanes in (1, 2, 4, 8, 16)}
MOST_RESIDENT_ON_HOST = 4096  # Blocks, on the CPU and `check`.
