"""What a benchmark is: launches on arrays, and a way to tell whether the results are right."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

SCALES = ("tiny", "cpu", "gpu")
THREADS = 256


class Launch(NamedTuple):
    """Each peer has a function with the kernel's name. It gets the same arguments, with tuples spread out."""

    kernel: Any
    grid: Any
    block: tuple
    arguments: tuple
    extents: tuple = ()  # What the C version is passed after the arguments: sizes, and its own scratch arrays.
    is_by_blocks: bool = False  # Whether a block's threads share out its work, so that one could do it all.


@dataclass
class Case:
    size: str
    launches: list[Launch]
    outputs: tuple  # The arguments that hold the results.
    verify: Callable | None = None  # Given the results, raises if they are wrong. Without it, the peers must agree:
    tolerance: float = 1e-4  # to this part of the largest result,
    share: float = 1.0  # in this share of the elements. It is under 1 where a last bit can send a path another way.

    def compare(self, results, others):
        for ours, theirs in zip(results, others, strict=True):
            ours, theirs = np.float64(ours), np.float64(theirs)
            assert np.ptp(theirs) > 0, "the results are all alike, or hold a NaN"
            share = np.mean(np.abs(ours - theirs) <= self.tolerance * np.abs(theirs).max())
            assert share >= self.share, f"only {share:.3%} of the results agree"


def registry():
    """A dict of functions from a scale to a `Case`, and a decorator that adds a function of a size to it."""
    cases = {}

    def case(*sizes):
        def register(make):
            cases[make.__name__] = lambda scale: make(sizes[SCALES.index(scale)], np.random.default_rng(0))
            return make

        return register

    return cases, case


def line(n, block=THREADS):
    """The grid and the block for `n` threads."""
    return (-(-n // block), 1), (block, 1)


def plane(width, height, block=(32, 8)):
    return (-(-width // block[0]), -(-height // block[1])), block


def poisoned(shape, dtype=np.float32):
    return np.full(shape, -12345 if np.dtype(dtype).kind == "i" else np.nan, dtype)
