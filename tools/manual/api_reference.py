"""Makes `docs/reference/` from the public names' docstrings and signatures.

A new name in an `__all__` appears by itself: on its module's page, or for `gridwork` under `OTHERS` until `SUBJECTS`
has it. A new public module needs a line in `MODULES`.
"""

import functools
import importlib
import inspect
import itertools
import pkgutil
import re
from collections.abc import Iterator
from typing import Any

import typer.main

import gridwork as gw
from gridwork import cli

# A name with a colon is a class that users are given, and do not import.
SUBJECTS = {
    "Kernels": "kernel Kernel jit.compiler:Specialization AUTO dim3 Static Dim DYNAMIC load packages.loading:Package",
    "Devices": "DeviceContext runtime.device:Event Device devices has_accelerator",
    "Timing": "benchmark autotune tuner.autotune:Tuned",
    "Numbers": "core.dtypes:DType bool i8 i16 i32 i64 u8 u16 u32 u64 f8e4m3 f8e5m2 f16 bf16 f32 f64 c64 c128 bitcast "
    "ceildiv clamp fma rsqrt mulhi clz ctz",
    "Tensors": "Tensor array shared local workspace constant Pointer Texture Layout",
    "Threads": "thread_idx block_idx block_dim grid_dim global_idx barrier fence lib.scopes.base:Scope "
    "thread warp block grid",
    "Tiles": "Tile scan",
    "Compile time": "static static_assert comptime unroll target",
    "Gradients": "grad value_and_grad vjp with_gradient stop_gradient checkpoint",
    "Overriding": "op implement ops.dispatch.explaining:Explanation",
    "Graphs": "graph graphs.calling:GraphFunction graphs.editing:Graph graphs.nodes:Node",
    "Errors": "Error CompileError LaunchError RaceError UninitializedError BarrierError",
}
OTHERS = "Other names"
MODULES = {
    "gw.atomic": "",
    "gw.fast": "",
    "gw.random": "",
    "gw.ops": "",
    "gw.spatial": "",
    "gw.cuda": "lang.nvidia.hopper.mbarriers:Mbarrier lang.nvidia.hopper.tma:TensorMap",
    "gridwork.interop.torch": "",
    "gridwork.interop.jax": "",
}
NOT_CONSTRUCTED = {"Kernel", "Device", "Pointer", "Static", "Tile"}
INTERNAL = {"DType": "holding saturate within_range wrap"}  # For other modules, and not for users.
NOTICE = "<!-- Written by `python tools/manual` from docstrings. -->\n"

Entries = list[tuple[str, Any]]


def files() -> dict[str, str]:
    """The text of each file, by its path in `docs/`. A name that is not documented is a `ValueError`."""
    writer, made, index = _Writer(), {}, []
    for title, opening, entries in _pages():
        name = title.lower().removeprefix("gw.").removeprefix("gridwork.").replace(" ", "-").replace(".", "-") + ".md"
        made[f"reference/{name}"] = "\n".join([NOTICE, f"# {title}\n", *opening, *writer.entries(entries)])
        links = ", ".join(f"[`{label.split('.')[-1]}`]({name}#{anchor})" for label, anchor in writer.anchors.items())
        index.append(f"| [{title}]({name}) | {links} |\n")
    if writer.faults:
        raise ValueError("\n".join(writer.faults))
    made["reference/command-line.md"] = "\n".join([NOTICE, "# The command line\n", *_commands()])
    index.append("| [The command line](command-line.md) | `gridwork` and its options |\n")
    opening = "Each public name, with its signature and its docstring. `gw` is `import gridwork as gw`.\n"
    table = "| Page | Names |\n| --- | --- |\n" + "".join(index)
    return {"reference/index.md": "\n".join([NOTICE, "# Reference\n", opening, table])} | made


def _pages() -> Iterator[tuple[str, list[str], Entries]]:
    placed = " ".join(SUBJECTS.values()).split()
    rest = [name for name in gw.__all__ if name not in placed and f"gw.{name}" not in MODULES]
    for title, names in (SUBJECTS | {OTHERS: " ".join(rest)}).items():
        if entries := [_find(name) for name in names.split() if ":" in name or name in gw.__all__]:
            yield title, [], entries
    for title, classes in MODULES.items():
        module = importlib.import_module(re.sub(r"^gw\.", "gridwork.", title))
        entries = [(f"{title}.{name}", getattr(module, name)) for name in module.__all__]
        yield title, [f"{inspect.getdoc(module)}\n"], entries + [_find(name) for name in classes.split()]


def _find(name: str) -> tuple[str, Any]:
    if ":" in name:
        return name.partition(":")[2], pkgutil.resolve_name(f"gridwork.{name}")
    return f"gw.{name}", getattr(gw, name)


