"""Where a thread stands in its block, and its block in the grid."""

from __future__ import annotations

from gridwork.core.aliases import Bool, Int
from gridwork.core.target import MAX_BLOCKS, WARP_SIZE
from gridwork.lang.math.integers import ctz
from gridwork.lang.threads.indices import block_dim, block_idx, grid_dim, thread_rank
from gridwork.lang.threads.synchronisation import vote


def lane() -> Int:
    return thread_rank() % WARP_SIZE


def is_first_running_lane() -> Bool:
    return lane() == ctz(vote(True))


def warp_in_block() -> Int:
    return thread_rank() // WARP_SIZE


def block_size() -> Int:
    return block_dim.x * block_dim.y * block_dim.z


def groups_in_block(lanes: int) -> Int:
    return (block_size() + (lanes - 1)) // lanes


def size_of_group(lanes: int) -> Int:
    """How many threads this one's group has. The block's last may be short."""
    return max(min(block_size() - thread_rank() // lanes * lanes, lanes), 1)


def block_index() -> Int:
    return (block_idx.z * grid_dim.y + block_idx.y) * grid_dim.x + block_idx.x


def block_count() -> Int:
    return grid_dim.x * grid_dim.y * grid_dim.z


def at_most_a_grid(blocks: Int) -> Int:
    """`blocks`, capped at what any launch has. That shows the compiler that counts of threads are positive."""
    return min(blocks, MAX_BLOCKS)
