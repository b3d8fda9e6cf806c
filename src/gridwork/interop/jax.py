"""Launches as JAX functions, which work under `jit`, `grad`, `vmap` and `scan`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gridwork.core.errors import also_builtin
from gridwork.core.target import AUTO
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.type_hints import signature_of
from gridwork.interop.launches import Launch, as_backward, as_launch, pull_back
from gridwork.interop.xla import primitive
from gridwork.jit.specs import StaticSpec

__all__ = ["custom_op"]

_NUMBERS = ("int", "float", "bool", "complex")


def custom_op(
    launch: Launch, *, backward: Launch | None = None, backward_takes_outputs: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a JAX function from one that gives its outputs' shapes and types, as `jax.ShapeDtypeStruct`s.

    The outputs start as zeros, and `launch(*outputs, *inputs)` fills them. It is `kernel[grid, block]`, or any function
    that launches kernels. Each array reaches it as a `gw.Tensor` over XLA's own buffer, and the inputs are read-only.

    `backward(*input_grads, *output_grads, *inputs)` fills one gradient for each parameter that is an array. They start
    as zeros, and are None for integer and absent arrays. With `backward_takes_outputs`, the outputs follow the inputs.
    With `backward=gw.AUTO` it is derived from `launch`.
    """
    launch = as_launch("launch", launch)
    backward = as_backward(backward, backward_takes_outputs)

    def declare(describe: Callable[..., Any]) -> Callable[..., Any]:
        op = _Op(describe, launch, backward, backward_takes_outputs)

        @functools.wraps(describe)
        def call(*args: Any, **kwargs: Any) -> Any:
            return op.call(args, kwargs)

        return call

    return declare