class _Writer:
    def __init__(self) -> None:
        self.faults: list[str] = []
        self.anchors: dict[str, str] = {}  # Of the last page's names.
        self._classes: dict[type, str] = {}  # Those whose members have been written.

    def entries(self, entries: Entries) -> list[str]:
        """Neighbouring objects of one class, such as the types of number, share an entry."""
        self.anchors, parts = {}, []
        for _, group in itertools.groupby(entries, lambda entry: _kind(entry[1]) or entry[0]):
            labels, values = zip(*group, strict=True)
            heading = ", ".join(f"`{label}`" for label in labels)
            self.anchors |= dict.fromkeys(labels, re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-"))
            parts += [f"## {heading}\n", *self._entry(labels[0], values[0])]
        return parts

    def _entry(self, label: str, value: Any) -> list[str]:
        name = label.split(".")[-1]
        if kind := _kind(value):
            if kind in self._classes:
                return [f"Each is a `{self._classes[kind]}`.\n"]
            return [self._doc(label, kind.__doc__), *self._members(name, kind)]
        if not inspect.isclass(value):
            return [self._signature(name, value), self._doc(label, value.__doc__)]
        is_constructed = name != label and name not in NOT_CONSTRUCTED and not issubclass(value, Exception)
        call = [self._signature(name, value)] if is_constructed else []
        return [*call, self._doc(label, value.__doc__), *self._members(name, value)]

    def _members(self, label: str, kind: type) -> list[str]:
        ours = [base for base in kind.__mro__ if base.__module__.startswith("gridwork")]
        written = [base for base in ours if base in self._classes and not issubclass(base, Exception)]
        parts = [f"It has all that a `{self._classes[base]}` has.\n" for base in written[:1]]
        self._classes[kind] = label
        described = " ".join(base.__doc__ or "" for base in ours)
        for name in sorted({name for base in ours for name in vars(base) if not name.startswith("_")}, key=str.lower):
            member, title = inspect.getattr_static(kind, name), f"{label}.{name}"
            if name in INTERNAL.get(label, "").split() or any(hasattr(base, name) for base in written):
                continue
            if isinstance(member, property | functools.cached_property):
                if member.__doc__ or not re.search(rf"`\.?{name}`", described):
                    parts += [f"### `{title}`\n", self._doc(title, member.__doc__)]
            elif inspect.isroutine(method := getattr(kind, name)):
                signature = self._signature(name, method, is_method=inspect.isfunction(member))
                parts += [f"### `{title}`\n", signature, self._doc(title, inspect.getdoc(method))]
        return parts

    def _doc(self, label: str, text: str | None) -> str:
        if not text or re.match(r"\w+\(.*\)$", text):  # Dataclasses and named tuples make up one of that form.
            self.faults.append(f"{label} has no docstring.")
        return f"{inspect.cleandoc(text or '')}\n"

    def _signature(self, name: str, function: Any, is_method: bool = False) -> str:
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())[is_method:]
        if not is_method and [each.kind.name for each in parameters] == ["VAR_POSITIONAL", "VAR_KEYWORD"]:
            self.faults.append(f"{name} has a wrapper's signature, {signature}.")
        shown = [each.replace(annotation=_type(each.annotation), default=_default(each.default)) for each in parameters]
        result = signature.empty if inspect.isclass(function) else _type(signature.return_annotation)
        text = f"{name}{inspect.Signature(shown, return_annotation=result)}"
        if len(text) > 100:  # One parameter to a line. A comma inside brackets is a type's.
            text = re.sub(r", (?![^\[]*\])(?=[*/]|\w+[:=,)])", ",\n    ", text.replace("(", "(\n    ", 1))
        return f"```py\n{text}\n```\n"


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def _kind(value: Any) -> type | None:
    """The class that documents an object such as `gw.block`. A function or a class documents itself."""
    return None if inspect.isclass(value) or hasattr(value, "__qualname__") else type(value)


def _type(annotation: Any) -> Any:
    if annotation is inspect.Parameter.empty:
        return annotation
    text = getattr(annotation, "__forward_arg__", annotation)
    text = re.sub(r"\b(?:\w+\.)+(?=[A-Z])", "", text if isinstance(text, str) else inspect.formatannotation(text))
    return inspect.Parameter.empty if text in ("Any", "Operand", "Option", "None", "NoReturn") else _Code(text)


def _default(value: Any) -> Any:
    if inspect.isroutine(value):
        return _Code(f"{value.__module__.lstrip('_')}.{value.__name__}")
    return _Code("...") if " at 0x" in repr(value) else value


def _commands(command: Any = None, words: str = "gridwork") -> Iterator[str]:
    command = command or typer.main.get_command(cli.app)
    if hasattr(command, "commands"):
        for name, inner in command.commands.items():
            yield from _commands(inner, f"{words} {name}")
        return
    yield f"## `{words}`\n\n{inspect.cleandoc(command.help)}\n"
    rows = ""
    for parameter in command.params:
        names = [name if name.startswith("-") else name.upper() for name in parameter.opts]
        meaning = (parameter.help or "").replace("|", "\\|")
        rows += f"| `{', '.join(names)}` | {meaning} |\n"
    if rows:
        yield f"| Argument | Meaning |\n| --- | --- |\n{rows}"
