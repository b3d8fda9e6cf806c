from numba import prange
from numba import uint32 as u32

from .common import helper, parallel


@helper
def has_four(stones):
    for step in (1, 6, 7, 8):
        pairs = stones & stones >> step
        if pairs & pairs >> 2 * step:
            return True
    return False


@parallel
def rollouts(seeds, games, scores):
    for i in prange(len(seeds)):
        state, score = seeds[i], 0
        for _ in range(games):
            mover = taken = 0
            for move in range(42):
                state = u32(state * 1664525 + 1013904223)
                column = (state >> 16) % 7
                while taken >> (7 * column + 5) & 1:
                    column = (column + 1) % 7
                stone = (taken + (1 << 7 * column)) & ~taken
                if has_four(mover | stone):
                    score += 1 - 2 * (move % 2)
                    break
                mover, taken = taken ^ mover, taken | stone
        scores[i] = score
