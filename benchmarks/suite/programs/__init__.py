"""Whole programs, by kind. `in_c/` and `in_numba/` have the peers of each module.

Each program is a function from a size and a NumPy generator to a `Case`, as in `particles.sph(1000, random)`.
`UNTUNED` has those that were written after the compiler had been tuned on the others.
"""

from . import games, graphs, grids, images, particles, rows, sampling, solvers, tables
from .common import PROGRAMS, UNTUNED

__all__ = [
    "PROGRAMS",
    "UNTUNED",
    "games",
    "graphs",
    "grids",
    "images",
    "particles",
    "rows",
    "sampling",
    "solvers",
    "tables",
]
