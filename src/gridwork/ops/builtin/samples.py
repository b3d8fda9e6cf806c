"""What `gridwork ops verify` and `tune` run the built-in ops on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch import placement
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.dispatch.declaring import op

SHAPES = (1, 7), (33, 100), (64, 1024), (1024, 1024)


def random(shape: tuple[int, ...], dtype: Any = np.float32, seed: int = 0) -> Tensor:
    """On the current context."""
    generator, kind = np.random.default_rng(seed), np.dtype(dtype).kind
    if kind in "iub":
        return _uploaded(generator.integers(kind != "b", 2 if kind == "b" else 30, shape).astype(dtype))
    values = generator.standard_normal(shape)
    return _uploaded((values + 1j * generator.standard_normal(shape) if kind == "c" else values).astype(dtype))


def _uploaded(array: np.ndarray) -> Tensor:
    source = transfers.from_host_data(array)
    transfers.copy(tensor := transfers.allocate(placement.ambient_queue(), source.dtype, source.shape), source)
    return tensor


def matrices(*dtypes: Any) -> Callable[[], Iterator[tuple[Any, ...]]]:
    """One argument of each type, at each size, and then as transposed views."""

    def samples() -> Iterator[tuple[Any, ...]]:
        for shape in SHAPES:
            yield tuple(random(shape, dtype, seed) for seed, dtype in enumerate(dtypes))
        yield tuple(random(SHAPES[1], dtype, seed).T for seed, dtype in enumerate(dtypes))

    return samples


def sampled_op(arguments: Callable[[Tensor], tuple[Any, ...]], rtol: float | None = None) -> Callable[[Any], Any]:
    """Declares the built-in op of a function's name. Each sample is the `arguments` for one matrix of `f32`."""

    def samples() -> Iterator[tuple[Any, ...]]:
        return (arguments(x) for (x,) in matrices("f4")())

    return lambda function: op(f"gridwork.{function.__name__}", samples=samples, rtol=rtol)(function)


def along_axes(dtype: Any = np.float32) -> Callable[[], Iterator[tuple[Any, ...]]]:
    """For an op whose second argument is an axis."""

    def samples() -> Iterator[tuple[Any, ...]]:
        for (x,) in matrices(dtype)():
            yield from ((x,), (x, 0), (x, 1))

    return samples
