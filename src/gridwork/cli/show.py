"""`gridwork show`."""

from __future__ import annotations

import ast
import enum
import inspect
import textwrap
import types
from typing import Annotated, Any

import typer

from gridwork.cli import modules, resources
from gridwork.core.dtypes import BY_NAME
from gridwork.core.errors import CompileError, Error, LaunchError
from gridwork.core.locking import compiler_lock_and_stack
from gridwork.core.target import AUTO, Options
from gridwork.core.tensor.annotations import DYNAMIC, TensorType
from gridwork.gradients.backward import for_all_floats
from gridwork.jit.compiler import Specialization
from gridwork.jit.kernel import Kernel
from gridwork.lib.autodiff.kernels import KEYWORD
from gridwork.runtime import discovery
from gridwork.targets import cpu, cuda

_EXAMPLE = "'f32[:, :]' for an array, float or i32 for a number, or a value such as 16, each with or without `name=`"


class Stage(enum.StrEnum):
    SOURCE = "source"
    FRONTEND = "frontend"
    IR = "ir"
    LLVM = "llvm"
    CODE = "code"
    TILES = "tiles"
    RESOURCES = "resources"


def show(
    name: Annotated[str, typer.Argument(metavar="MODULE:KERNEL", help="The module may be a file, as in blur.py:blur.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ARGS]...", help=f"Unless annotations give them all: {_EXAMPLE}."),
    ] = None,
    target: Annotated[str, typer.Option(help="Such as cuda:sm_89 or cpu. By default, the best device here.")] = "",
    block: Annotated[str, typer.Option(help="The block's size, such as 256 or 16,16.")] = "",
    stage: Annotated[list[Stage] | None, typer.Option(help="Show only this stage. May be repeated.")] = None,
    backward: Annotated[bool, typer.Option(help="Show the kernel that finds its float arrays' gradients.")] = False,
) -> None:
    """Compile a kernel, and show each stage, with its registers and shared memory."""
    try:
        kernel, namespace = _find_kernel(name)
        args, kwargs = _parse_arguments(arguments or [], namespace)
        threads = modules.parse_block(block) if block else AUTO

        def compile_for(target: str) -> Specialization:
            forward = kernel.compile(*args, **kwargs, target=target, block=threads)
            return for_all_floats(kernel, forward) if backward else forward

        try:
            compiled = compile_for(target=target or discovery.best_device_name())
        except LaunchError as error:
            if "cannot take these arguments" not in error.message:
                raise
            raise LaunchError(f"{error} After the kernel's name, give {_EXAMPLE}.") from None
        except CompileError as error:
            if "needs an example argument" not in error.message:
                raise
            advice = "`gw.static` needs this value. Write it in the argument, as in 'f32[:, 64]' or 64."
            raise CompileError(advice, error.location) from None
        for chosen in stage or [item for item in Stage if item is not Stage.TILES or _tile_notes(compiled)]:
            text = _text_of(chosen, kernel, compiled, compile_for).strip("\n")
            print(text if stage and len(stage) == 1 else f"== {chosen} ==\n{text}\n")
    except Error as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


def _find_kernel(name: str) -> tuple[Kernel, dict[str, Any]]:
    place, _, attribute = name.rpartition(":")  # A path on Windows has a colon of its own.
    if not place or not attribute:
        raise LaunchError(f"Name the kernel as `module:kernel` or `file.py:kernel`, not {name!r}.")
    module = modules.import_module(place)
    found: Any = module
    for key in attribute.split("."):
        found = getattr(found, key, None)
    if isinstance(found, Kernel | types.FunctionType):
        return found if isinstance(found, Kernel) else Kernel(found, Options()), vars(module)
    kernels = [key for key, value in vars(module).items() if isinstance(value, Kernel)]
    raise LaunchError(f"{place} has no kernel `{attribute}`. It has {', '.join(kernels) or 'none'}.")


