"""Operands whose products are exact."""

import numpy as np


def integers(shape, dtype=np.float32, seed=0):
    """Small enough that every type holds them, and their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def operands(m, n, k, dtype=np.float32):
    return integers((m, k), dtype, seed=1), integers((k, n), dtype, seed=2)


def exact(a, b):
    wide = np.complex128 if np.iscomplexobj(a) else np.float64
    return a.astype(wide) @ b.astype(wide)
