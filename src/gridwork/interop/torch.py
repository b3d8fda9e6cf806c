"""Launches as PyTorch custom ops, which autograd, `torch.compile` and `torch.export` can work with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from gridwork.core.errors import also_builtin
from gridwork.core.target import AUTO
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.type_hints import signature_of
from gridwork.interop.launches import Launch, as_backward, as_launch, pull_back
from gridwork.runtime.torch_storage import GradientError, has_tangent, protected, storage_id

__all__ = ["custom_op"]


def custom_op(
    name: str,
    launch: Launch,
    *,
    backward: Launch | None = None,
    backward_takes_outputs: bool = False,
    mutates: Sequence[str] = (),
    autocast: torch.dtype | None = None,
) -> Callable[[Callable[..., Any]], torch.library.CustomOpDef]:
    """Make the op `name`, such as "mylib::swiglu", from a function that allocates its outputs.

    That function's annotations give the op's schema, and PyTorch also calls it on fake tensors. Then
    `launch(*outputs, *inputs)` fills the outputs. It is `kernel[grid, block]`, or any function that launches kernels.
    A write to an input that `mutates` does not name is an error.

    `backward(*input_grads, *output_grads, *inputs)` fills one gradient for each tensor parameter. They start as zeros,
    and are None for integer and absent tensors. With `backward_takes_outputs`, the outputs follow the inputs.
    With `backward=gw.AUTO` it is derived from `launch`, which must then take `gw.Tensor`s too.

    Under `torch.autocast`, inputs that are floats but not `float64` are cast to `autocast`, unless they are mutated.
    """
    launch = as_launch("launch", launch)
    backward = as_backward(backward, backward_takes_outputs)
    mutated = [mutates] if isinstance(mutates, str) else list(mutates)
    if backward is not None and mutated:
        raise also_builtin(ValueError, "PyTorch allows no `backward` for an op that mutates. Write to an output.")
    if autocast is not None and not (isinstance(autocast, torch.dtype) and autocast.is_floating_point):
        raise also_builtin(TypeError, f"`autocast` must be a float type such as `torch.float32`, not {autocast!r}.")

    def declare(allocate: Callable[..., Any]) -> torch.library.CustomOpDef:
        schema = torch.library.infer_schema(allocate, mutates_args=mutated)
        inputs_of, names = _binder(allocate), list(signature_of(allocate).parameters)
        problems = [
            None
            if key in mutated
            else f"{name} writes to its input `{key}`. Name that in `mutates`, or write to a copy."
            for key in names
        ]
        if backward is not None and any(kind in schema for kind in ("Tensor[]", "Tensor?[]")):
            raise also_builtin(TypeError, f"{name} has a `backward`, so it cannot take or give a list of tensors.")

        @functools.wraps(allocate)
        def run(*args: Any, **kwargs: Any) -> Any:
            result, inputs = allocate(*args, **kwargs), inputs_of(args, kwargs)
            _launch_protecting(launch, _as_tuple(result), inputs, problems)
            return result

        op = torch.library.custom_op(name, run, mutates_args=mutated, schema=schema)
        op.register_fake(allocate)
        _refuse_missing_derivatives(name, op, mutated)
        if autocast is not None:
            _register_autocast(op, autocast, names, mutated)
        if backward is not None:
            positions = _tensor_positions(schema)
            fill = _derived(launch, positions) if backward is AUTO else _by_hand(f"{name}_backward", backward)
            backward_op = _backward_op(f"{name}_backward", schema, fill, inputs_of, positions)
            allocate_again = functools.partial(_allocate_again, name, allocate) if backward is AUTO else None
            _register_autograd(op, backward_op, positions, backward_takes_outputs, allocate_again)
        return op

    return declare


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        yield from (item for item in _as_tuple(value) if isinstance(item, torch.Tensor))


def _launch_protecting(
    launch: Launch, outputs: Sequence[Any], inputs: Sequence[Any], problems: Sequence[str | None]
) -> None:
    """Call `launch`. A write to an input is an error with that input's problem, unless that is None."""
    found: dict[int, str] = {}
    allowed = []
    for value, problem in zip(inputs, problems, strict=True):
        for tensor in _tensors([value]):
            if tensor.layout is torch.strided:
                found.setdefault(storage_id(tensor), problem) if problem else allowed.append(storage_id(tensor))
    with protected({storage: problem for storage, problem in found.items() if storage not in allowed}):
        launch(*outputs, *inputs)


def _refuse_missing_derivatives(name: str, op: Any, mutated: Sequence[str] = ()) -> None:
    """Raise where PyTorch would take a derivative to be zero: a forward one, or that of a write to an input."""
    usual = torch._library.autograd.make_autograd_impl(op._opoverload, op)

    def checked(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.autograd.forward_ad._current_level >= 0 and any(map(has_tangent, _tensors(args))):
            raise GradientError(f"{name} has no forward derivative. Use reverse mode, or pass `.detach()`.")
        if mutated and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors(args)):
            raise GradientError(
                f"{name} writes to `{mutated[0]}`, so it has no derivative, but an input needs a gradient. "
                "Use `with torch.no_grad():`, or pass `.detach()`."
            )
        return usual(keyset, *args, **kwargs)

    for key in ("AutogradCPU", "AutogradCUDA"):
        op._lib.impl(op._name, checked, key, with_keyset=True)


