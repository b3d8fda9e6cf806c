"""Dynamic programming and hashing."""

import numpy as np

import gridwork as gw

from ..case import Case, Launch, line, poisoned
from .common import Ints, program

LONGEST = 128


@gw.kernel
def distances(words, lengths: Ints, query, out: Ints):
    """The words are columns, so that neighbouring threads read neighbouring letters."""
    w = gw.global_idx.x
    if w < len(out):
        row = gw.local(gw.i32, LONGEST + 1)
        for j in range(len(query) + 1):
            row[j] = j
        for i in range(lengths[w]):
            letter, diagonal, left = words[i, w], row[0], gw.i32(i + 1)
            row[0] = left
            for j in range(len(query)):
                above = row[j + 1]
                row[j + 1] = left = min(diagonal + (letter != query[j]), above + 1, left + 1)
                diagonal = above
        out[w] = row[len(query)]


@program(100, 4096, 2**19)
def edit_distance(n, random):
    words, query = random.integers(0, 4, (100, n), np.uint8), random.integers(0, 4, 90, np.uint8)
    arguments = words, random.integers(80, 101, n, np.int32), query, poisoned(n, np.int32)
    return Case(f"{n:,}", [Launch(distances, *line(n, 128), arguments, (n, len(query)))], arguments[-1:], tolerance=0)


EMPTY = -1


def first_slot(key, size):
    h = gw.u32(key)
    h = (h ^ h >> 16) * 0x85EBCA6B
    h = (h ^ h >> 13) * 0xC2B2AE35
    return gw.i32(h ^ h >> 16) & (size - 1)


@gw.kernel
def clear_table(table: gw.Tensor[gw.i32, gw.DYNAMIC, 2]):
    i = gw.global_idx.x
    if i < len(table):
        table[i] = EMPTY, 0


@gw.kernel
def count_keys(keys: Ints, table: gw.Tensor[gw.i32, gw.DYNAMIC, 2]):
    i = gw.global_idx.x
    if i < len(keys):
        key = keys[i]
        slot = first_slot(key, len(table))
        while gw.atomic.compare_exchange(table, (slot, 0), EMPTY, key) not in (EMPTY, key):
            slot = (slot + 1) & (len(table) - 1)
        gw.atomic.add(table, (slot, 1), 1)


@gw.kernel
def look_up(keys: Ints, table: gw.Tensor[gw.i32, gw.DYNAMIC, 2], counts: Ints):
    i = gw.global_idx.x
    if i < len(keys):
        key = keys[i]
        slot = first_slot(key, len(table))
        while True:
            held, count = table[slot]
            if held in (EMPTY, key):
                break
            slot = (slot + 1) & (len(table) - 1)
        counts[i] = count


@program(512, 2**19, 2**24)
def hash_table(n, random):
    keys, queries = random.integers(0, 2 * n, (2, n), np.int32)
    table, counts = poisoned((2 * n, 2), np.int32), poisoned(n, np.int32)
    launches = [
        Launch(clear_table, *line(2 * n), (table,), (2 * n,)),
        Launch(count_keys, *line(n), (keys, table), (n, 2 * n)),
        Launch(look_up, *line(n), (queries, table, counts), (n, 2 * n)),
    ]
    return Case(f"{n:,}", launches, (counts,), tolerance=0)
