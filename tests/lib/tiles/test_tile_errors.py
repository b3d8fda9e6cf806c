"""Misuse of tiles is an error that says what is wrong, at the user's line."""

import numpy as np
import pytest
from numpy_tiles import launch

import gridwork as gw

pytestmark = [
    pytest.mark.no_ptxas,
    pytest.mark.usefixtures("ctx"),
    pytest.mark.parametrize("ctx", ["check"], indirect=True),
]


def assigns_what_fetch_reads(s, x, t, n):
    for _, _ in s.pipeline(range(n), lambda i: s.load(x[n:], (4, 4))):
        n += 1


def stores_in_fetch(s, x, t, n):
    for _ in s.pipeline(range(n), lambda i: s.store(x, t)):
        pass


def fetches_no_tile(s, x, t, n):
    for _ in s.pipeline(range(n), lambda i: x[i]):
        pass


def changes_shape(s, x, t, n):
    for _ in range(n):
        t = t[:2] if len(t) > 2 else t
    s.store(x, t)


def assigns_an_element(s, x, t, n):
    t[0, 0] = 1


def assigns_a_tile(s, x, t, n):
    x[:4, :4] = t


MISUSES = {
    "view of rank 2": lambda s, x, t, n: s.load(x, 4),
    "known while compiling": lambda s, x, t, n: s.load(x, (n, 4)),
    "cannot have the shape": lambda s, x, t, n: t[2:2],
    "`at` needs 2 offsets": lambda s, x, t, n: s.load(x, (4, 4), at=1),
    "tile of bools": lambda s, x, t, n: s.store(x, t, mask=t),
    "does not broadcast": lambda s, x, t, n: s.store(x, t, mask=s.arange(3) > 0),
    "of integers, of rank 1": lambda s, x, t, n: s.store(x, t, rows=t[0]),
    "Make one with `scope.full`": lambda s, x, t, n: s.store(x, 1.0),
    "gw.local": lambda s, x, t, n: s.load(gw.local(gw.f32, 4), 4),
    "do not broadcast": lambda s, x, t, n: t + t[:3],
    "Load it with `scope.load`": lambda s, x, t, n: t + x,
    "neither true nor false": lambda s, x, t, n: 1 if t > 0 else 2,
    "index must be known": lambda s, x, t, n: t[n],
    "out of bounds": lambda s, x, t, n: t[4],
    "Cannot reshape": lambda s, x, t, n: t.reshape(3, -1),
    "cannot multiply": lambda s, x, t, n: t @ t[:3],
    "`precision`": lambda s, x, t, n: s.dot(t, t, precision="high"),
    "cannot be joined": lambda s, x, t, n: np.concatenate([t, t[:, :2]]),
    "axis": lambda s, x, t, n: t.sum(2),
    "must give 2 numbers": lambda s, x, t, n: gw.scan((t, t), lambda a, b: a[0]),
    "cannot be used in": lambda s, x, t, n: gw.warp.store(x, t),
    "Tiles belong to": lambda s, x, t, n: gw.grid.zeros(4),
    "function of a tile's elements": lambda s, x, t, n: t.map(lambda a: s.sum(a)),
    "only in a loop": lambda s, x, t, n: list(s.pipeline(range(2), lambda i: t)),
    "`stages` is from": lambda s, x, t, n: s.pipeline(range(2), lambda i: t, 0),
    "variable that its `fetch` reads": assigns_what_fetch_reads,
    "cannot store": stores_in_fetch,
    "gives a tile or a tuple": fetches_no_tile,
    "one shape on every path": changes_shape,
    "cannot be changed": assigns_an_element,
    "scope.store": assigns_a_tile,
}


@pytest.mark.parametrize("words", MISUSES)
def test_misuse(words):
    with pytest.raises(gw.CompileError) as caught:
        launch(lambda s, x, n: MISUSES[words](s, x, s.load(x, (4, 4)), n), np.zeros((4, 4), np.float32), 2)
    assert words in caught.value.message and __file__ in str(caught.value)


def swaps_in_some_threads(s, x):
    a, b = s.arange(64), s.arange(64) * 2
    for _ in range(s.rank % 2):
        a, b = b, a
    s.store(x, a)


@pytest.mark.parametrize(
    "function",
    [
        lambda s, x: s.store(x, s.arange(64)) if s.rank < 32 else None,
        lambda s, x: s.store(x, s.load(x[s.rank :], 64)),
        lambda s, x: s.store(x, s.arange(64) + s.rank),
        lambda s, x: s.store(x, (s.arange(64), s.arange(64) * 2)[s.rank % 2]),
        swaps_in_some_threads,
    ],
    ids=["branch", "view", "number", "choice", "loop"],
)
def test_threads_must_agree(function):
    with pytest.raises(gw.Error, match="thread"):
        launch(function, np.zeros(64), block=64)
