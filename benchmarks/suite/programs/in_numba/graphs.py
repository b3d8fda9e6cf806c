from numba import float32 as f32
from numba import prange

from .common import helper, parallel


@helper
def visit(starts, columns, level, i):
    found = 0
    for other in columns[starts[i] : starts[i + 1]]:
        if level[other] < 0:
            level[other] = level[i] + 1
            found += 1
    return found


@parallel
def expand(starts, columns, level, depth):
    """With no atomics there is no shared queue. Threads that race to a vertex write the same level."""
    found = 0
    for i in prange(len(level)):
        found += visit(starts, columns, level, i) if level[i] == depth else 0
    return found


def bfs_levels(starts, columns, source, level):
    level[:] = -1
    level[source], depth = 0, 0
    while expand(starts, columns, level, depth):
        depth += 1


@parallel
def share_rank(rank, degrees, shares):
    for i in prange(len(rank)):
        shares[i] = rank[i] / f32(max(degrees[i], 1))


@parallel
def gather_rank(starts, sources, shares, damping, rank):
    for i in prange(len(rank)):
        total = f32(0)
        for k in range(starts[i], starts[i + 1]):
            total += shares[sources[k]]
        rank[i] = (f32(1) - damping) / f32(len(rank)) + damping * total


@parallel
def relax(starts, sources, lengths, distance, shorter):
    for i in prange(len(distance)):
        best = distance[i]
        for k in range(starts[i], starts[i + 1]):
            best = min(best, distance[sources[k]] + lengths[k])
        shorter[i] = best


@parallel
def common_neighbours(starts, columns, counts):
    for i in prange(len(counts)):
        count = 0
        for other in columns[starts[i] : starts[i + 1]]:
            a, b, a_end, b_end = starts[i], starts[other], starts[i + 1], starts[other + 1]
            while a < a_end and b < b_end:
                mine, theirs = columns[a], columns[b]
                count += mine == theirs
                a, b = a + (mine <= theirs), b + (theirs <= mine)
        counts[i] = count
