"""Where a thread stands in its block, and its block in the grid."""

from __future__ import annotations

from typing import Any

from gridwork.core.target import MAX_BLOCKS, WARP_SIZE
from gridwork.lang.math.integers import ctz
from gridwork.lang.threads.indices import block_dim, block_idx, grid_dim, thread_rank
from gridwork.lang.threads.synchronisation import vote


def lane() -> Any:
    return thread_rank() % WARP_SIZE


def is_first_running_lane() -> Any:
    return lane() == ctz(vote(True))


def warp_in_block() -> Any:
    return thread_rank() // WARP_SIZE


def block_size() -> Any:
    return block_dim.x * block_dim.y * block_dim.z


def groups_in_block(lanes: int) -> Any:
    return (block_size() + (lanes - 1)) // lanes


def size_of_group(lanes: int) -> Any:
    """How many threads this one's group has. The block's last may be short."""
    return max(min(block_size() - thread_rank() // lanes * lanes, lanes), 1)


def block_index() -> Any:
    return (block_idx.z * grid_dim.y + block_idx.y) * grid_dim.x + block_idx.x


def block_count() -> Any:
    return grid_dim.x * grid_dim.y * grid_dim.z


def at_most_a_grid(blocks: Any) -> Any:
    """`blocks`, capped at what any launch has. That shows the compiler that counts of threads are positive."""
    return min(blocks, MAX_BLOCKS)
