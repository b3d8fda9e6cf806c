"""`gridwork build`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gridwork.cli import modules
from gridwork.core.errors import Error, LaunchError

_USUAL_TARGETS = ["cpu", "cuda:sm_75"]


def build(
    module: Annotated[str, typer.Argument(help="A module's name, or its file.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, the module's name with .gwk.")
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(help="Such as cuda:sm_80, opencl or cpu. May be repeated. By default, cpu and cuda:sm_75."),
    ] = None,
    block: Annotated[
        list[str] | None,
        typer.Option(help="A block to make the quickest code for, such as 256 or 16,16. May be repeated."),
    ] = None,
    header: Annotated[bool, typer.Option("--header", help="Also write a C header, and the CPU's object file.")] = False,
) -> None:
    """Compile a module's annotated kernels into one file that has no Python source. No GPU is needed."""
    output = output or Path(f"{Path(module).stem if module.endswith('.py') else module.rpartition('.')[2]}.gwk")
    try:
        _build(module, output, target or _USUAL_TARGETS, block or [], header)
    except Error as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


def _build(module: str, output: Path, target_names: list[str], block_texts: list[str], with_header: bool) -> None:
    from rich.console import Console
    from rich.progress import Progress

    from gridwork.packages import building, machines, outputs, storing
    from gridwork.packages.for_c import header

    if output.suffix != ".gwk" or not output.parent.is_dir():
        raise LaunchError(f"The output must be a .gwk file in a folder that exists, not {str(output)!r}.")
    for path in (output, *[output.with_suffix(".h")] * with_header):  # Before the wait.
        outputs.expect_replaceable(path)
    targets = list(dict.fromkeys(target for name in target_names for target in machines.targets_named(name)))
    blocks = list(map(modules.parse_block, block_texts))
    kernels = building.kernels_of(modules.import_module(module), module)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Compiling", total=len(kernels) * len(targets))
        contents, functions = building.build(kernels, targets, blocks, lambda: progress.advance(task))

    files = {output: storing.encode(contents)}
    if with_header:
        text, code = header.write(output.stem, contents, functions)
        files |= {output.with_suffix(".h"): text.encode()} | ({output.with_suffix(".o"): code} if code else {})
    outputs.write(files)
    print(f"{', '.join(kernels)} for {', '.join(map(str, contents.machines))}")
    for path, data in files.items():
        print(f"Wrote {path} ({len(data):,} bytes)")