class _Op:
    def __init__(self, describe: Callable[..., Any], launch: Launch, backward: Any, takes_outputs: bool) -> None:
        self.describe, self.launch, self.backward, self.takes_outputs = describe, launch, backward, takes_outputs
        self.name, self.signature = getattr(describe, "__name__", "op"), signature_of(describe)
        kinds = {parameter.kind for parameter in self.signature.parameters.values()}
        if kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}:
            raise also_builtin(TypeError, f"`{self.name}` must name each parameter. One may take a tuple of arrays.")

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments.update({name: _as_input(value) for name, value in bound.arguments.items()})
        inputs, described = tuple(bound.arguments.values()), self.describe(*bound.args, **bound.kwargs)
        outputs = tuple(described) if type(described) in (tuple, list) else (described,)
        if not jax.tree.leaves(outputs) or not all(hasattr(x, "shape") for x in jax.tree.leaves(outputs)):
            raise also_builtin(
                TypeError, f"`{self.name}` must give a `jax.ShapeDtypeStruct`, or a tuple of them, not {described!r}."
            )
        results = self._forward(outputs, inputs) if self.backward is None else self._differentiable(outputs, inputs)
        return type(described)(results) if type(described) in (tuple, list) else results[0]

    def _forward(self, outputs: tuple[Any, ...], inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), outputs)
        return self._run(self.launch, zeros, inputs)

    def _run(self, launch: Launch, outputs: tuple[Any, ...], inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        leaves, tree = jax.tree.flatten((*outputs, *inputs), is_leaf=lambda x: x is None)
        for leaf in leaves:
            if _is_array(leaf):
                primitive.element_type(self.name, leaf.dtype)
            elif type(leaf).__hash__ is None:  # It could change before XLA makes the launch.
                raise also_builtin(
                    TypeError,
                    f"`{self.name}` is given a {type(leaf).__name__}, which is neither a pytree nor hashable. "
                    "Use a `NamedTuple`, a frozen dataclass, or `jax.tree_util.register_dataclass`.",
                )
        problem = (
            f"`{self.name}` has no derivative. Give it `backward=`, or pass it `jax.lax.stop_gradient(x)`."
            if self.backward is None
            else f"`{self.name}` has only a first derivative, in reverse mode."
        )
        written, structure = jax.tree.flatten(outputs)
        constants = tuple(None if _is_array(leaf) else StaticSpec(leaf) for leaf in leaves)
        job = primitive.Job(self.name, launch, sum(map(_is_array, written)), tree, constants, problem)
        results = iter(primitive.run(job, list(filter(_is_array, leaves))))
        return structure.unflatten([next(results) if _is_array(leaf) else leaf for leaf in written])

    def _differentiable(self, outputs: tuple[Any, ...], inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        leaves, tree = jax.tree.flatten(inputs)
        constants = [None if _is_array(leaf) else leaf for leaf in leaves]
        outputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs)  # They may hold tracers.
        has_slot = list(map(_is_array_parameter, self.signature.parameters.values(), inputs))

        def inputs_with(arrays: Sequence[Any]) -> tuple[Any, ...]:
            remaining = iter(arrays)
            return tree.unflatten([next(remaining) if constant is None else constant for constant in constants])

        @jax.custom_vjp
        def function(*arrays: Any) -> tuple[Any, ...]:
            return self._forward(outputs, inputs_with(arrays))

        def forward(*primals: Any) -> tuple[Any, Any]:
            if self.backward is not AUTO:
                self._expect_slots(inputs_with(primals), has_slot)
            results = function(*(arrays := [primal.value for primal in primals]))
            wanted = [primal.value if primal.perturbed else None for primal in primals]
            return results, (arrays, wanted, results if self.takes_outputs else ())

        def backward(saved: Any, cotangents: tuple[Any, ...]) -> tuple[Any, ...]:
            arrays, wanted, results = saved
            if self.backward is AUTO:
                return self._derived(outputs, inputs_with(arrays), wanted, jax.tree.leaves(cotangents))
            return self._by_hand(inputs_with(arrays), has_slot, jax.tree.map(_dense, cotangents), results)

        function.defvjp(forward, backward, symbolic_zeros=True)
        return function(*primitive.vary_alike(list(filter(_is_array, leaves))))

    def _expect_slots(self, primals: tuple[Any, ...], has_slot: list[bool]) -> None:
        for name, value, slot in zip(self.signature.parameters, primals, has_slot, strict=True):
            if not slot and any(getattr(leaf, "perturbed", False) for leaf in jax.tree.leaves(value)):
                raise also_builtin(
                    TypeError,
                    f"`{name}` of `{self.name}` is a number, so `backward` gives it no gradient. "
                    "Annotate it as `jax.Array` to give it one, or pass `jax.lax.stop_gradient` of it.",
                )

    def _by_hand(self, inputs: tuple[Any, ...], has_slot: list[bool], output_grads: Any, results: Any) -> Any:
        """A gradient, or None, for each array among the inputs."""
        zeros = tuple(map(_zero_gradient, itertools.compress(inputs, has_slot)))
        found = iter(self._run(self.backward, zeros, (*output_grads, *inputs, *results)))
        gradients: list[Any] = []
        for value, slot in zip(inputs, has_slot, strict=True):
            filled = jax.tree.leaves(next(found)) if slot else []
            for leaf, gradient in itertools.zip_longest(jax.tree.leaves(value), filled):
                gradients += [gradient if _has_gradient(leaf) else None] if _is_array(leaf) else []
        return tuple(gradients)

    def _derived(self, outputs: tuple[Any, ...], inputs: tuple[Any, ...], wanted: list[Any], cotangents: Any) -> Any:
        """Likewise. JAX's complex gradients are the conjugates of gridwork's."""
        leaves, tree = jax.tree.flatten(outputs)
        derived = _Derived(self.launch, tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
        output_grads = tuple(x.conj() if _is_array(x) and _has_gradient(x) else None for x in cotangents)
        (found,) = self._run(derived, (tuple(map(_zero_gradient, wanted)),), (output_grads, inputs))
        return jax.tree.map(jnp.conj, found)


@dataclasses.dataclass(frozen=True)
class _Derived:
    """The backward launch for `gw.AUTO`. Its gradients are flat: one, or None, for each array."""

    launch: Launch
    tree: Any  # Of the outputs.
    outputs: tuple[tuple[tuple[int, ...], Any], ...]  # Each one's shape and type.

    def __call__(self, input_grads: tuple[Any, ...], output_grads: tuple[Any, ...], inputs: tuple[Any, ...]) -> None:
        leaves, tree = jax.tree.flatten(inputs)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        def forward(values: list[Any]) -> list[Tensor]:
            outputs, remaining = [tensors[0].ctx.zeros(*output) for output in self.outputs], iter(values)
            given = tree.unflatten([next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
            self.launch(*self.tree.unflatten(outputs), *given)
            return outputs

        pull_back(forward, tensors, output_grads, input_grads)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _as_input(value: Any) -> Any:
    """A kernel takes tuples and no lists, and XLA takes only JAX's arrays."""
    converted = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray | Tensor) else x, value)
    return tuple(converted) if type(converted) is list else converted


def _is_array_parameter(parameter: inspect.Parameter, value: Any) -> bool:
    """A number that `jit` traces is still a number, so that `backward` has the same parameters either way."""
    annotation = getattr(parameter.annotation, "__name__", None) or str(parameter.annotation)
    if "Array" in annotation or annotation.partition(" ")[0] in _NUMBERS:
        return "Array" in annotation
    return value is None or any(
        _is_array(x) and (x.ndim or not jax.typeof(x).weak_type) for x in jax.tree.leaves(value)
    )


def _has_gradient(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _zero_gradient(value: Any) -> Any:
    """A struct keeps its integers and constants, since its fields may have types."""
    if _is_array(value) and not _has_gradient(value):
        return None
    return jax.tree.map(lambda x: jnp.zeros_like(x) if _is_array(x) else x, value)


def _dense(cotangent: Any) -> Any:
    """JAX stands a symbol in for the gradient of an output that was not used."""
    if not _has_gradient(cotangent):
        return None
    return cotangent if _is_array(cotangent) else jnp.zeros(cotangent.shape, cotangent.dtype)
