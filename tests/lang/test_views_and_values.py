"""Views, values and numbers where paths meet; small tensors as indices; and atomics of vectors."""

from typing import NamedTuple

import numpy as np
import pytest
from invalid_programs import marked, refusal_of

import gridwork as gw

RANDOM = np.random.default_rng(2)


def meetings(x, count):
    normal = x[0]
    if count > 1:
        normal = -normal
    place, total, inner, last = x[1], 0, 0, 0.5
    for k in range(count):
        place = place + x[k]
        total += x[k]
        last = x[k]
        for j in range(k):
            inner = inner + x[j] * 0.5
    total *= 2
    inner = inner + sum(x[k] for k in range(count))
    widened = np.ones(x.shape[1], np.int32)
    row = np.stack([normal, normal * 3])[1]
    while widened.sum() < count * 9:
        widened, row = widened * 1.5, row + 1
    if count == 2:
        maybe = x[count]
    if count == 3:
        maybe = normal * 2
    return normal, place, total, inner, last, widened, row, maybe if 2 <= count <= 3 else 0


def record(x, out, count):
    for place, result in enumerate(meetings(x, count)):
        out[place] = result


@pytest.mark.parametrize("width", [3, pytest.param(5, marks=pytest.mark.no_ptxas)])
def test_views_and_values_meet(ctx, width):
    x, (got, wanted) = RANDOM.integers(-9, 9, (4, width)).astype(np.float32), np.zeros((2, 4, 8, width), np.float32)
    gw.kernel(lambda x, out: record(x, out[gw.thread_idx.x], gw.thread_idx.x))[1, 4](x, got)
    for count in range(4):
        record(x, wanted[count], count)
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.no_ptxas
def test_a_view_is_read_where_it_meets_a_value_and_views_stay_views(ctx):
    @gw.kernel
    def read(x, flag, out):
        value, view = -x[0] if flag else x[0], x[0] if flag else x[1]
        x[0] = 7
        view += 1
        out[:] = value

    x, out = np.ones((2, 3), np.float32), np.zeros(3, np.float32)
    read[1, 1](x, False, out)
    assert x[:, 0].tolist() == [7, 2] and (out == 1).all()


class Hit(NamedTuple):
    distance: gw.f32
    normal: gw.Tensor[gw.f32, 2]


def test_a_reference_meets_a_struct(ctx):
    @gw.kernel
    def nearest(hits):
        best = Hit(np.inf, np.zeros(2))
        for hit in hits[1:]:
            if hit.distance < best.distance:
                best = hit
        hits[0] = best

    hits = ctx.tensor([Hit(0, (0, 0)), Hit(3, (1, 2)), Hit(2, (3, 4)), Hit(5, (5, 6))], Hit)
    nearest[1, 1](hits)
    assert hits["normal"].numpy()[0].tolist() == [3, 4]


def indexed(x, corners, out):
    v = x[1] * 1
    v[v < 0] = 0
    v[[0, -1]] = v[[-1, 0]]
    x[corners] += v
    cube = x.reshape(2, 2, 3)
    results = x[corners], x[corners, 1:], x[:, [2, 0]], cube[[1, 0], :, [0, 2]], cube[..., [[1]]], cube[0, :, [1, 0, 1]]
    for place, result in enumerate(results):
        out[place, : result.size] = result.ravel() * result.shape[0]


def test_small_tensors_as_indices(ctx):
    got, wanted = ((np.arange(-4.0, 8).reshape(4, 3), np.int32([3, 0]), np.zeros((6, 8))) for _ in range(2))
    indexed(*wanted)
    gw.kernel(indexed)[1, 1](*got)
    np.testing.assert_array_equal(got[2], wanted[2])


def test_atomics_of_vectors(ctx):
    @gw.kernel
    def scatter(x, edges, force, bounds, tickets):
        i = gw.thread_idx.x
        d = x[edges[i, 0]] - x[edges[i, 1]]
        gw.atomic.add(force[0], edges[i, 0], d)
        gw.atomic.sub(force[0], edges[i, 1], d)
        gw.atomic.add(force[1], edges[i], [d, -d])
        gw.atomic.max(bounds, ..., d)
        tickets[i + 1] = gw.atomic.add(tickets, 0, (1, 2))

    x, edges = RANDOM.integers(-9, 9, (5, 3)).astype(np.float32), RANDOM.integers(0, 5, (40, 2))
    force, bounds, tickets = np.zeros((3, 5, 3), np.float32), np.zeros(3, np.float32), np.zeros((41, 2), np.int32)
    scatter[1, 40](x, edges, force, bounds, tickets)
    d = x[edges[:, 0]] - x[edges[:, 1]]
    np.add.at(force[2], edges, np.stack([d, -d], 1))
    assert (force == force[2]).all() and (bounds == d.max(0)).all()
    assert (np.sort(tickets, 0) == np.outer(range(41), (1, 2))).all()


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("v = t if flag else -t\nv[0] = 1", "`.copy()`"),
        ("v = m[0]\nfor _ in range(n):\n    v = v + t\nv *= 2", "`p = p + v`"),
        ("v = np.zeros(3)\nif flag:\n    v = np.zeros(2)\nt[0] = v[0]", "shape (3,)"),
        ("v = 0\nif flag:\n    v = t[: ints[0]]\nprint(v)", "a number on one path"),
        ("v = np.zeros(3)\nif flag:  #\n    v = t\nprint(v)", "(4,)"),
        ("t[t > 0]", "np.where"),
        ("t[t]", "astype"),
        ("m[: ints[0], [0, 1]]", "t[tuple(coordinates)]"),
        ("gw.atomic.add(m, 0, (1, 2))", "cannot be broadcast"),
        ("gw.atomic.exchange(m, 0, t)", "one number"),
        ("np.linalg.eig(m)", "eigh"),
        ("np.median(t)", "Write it out"),
        ("np.median((1, 2))", "gw.comptime"),
    ],
)
@pytest.mark.no_ptxas
def test_refusals(statement, words):
    assert words in refusal_of(marked(statement)).message


@pytest.mark.parametrize(
    ("statement", "word"),
    [
        ("math.sin(t[: ints[0]] + 1)", "Expression"),
        ("sum(m[k, : ints[0]] for k in range(n))", "strip"),
        ("zip(t, t).first", "item_at"),
        ("gw.block.matmul(m, m, m, epilogue=lambda v: v)", "collectives"),
        ("def down(k):\n    return down(k - 1) if k else 0  #\ndown(n)", "comptime"),
    ],
)
@pytest.mark.no_ptxas
def test_errors_keep_to_the_users_words(statement, word):
    assert word not in refusal_of(marked(statement)).message
