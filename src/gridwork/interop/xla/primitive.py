"""The JAX primitive that stands for a launch: how it is run at once, batched, and lowered to XLA's custom call."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gridwork.core.dtypes import DType, find_dtype
from gridwork.core.errors import LaunchError, also_builtin
from gridwork.core.tensor.tensor import Tensor
from gridwork.interop.launches import Launch
from gridwork.interop.xla import calls, handler
from gridwork.jit.launch.native import library
from gridwork.jit.specs import StaticSpec

_TARGET = "gridwork"


@dataclass(frozen=True)
class Job:
    """A launch, with all of its arguments but the arrays. JAX compiles once for equal jobs."""

    name: str
    launch: Launch
    outputs: int  # How many of the arrays, which come first.
    tree: Any = field(repr=False)  # Of the arguments.
    constants: tuple[StaticSpec | None, ...]  # For each leaf. None is an array's place.
    no_derivative: str = field(repr=False)  # The error's message.
    batches: tuple[tuple[bool, ...], ...] = ()  # For each `vmap`, outermost first: which arrays have its axis.


def run(job: Job, arrays: Sequence[Any]) -> list[jax.Array]:
    """The outputs. The first of `arrays` are what they start as."""
    return _jitted(job, *vary_alike(arrays))


def vary_alike(arrays: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, mark each as differing between devices if any does. JAX then sums a shared one's gradient."""
    axes = [jax.typeof(array).mat.varying for array in arrays]
    every = frozenset().union(*axes)
    return [
        array if own == every else jax.lax.pcast(array, tuple(every - own), to="varying")
        for array, own in zip(arrays, axes, strict=True)
    ]


def element_type(name: str, dtype: Any) -> DType:
    found = find_dtype(dtype) if isinstance(dtype, np.dtype) else None
    if found is None:
        advice = " Pass `jax.random.key_data(key)`." if jnp.issubdtype(dtype, jax.dtypes.prng_key) else ""
        raise LaunchError(f"`{name}` has an array of {dtype}, which is not a type of number that kernels have.{advice}")
    return found


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _jitted(job: Job, *arrays: Any) -> list[jax.Array]:
    return _primitive.bind(*arrays, job=job)


def _results(*arrays: Any, job: Job) -> list[Any]:
    return [array.update(weak_type=False) for array in arrays[: job.outputs]]


def _no_derivative(*_: Any, job: Job) -> None:
    raise also_builtin(TypeError, job.no_derivative)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, job: Job) -> tuple[Any, list[int]]:
    """The batch's axis goes first, and the launch is made for each slice where it lies."""
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    moved = [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes, strict=True)]
    for place in range(job.outputs):
        if axes[place] is None:
            moved[place] = jax.lax.broadcast(moved[place], (size,))
    has_axis = tuple(place < job.outputs or axis is not None for place, axis in enumerate(axes))
    return _primitive.bind(*moved, job=replace(job, batches=(has_axis, *job.batches))), [0] * job.outputs


def _lower(platform: str, context: Any, *operands: Any, job: Job) -> Any:
    _register_handler()
    on_host, kinds = platform == "cpu", tuple((array.shape, array.dtype) for array in context.avals_in)
    tensors = [
        calls.template(shape, element_type(job.name, dtype), place < job.outputs, on_host)
        for place, (shape, dtype) in enumerate(kinds)
    ]
    client = None if on_host else jax.devices()
    if job.batches or job.tree.num_nodes != 1 + job.tree.num_leaves:
        call = calls.Call(job.name, functools.partial(_launch_slices, job, job.batches), tuple(tensors), client)
    else:  # With nothing to take apart or put together, no Python need run.
        call = calls.Call(job.name, job.launch, _arguments(job, tensors), client)
    lowering = jax.ffi.ffi_lowering(_TARGET, operand_output_aliases={place: place for place in range(job.outputs)})
    return lowering(context, *operands, call=np.int64(calls.register((job, kinds, platform), call)))


def _arguments(job: Job, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    remaining = iter(tensors)
    return job.tree.unflatten([next(remaining) if constant is None else constant.value for constant in job.constants])


def _launch_slices(job: Job, batches: tuple[tuple[bool, ...], ...], *tensors: Any) -> None:
    if not batches:
        job.launch(*_arguments(job, tensors))
        return
    for index in range(len(tensors[0])):
        slices = (
            tensor[index, ...] if has_axis else tensor for tensor, has_axis in zip(tensors, batches[0], strict=True)
        )
        _launch_slices(job, batches[1:], *slices)


@functools.cache
def _register_handler() -> None:
    """JAX keeps a registration until that platform's back end is loaded, if it ever is."""
    capsule = jax.ffi.pycapsule(library.address_of(handler.handle))
    for platform in ("cpu", "CUDA"):
        jax.ffi.register_ffi_target(_TARGET, capsule, platform=platform)
    atexit.register(calls.close)


_primitive = Primitive("gridwork_launch")
_primitive.multiple_results = True
_primitive.def_abstract_eval(_results)
ad.primitive_jvps[_primitive] = _no_derivative
batching.primitive_batchers[_primitive] = _batch
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_primitive, functools.partial(_lower, _platform), platform=_platform)


@_primitive.def_impl
def _run_at_once(*arrays: Any, job: Job) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _jitted(job, *arrays)
