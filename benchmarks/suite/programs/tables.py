"""Dynamic programming and hashing."""

import itertools

import numpy as np

import gridwork as gw

from ..case import Case, Launch, line, poisoned
from .common import Ints, program, untuned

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


@gw.kernel
def offer(best: Ints, weights: Ints, values: Ints, item, better: Ints):
    """Up to three of an item may be taken."""
    room = gw.global_idx.x
    if room < len(best):
        weight, value, most = weights[item], values[item], best[room]
        for count in range(1, 4):
            if count * weight <= room:
                most = max(most, best[room - count * weight] + count * value)
        better[room] = most


@program(700, 2**19, 2**25)
def knapsack(n, random):
    weights, values = random.integers(n // 100, n // 8, 12, np.int32), random.integers(1, 1000, 12, np.int32)
    rounds = [np.zeros(n, np.int32), *[poisoned(n, np.int32), poisoned(n, np.int32)] * 6]
    pairs = enumerate(itertools.pairwise(rounds))
    launches = [Launch(offer, *line(n), (best, weights, values, item, better), (n,)) for item, (best, better) in pairs]
    return Case(f"{n:,} x 12", launches, (rounds[-1],), tolerance=0)


def rotated(word, by):
    return word << by | word >> (32 - by)


@gw.kernel
def digest(messages: gw.Tensor[gw.u32, gw.DYNAMIC, 16], digests: gw.Tensor[gw.u32, gw.DYNAMIC, 5]):
    """SHA-1's compression of one block."""
    i = gw.global_idx.x
    if i < len(messages):
        w = gw.local(gw.u32, 16)
        w[:] = messages[i]
        a, b, c, d, e = start = [gw.u32(x) for x in (0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0)]
        for t in gw.unroll(range(80)):
            if t >= 16:
                w[t % 16] = rotated(w[(t - 3) % 16] ^ w[(t - 8) % 16] ^ w[(t - 14) % 16] ^ w[t % 16], 1)
            f = b & c | ~b & d if t < 20 else b & c | b & d | c & d if 40 <= t < 60 else b ^ c ^ d
            k = (0x5A827999, 0x6ED9EBA1, 0x8F1BBCDC, 0xCA62C1D6)[t // 20]
            a, b, c, d, e = rotated(a, 5) + f + e + k + w[t % 16], a, rotated(b, 30), c, d
        digests[i] = a + start[0], b + start[1], c + start[2], d + start[3], e + start[4]


@program(100, 2**17, 2**24)
def sha1(n, random):
    messages, digests = random.integers(0, 2**32, (n, 16), np.uint32), np.zeros((n, 5), np.uint32)
    return Case(f"{n:,}", [Launch(digest, *line(n), (messages, digests), (n,))], (digests,), tolerance=0)


@gw.kernel
def interpolate(knots, heights, queries, out):
    i = gw.global_idx.x
    if i < len(queries):
        x, low, high = queries[i], 0, len(knots) - 1
        while high - low > 1:
            middle = (low + high) // 2
            if knots[middle] <= x:
                low = middle
            else:
                high = middle
        out[i] = heights[low] + (heights[high] - heights[low]) * (x - knots[low]) / (knots[high] - knots[low])


@untuned(500, 2**19, 2**25)
def table_lookup(n, random):
    knots, out = np.float32(np.r_[0, (1 + random.random(4999)).cumsum()]), poisoned(n)
    arguments = knots, random.random(5000, np.float32), random.random(n, np.float32) * knots[-1], out
    return Case(f"{n:,} in 5,000", [Launch(interpolate, *line(n), arguments, (5000, n))], (out,))
