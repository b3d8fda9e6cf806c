"""`gw.ceildiv`. Most programs size their grids with it, so it is apart from the rest of the language."""

from __future__ import annotations

from gridwork.core.aliases import Int


def ceildiv(a: Int, b: Int) -> Int:
    """`a / b` rounded up, for integers. It works on the host and in kernels."""
    quotient = a // b
    return quotient + (quotient * b != a)
