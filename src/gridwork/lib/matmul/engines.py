"""What a GPU's threads have to multiply a problem with: an instruction, registers, and a way to fetch operands."""

from __future__ import annotations

import math
from typing import NamedTuple

from gridwork.core.dtypes import DType, f32, f64, i64
from gridwork.core.layout.symbolic import surely
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.numbers.integer_facts import known_factor, upper_bound
from gridwork.lang.nvidia.hopper.groups import WARPGROUP_SIZE
from gridwork.lang.tensors.access import WIDEST
from gridwork.lang.threads.launch_bounds import fixed_block_size, registers_for_a_thread
from gridwork.lib.matmul.problem import Problem
from gridwork.lib.matmul.sources import is_global, is_k_major, is_shared
from gridwork.lib.tiles.plan.alignment import are_aligned
from gridwork.lib.tiles.precisions import tensor_core_type

LINE = 128  # Bytes: of the caches, of the widest swizzle, and of all of shared memory's banks.
LEAST_FOR_WGMMA = 64  # Of any extent.
_MOST_WARPGROUPS, _LEAST_REGISTERS = 4, 80


class Engine(NamedTuple):
    kind: str  # "wgmma", "mma" or "fma".
    dtype: DType  # In which it reads the operands. On tensor cores, `f32` stands for tf32.
    threads: int  # That hold a tile. They are the block's first, or one warp's.
    registers: int
    in_place: tuple[bool, bool]  # Whether `a`, and `b`, are read where they are.
    copier: str  # What stages the others: "tma", "cp.async" or "threads".

    @property
    def depth(self) -> int:
        """Of one instruction, along K."""
        return 32 // self.dtype.itemsize if self.kind != "fma" else 4


@in_cpython
def core_type(problem: Problem) -> DType | None:
    return tensor_core_type(problem.a.dtype, problem.b.dtype, problem.precision, active().target.capability)


@in_cpython
def has_chunks(operand: Tensor, if_unsure: bool = False) -> bool:
    """Whether its lines are contiguous, and start at multiples of 16 bytes. What the launch decides becomes a guard."""
    matrix = operand if is_k_major(operand) else operand.T
    if not (is_global(matrix) or is_shared(matrix)) or not surely(matrix.strides[1] == 1):
        return False
    starts = [value_of(number, i64) for number in (matrix._offset, matrix.strides[0])]
    size = matrix.dtype.itemsize
    return are_aligned(matrix._storage.address.value, starts, WIDEST // size, size, if_unsure)


@in_cpython
def must_be_turned(operand: Tensor) -> bool:
    """Whether `wgmma` and `ldmatrix` cannot read it as it lies. They transpose only 16-bit elements."""
    return operand.dtype.itemsize != 2 and not is_k_major(operand)


def _reads_well_in_place(operand: Tensor, dtype: DType, is_by_fma: bool) -> bool:
    if not is_shared(operand) or operand.dtype is not dtype or not has_chunks(operand):
        return False
    width, pitch = WIDEST // dtype.itemsize, known_factor(operand.strides[0 if is_k_major(operand) else 1])
    is_whole = known_factor(operand.shape[1]) % (width if is_by_fma else 2 * width) == 0
    is_whole = is_whole and (is_k_major(operand) or known_factor(len(operand)) % width == 0)
    has_conflicts = math.gcd(pitch * dtype.itemsize, LINE) > 2 * WIDEST and (is_k_major(operand) or not is_by_fma)
    return is_whole and not has_conflicts


def _suits_wgmma(problem: Problem) -> bool:
    dtype, is_large = core_type(problem), min(map(upper_bound, problem.shape)) >= LEAST_FOR_WGMMA
    are_readable = all(x.dtype is dtype and not must_be_turned(x) for x in (problem.a, problem.b.T))
    return active().target.capability == 90 and dtype is not f64 and is_large and are_readable


@in_cpython
def engine_of_warps(problem: Problem) -> Engine:
    dtype = core_type(problem)
    return Engine(
        "mma" if dtype else "fma", dtype or problem.total, WARP_SIZE, registers_for_a_thread(), (True, True), ""
    )


@in_cpython
def engine_of_blocks(problem: Problem, may_leave_threads_out: bool = True) -> Engine:
    kind, dtype, _, registers, *_ = engine_of_warps(problem)
    capability, threads, operands = active().target.capability, fixed_block_size(), (problem.a, problem.b.T)
    a, b = (bool(capability) and _reads_well_in_place(operand, dtype, kind == "fma") for operand in operands)
    staged = [operand for operand, is_in_place in zip(operands, (a, b), strict=True) if not is_in_place]
    copier = "threads"
    if capability >= 80 and all(is_global(x) and (x.dtype.itemsize >= 4 or has_chunks(x, True)) for x in staged):
        copier = "tma" if capability >= 90 and all(map(has_chunks, staged)) else "cp.async"
    crew = min(1 << threads.bit_length() - 1, _MOST_WARPGROUPS * WARPGROUP_SIZE) // WARPGROUP_SIZE * WARPGROUP_SIZE
    # Only TMA rounds to tf32 on the way, and a barrier for part of a block is too slow for each step of copying.
    is_fed = copier == "tma" or (dtype is not f32 and crew == threads and all(map(is_global, staged)))
    has_crew = crew == threads or (crew > 0 and may_leave_threads_out)
    if len(staged) == 2 and _suits_wgmma(problem) and is_fed and has_crew and registers >= _LEAST_REGISTERS:
        return Engine("wgmma", dtype, crew, registers, (a, b), copier)
    is_ragged = threads % WARP_SIZE and may_leave_threads_out and capability
    return Engine(kind, dtype, threads - threads % WARP_SIZE if is_ragged else threads, registers, (a, b), copier)
