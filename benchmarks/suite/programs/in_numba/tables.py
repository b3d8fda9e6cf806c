import numpy as np
from numba import int32 as i32
from numba import prange
from numba import uint32 as u32

from .common import helper, parallel

EMPTY = -1


@parallel
def distances(words, lengths, query, out):
    for w in prange(len(out)):
        row = np.empty(len(query) + 1, np.int32)
        for j in range(len(row)):
            row[j] = j
        for i in range(lengths[w]):
            letter, diagonal, left = words[i, w], row[0], i32(i + 1)
            row[0] = left
            for j in range(len(query)):
                above = row[j + 1]
                row[j + 1] = left = i32(min(diagonal + (letter != query[j]), above + 1, left + 1))
                diagonal = above
        out[w] = row[len(query)]


@helper
def find_slot(key, table):
    h = u32(key)
    h = u32((h ^ h >> 16) * 0x85EBCA6B)
    h = u32((h ^ h >> 13) * 0xC2B2AE35)
    slot = (h ^ h >> 16) & (len(table) - 1)
    while table[slot, 0] != EMPTY and table[slot, 0] != key:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@parallel
def clear_table(table):
    for i in prange(len(table)):
        table[i, 0], table[i, 1] = EMPTY, 0


@helper
def count_keys(keys, table):
    """On one core, for want of atomics."""
    for key in keys:
        slot = find_slot(key, table)
        table[slot, 0] = key
        table[slot, 1] += 1


@parallel
def look_up(keys, table, counts):
    for i in prange(len(keys)):
        counts[i] = table[find_slot(keys[i], table), 1]