def _register_autocast(op: Any, dtype: torch.dtype, names: Sequence[str], mutated: Sequence[str]) -> None:
    """PyTorch's own `register_autocast` refuses keywords, and would lose a write in the copy that it casts."""

    def cast(device: str, value: Any) -> Any:
        if isinstance(value, list):
            return [cast(device, item) for item in value]
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.device.type == device
        return value.to(dtype) if is_float and value.dtype is not torch.float64 else value

    def call(device: str, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, enabled=False):
            pairs = zip(names, args, strict=False)
            return op._opoverload(
                *(value if name in mutated else cast(device, value) for name, value in pairs), **kwargs
            )

    for device in ("cpu", "cuda"):
        op._lib.impl(op._name, functools.partial(call, device), f"Autocast{device.upper()}")


def _binder(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Gives every input in order, as a kernel takes it. PyTorch leaves out defaults, and makes each sequence a list."""
    signature = signature_of(function)

    def inputs_of(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        if len(args) < len(signature.parameters):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = list(bound.arguments.values())
        return [tuple(value) if isinstance(value, list) else value for value in args]

    return inputs_of


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return () if result is None else tuple(result) if isinstance(result, tuple | list) else (result,)


def _tensor_positions(schema: str) -> list[int]:
    arguments = torch._C.parse_schema(f"op{schema}").arguments
    return [position for position, argument in enumerate(arguments) if "Tensor" in str(argument.type)]


def _has_gradient(tensor: Any) -> bool:
    return tensor is not None and (tensor.is_floating_point() or tensor.is_complex())


def _by_hand(name: str, launch: Launch) -> Callable[..., None]:
    problem = f"{name} writes to a tensor that autograd still needs. It may write only to the inputs' gradients."

    def fill(grads: list[Any], output_grads: list[Any], inputs: list[Any], outputs: list[Any]) -> None:
        given = [*output_grads, *inputs, *outputs]
        _launch_protecting(launch, grads, given, [problem] * len(given))

    return fill


def _derived(launch: Launch, positions: list[int]) -> Callable[..., None]:
    def views(values: Iterable[Any]) -> list[Any]:
        return [Tensor(value.detach()) if isinstance(value, torch.Tensor) else value for value in values]

    def fill(grads: list[Any], output_grads: list[Any], inputs: list[Any], allocated: list[Any]) -> None:
        def forward(values: list[Any]) -> list[Tensor]:
            outputs = [output.copy() for output in views(allocated)]
            launch(*outputs, *values)
            return outputs

        by_position = dict(zip(positions, views(grads), strict=True))
        pull_back(forward, views(inputs), views(output_grads), list(map(by_position.get, range(len(inputs)))))

    return fill


def _allocate_again(name: str, allocate: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    """The outputs as the launch found them, since it may add to them."""
    with torch.enable_grad():
        outputs = list(_as_tuple(allocate(*args, **kwargs)))
    if any(output.requires_grad for output in outputs):
        raise GradientError(
            f"{name} starts an output from its inputs' values, and `gw.AUTO` follows only the launch. "
            "Allocate it with `torch.empty_like` or `torch.zeros_like`, and copy in the launch."
        )
    return outputs


def _backward_op(name: str, schema: str, fill: Callable[..., None], inputs_of: Any, positions: list[int]) -> Any:
    """An op of its own, since `torch.compile` traces the backward pass too. It gives the gradients that are wanted."""

    def gradients_for(inputs: list[Any], wanted: list[int]) -> list[Any]:
        return [torch.zeros_like(inputs[position]) if position in wanted else None for position in positions]

    def fake(_output_grads: Any, _outputs: Any, _wanted: Any, *args: Any, **kwargs: Any) -> list[Any]:
        return [grad for grad in gradients_for(inputs_of(args, kwargs), _wanted) if grad is not None]

    def run(_output_grads: Any, _outputs: Any, _wanted: Any, *args: Any, **kwargs: Any) -> list[Any]:
        inputs = inputs_of(args, kwargs)
        grads = gradients_for(inputs, _wanted)
        fill(grads, _output_grads, inputs, _outputs)
        return [grad for grad in grads if grad is not None]

    parameters = "Tensor?[] _output_grads, Tensor[] _outputs, int[] _wanted, " + schema[1 : schema.rindex(") -> ")]
    op = torch.library.custom_op(name, run, mutates_args=(), schema=f"({parameters}) -> Tensor[]")
    op.register_fake(fake)
    _refuse_missing_derivatives(name, op)
    return op


def _register_autograd(
    op: Any, backward_op: Any, positions: list[int], takes_outputs: bool, allocate_again: Any
) -> None:
    """`allocate_again` is None unless the backward pass is derived."""

    def save(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        outputs = _as_tuple(output)
        ctx.save_for_backward(*(inputs[position] for position in positions), *(outputs if takes_outputs else ()))
        ctx.others = [None if position in positions else value for position, value in enumerate(inputs)]
        ctx.keywords = keyword_only_inputs or {}
        ctx.is_differentiable = [_has_gradient(tensor) for tensor in outputs]

    def differentiate(ctx: Any, *output_grads: Any) -> tuple[Any, ...]:
        inputs, saved = list(ctx.others), ctx.saved_tensors
        for position, tensor in zip(positions, saved, strict=False):
            inputs[position] = tensor
        given = [
            grad.resolve_conj().resolve_neg() if wanted else None
            for grad, wanted in zip(output_grads, ctx.is_differentiable, strict=True)
        ]
        if allocate_again:
            outputs = allocate_again(*inputs, **ctx.keywords)
            filled = [position for position, wanted in enumerate(ctx.needs_input_grad) if wanted]
        else:
            outputs = list(saved[len(positions) :])
            filled = [position for position in positions if _has_gradient(inputs[position])]
        grads = dict(zip(filled, backward_op(given, outputs, filled, *inputs, **ctx.keywords), strict=True))
        return tuple(grads.get(position) if wanted else None for position, wanted in enumerate(ctx.needs_input_grad))

    op.register_autograd(differentiate, setup_context=save)
