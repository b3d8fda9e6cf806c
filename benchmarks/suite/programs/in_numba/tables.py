import numpy as np
from numba import int32 as i32
from numba import prange
from numba import uint32 as u32

from .common import PARTS, helper, parallel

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


@parallel
def offer(best, weights, values, item, better):
    weight, value = weights[item], values[item]
    for room in prange(len(best)):
        most = best[room]
        for count in range(1, 4):
            if count * weight <= np.int64(room):
                most = max(most, i32(best[np.uint64(np.int64(room) - count * weight)] + count * value))
        better[room] = most


@helper
def rotated(word, by):
    return u32(word << by | word >> (32 - by))


START = tuple(map(np.uint32, (0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0)))


@parallel
def digest(messages, digests):
    for part in prange(PARTS):
        w = np.empty(80, np.uint32)
        for i in range(len(messages) * part // PARTS, len(messages) * (part + 1) // PARTS):
            for t in range(16):
                w[t] = messages[i, t]
            for t in range(16, 80):
                w[t] = rotated(u32(w[t - 3] ^ w[t - 8] ^ w[t - 14] ^ w[t - 16]), 1)
            a, b, c, d, e = START
            for t in range(20):
                a, b, c, d, e = (
                    u32(rotated(a, 5) + u32(b & c | ~b & d) + e + 0x5A827999 + w[t]),
                    a,
                    rotated(b, 30),
                    c,
                    d,
                )
            for t in range(20, 40):
                a, b, c, d, e = u32(rotated(a, 5) + u32(b ^ c ^ d) + e + 0x6ED9EBA1 + w[t]), a, rotated(b, 30), c, d
            for t in range(40, 60):
                f = u32(b & c | b & d | c & d)
                a, b, c, d, e = u32(rotated(a, 5) + f + e + 0x8F1BBCDC + w[t]), a, rotated(b, 30), c, d
            for t in range(60, 80):
                a, b, c, d, e = u32(rotated(a, 5) + u32(b ^ c ^ d) + e + 0xCA62C1D6 + w[t]), a, rotated(b, 30), c, d
            for j, word in enumerate((a, b, c, d, e)):
                digests[i, j] = word + START[j]


@parallel
def interpolate(knots, heights, queries, out):
    for i in prange(len(queries)):
        x, low, high = queries[i], 0, len(knots) - 1
        while high - low > 1:
            middle = (low + high) >> 1
            low, high = (middle, high) if knots[middle] <= x else (low, middle)
        out[i] = heights[low] + (heights[high] - heights[low]) * (x - knots[low]) / (knots[high] - knots[low])