def _parse_arguments(words: list[str], namespace: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    names = {**namespace, **BY_NAME, "int": int, "float": float, "complex": complex}
    args, kwargs = [], {}
    for word in words:
        keyword, equals, rest = word.partition("=")
        is_named = bool(equals) and keyword.isidentifier()
        try:
            value = _value_of(ast.parse((rest if is_named else word).strip(), mode="eval").body, names)
        except (SyntaxError, ValueError, TypeError, LookupError, AttributeError):
            raise LaunchError(f"The argument {word!r} cannot be understood. Give {_EXAMPLE}.") from None
        if is_named:
            kwargs[keyword] = value
        else:
            args.append(value)
    return args, kwargs


def _value_of(node: ast.expr, names: dict[str, Any]) -> Any:
    """Types, literals, the module's own names, and tuples and structs of these. Nothing else is run."""
    match node:
        case ast.Name(id=name):
            return names[name]
        case ast.Attribute(value=owner, attr=name):
            return getattr(_value_of(owner, names), name)
        case ast.Slice(lower=None, upper=None, step=None):
            return DYNAMIC
        case ast.Tuple(elts=items):
            return tuple(_value_of(item, names) for item in items)
        case ast.Subscript(value=dtype, slice=extents):
            shape = _value_of(extents, names)
            return TensorType.parse((_value_of(dtype, names), shape if isinstance(shape, tuple) else (shape,)))
        case ast.Call(func=ast.Name(id=name), args=fields, keywords=[]) if _is_struct(names[name]):
            return names[name](*(_value_of(field, names) for field in fields))
    return ast.literal_eval(node)


def _is_struct(kind: Any) -> bool:
    return isinstance(kind, type) and (hasattr(kind, "_fields") or hasattr(kind, "__dataclass_fields__"))


def _text_of(stage: Stage, kernel: Kernel, compiled: Specialization, compile_for: Any) -> str:
    kind, _, arch = compiled.target.partition(":")
    match stage:
        case Stage.SOURCE:
            try:
                return textwrap.dedent(inspect.getsource(kernel._function))
            except (OSError, TypeError):
                return f"{kernel._function!r} has no source of its own."
        case Stage.FRONTEND:  # The `check` device is the target that runs no passes.
            try:
                return compile_for(target="check" if kind == "cpu" else f"check:{arch}").ir
            except Error as error:
                return f"This is the IR that the check device runs, and it cannot run this kernel. {error}"
        case Stage.IR:
            return compiled.ir
        case Stage.LLVM:
            return _llvm_ir(kind, compiled)
        case Stage.CODE:
            return compiled.code
        case Stage.TILES:
            return "\n".join(_tile_notes(compiled)) or "This kernel has no tiles."
    return _resources(kind, compiled)


def _tile_notes(compiled: Specialization) -> list[str]:
    return compiled._inputs[0].tile_notes


def _llvm_ir(kind: str, compiled: Specialization) -> str:
    function, target, options = compiled._inputs
    with compiler_lock_and_stack():
        if kind == "cuda":
            return cuda.Emitter(function, options).module()
        return str(cpu._compile(function, target)[1]) if kind == "cpu" else f"The {kind} target does not use LLVM."


def _resources(kind: str, compiled: Specialization) -> str:
    shared = "depends on the arguments" if compiled.shared_bytes is None else f"{compiled.shared_bytes:,} bytes a block"
    signature, has_gradients, _ = compiled.signature.partition(f", {KEYWORD}: ")  # The user gives no such argument.
    rows = {"Kernel": signature + ")" * bool(has_gradients), "Target": compiled.target, "Shared memory": shared}
    if kind == "cuda" and (usage := resources.usage_of(compiled)):
        rows["Registers"] = f"{usage.registers} a thread, from {usage.source}"
        rows["Local memory"] = f"{usage.local_bytes:,} bytes a thread"
    elif kind == "cuda":
        rows["Registers"] = "unknown without such a GPU or ptxas, which `pip install nvidia-cuda-nvcc-cu12` gives"
    return "\n".join(f"{name:15}{value}" for name, value in rows.items())
