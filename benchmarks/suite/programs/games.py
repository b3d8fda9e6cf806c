"""Random games, played to their ends."""

import numpy as np

import gridwork as gw

from ..case import Case, Launch, line, poisoned
from .common import Ints, program


def has_four(stones):
    """A board has seven bits for each column, of which the last stays empty."""
    pairs = [(stones & stones >> step, step) for step in (1, 6, 7, 8)]
    return any(two & two >> 2 * step for two, step in pairs)


@gw.kernel
def rollouts(seeds, games, scores: Ints):
    i = gw.global_idx.x
    if i < len(seeds):
        state, score = seeds[i], 0
        for _ in range(games):
            mover, taken = gw.u64(0), gw.u64(0)
            for move in range(42):
                state = state * 1664525 + 1013904223
                column = (state >> 16) % 7
                while taken >> (7 * column + 5) & 1:
                    column = (column + 1) % 7
                stone = (taken + (gw.u64(1) << 7 * column)) & ~taken
                if has_four(mover | stone):
                    score += 1 - 2 * (move % 2)
                    break
                mover, taken = taken ^ mover, taken | stone
        scores[i] = score


@program(100, 2**13, 2**20)
def connect_four(n, random):
    seeds, scores = random.integers(0, 2**32, n, np.uint32), poisoned(n, np.int32)
    return Case(f"{n:,} x 16", [Launch(rollouts, *line(n), (seeds, 16, scores), (n,))], (scores,), tolerance=0)
