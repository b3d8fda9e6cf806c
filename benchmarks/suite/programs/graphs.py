"""Graphs, as lists of each vertex's neighbours."""

import itertools

import numpy as np

import gridwork as gw

from ..case import Case, Launch, line, poisoned
from .common import Floats, Ints, program, untuned


def random_graph(n, degree, random):
    starts = np.int32(np.r_[0, random.integers(1, 2 * degree, n).cumsum()])
    return starts, random.integers(0, n, starts[-1], np.int32)


@gw.kernel
def bfs_levels(starts: Ints, columns: Ints, source, level: Ints):
    queues, sizes = gw.workspace(gw.i32, (2, len(level)), zeroed=False), gw.workspace(gw.i32, 3)
    gw.grid.fill(level, -1)
    if gw.grid.rank == 0:
        level[source], queues[0, 0], sizes[0] = 0, source, 1
    gw.grid.sync()
    depth = 0
    while (size := sizes[depth % 3]) > 0:
        now, later = queues[depth % 2], queues[1 - depth % 2]
        for i in gw.grid.range(size):
            for other in columns[starts[now[i]] : starts[now[i] + 1]]:
                if gw.atomic.load(level, other) < 0 and gw.atomic.compare_exchange(level, other, -1, depth + 1) < 0:
                    later[gw.atomic.add(sizes, (depth + 1) % 3, 1)] = other
        if gw.grid.rank == 0:
            sizes[(depth + 2) % 3] = 0
        gw.grid.sync()
        depth += 1


@program(500, 2**18, 2**22)
def breadth_first(n, random):
    """The whole search is one launch."""
    level, scratch = poisoned(n, np.int32), (np.zeros(2 * n, np.int32), np.zeros(3, np.int32), np.zeros(1, np.uint32))
    launch = Launch(bfs_levels, gw.AUTO, (256, 1), (*random_graph(n, 8, random), 0, level), (*scratch, n), True)
    return Case(f"{n:,}", [launch], (level,), tolerance=0)


@gw.kernel
def share_rank(rank: Floats, degrees: Ints, shares: Floats):
    i = gw.global_idx.x
    if i < len(rank):
        shares[i] = rank[i] / max(degrees[i], 1)


@gw.kernel
def gather_rank(starts: Ints, sources: Ints, shares: Floats, damping: gw.f32, rank: Floats):
    i = gw.global_idx.x
    if i < len(rank):
        total = sum(shares[j] for j in sources[starts[i] : starts[i + 1]])
        rank[i] = (1 - damping) / len(rank) + damping * total


@program(500, 2**17, 2**22)
def pagerank(n, random):
    starts, sources = random_graph(n, 12, random)
    degrees, first = np.int32(np.bincount(sources, minlength=n)), np.full(n, 1 / n, np.float32)
    rank, shares, launches = poisoned(n), poisoned(n), []
    for step in range(4):
        launches.append(Launch(share_rank, *line(n), (rank if step else first, degrees, shares), (n,)))
        launches.append(Launch(gather_rank, *line(n), (starts, sources, shares, 0.85, rank), (n,)))
    return Case(f"{n:,}", launches, (rank,))


@gw.kernel
def relax(starts: Ints, sources: Ints, lengths: Floats, distance: Floats, shorter: Floats):
    i = gw.global_idx.x
    if i < len(distance):
        best = distance[i]
        for k in range(starts[i], starts[i + 1]):
            best = min(best, distance[sources[k]] + lengths[k])
        shorter[i] = best


@program(500, 2**17, 2**22)
def shortest_paths(n, random):
    """Six rounds of Bellman and Ford's method, from one vertex in fifty."""
    starts, sources = random_graph(n, 8, random)
    lengths, first = random.random(len(sources), np.float32), np.float32(np.where(np.arange(n) % 50, 9, 0))
    rounds = [first, *[poisoned(n), poisoned(n)] * 3]
    launches = [Launch(relax, *line(n), (starts, sources, lengths, *pair), (n,)) for pair in itertools.pairwise(rounds)]
    return Case(f"{n:,}", launches, (rounds[-1],))


@gw.kernel
def common_neighbours(starts: Ints, columns: Ints, counts: Ints):
    i = gw.global_idx.x
    if i < len(counts):
        count = 0
        for other in columns[starts[i] : starts[i + 1]]:
            a, b, a_end, b_end = starts[i], starts[other], starts[i + 1], starts[other + 1]
            while a < a_end and b < b_end:
                mine, theirs = columns[a], columns[b]
                count += mine == theirs
                a, b = a + (mine <= theirs), b + (theirs <= mine)
        counts[i] = count


@untuned(500, 2**16, 2**21)
def triangles(n, random):
    """Each vertex's neighbours are sorted, and are among the next few hundred."""
    starts, counts = np.arange(n + 1, dtype=np.int32) * 12, poisoned(n, np.int32)
    columns = np.int32(np.sort((np.arange(n)[:, None] + random.integers(1, 30, (n, 12)).cumsum(1)) % n).ravel())
    launch = Launch(common_neighbours, *line(n), (starts, columns, counts), (n,))
    return Case(f"{n:,} x 12", [launch], (counts,), tolerance=0)
