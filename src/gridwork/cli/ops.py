"""`gridwork ops list | explain | verify | tune`."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from gridwork.core import settings
from gridwork.core.errors import Error, also_builtin
from gridwork.core.spelling import suggestion
from gridwork.host.context import DeviceContext
from gridwork.ops import builtin
from gridwork.ops.dispatch import choice, config, explaining, registry, routes, signatures, tuning
from gridwork.ops.dispatch.messages import describe_arguments, describe_error
from gridwork.ops.dispatch.registry import REFERENCE, Op
from gridwork.runtime import discovery
from gridwork.tuner.ops import Session, samples_of

app = typer.Typer(help="See, check and tune the implementations of ops.", no_args_is_help=True)

Name = Annotated[str | None, typer.Argument(help="An op, such as acme.fft. By default, all with a choice to make.")]
Imports = Annotated[
    list[str] | None, typer.Option("--import", "-i", help="A module or file to import first. May be repeated.")
]
Devices = Annotated[
    list[str] | None, typer.Option("--device", "-d", help="By default GRIDWORK_DEVICE, else every device here.")
]
_PIPED_WIDTH = 400  # So that a log has one line for each row.


def _console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        markup=False, highlight=False, emoji=False, stderr=stderr, width=None if is_terminal else _PIPED_WIDTH
    )


def _say(text: str = "", style: str | None = None, stderr: bool = False) -> None:
    _console(stderr).print(text, style=style, soft_wrap=True)


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _progress(count: int, description: str) -> Any:
    return track(range(count), description, console=_console(True), transient=True, disable=not sys.stderr.isatty())


@contextlib.contextmanager
def _plain_messages() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {message}", "yellow", stderr=True)
        try:
            yield
        except Error as error:
            _say(f"Error: {error}", "red", stderr=True)
            raise typer.Exit(2) from None


def _find_ops(name: str | None, imports: list[str] | None) -> list[Op]:
    sys.path.append(os.getcwd())  # For `--import`, and the package that NAME starts with.
    for module in imports or []:
        try:
            config.import_module(Path(module) if config.is_path(module) else module)
        except Exception as error:
            raise also_builtin(ValueError, f"{module!r} cannot be imported. {describe_error(error)}.") from error
    config.load_plugins()
    if name is None:
        sys.path.pop()  # A name in gridwork.toml must not run a file of this folder.
        for wanted in sorted({*registry.implementations, *config.current().pins}):
            _import_owner(wanted)
        chosen = (op for op in registry.ops.values() if op.owner != "gridwork" or _has_news(op))
        return sorted(chosen, key=lambda op: op.name)
    problem = _import_owner(name)
    if found := choice.find_op(name) or choice.find_op(f"gridwork.{name}"):
        return [found]
    advice = problem or suggestion(name, choice.known_op_names() - {name})
    raise also_builtin(ValueError, f"There is no op {name!r}.{advice or ' Name the module that has it with --import.'}")


def _has_news(op: Op) -> bool:
    return bool(registry.implementations.get(op.name)) or op.name in config.current().pins


def _import_owner(name: str) -> str:
    """An op's name usually starts with its module's. Gives what went wrong, if that is there but broken."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        module = ".".join(parts[:count])
        if choice.find_op(name):
            break
        try:
            config.import_module(module)
        except Exception as error:
            is_absent = isinstance(error, ModuleNotFoundError) and error.name == module
            return "" if is_absent else f" Importing {module!r} raised {describe_error(error)}."
    return ""


def _contexts(devices: list[str] | None) -> list[DeviceContext]:
    default = [settings.default_device()] if settings.default_device() else discovery.devices()
    return [DeviceContext(device) for device in devices or default]


@app.command("list")
def list_ops(name: Name = None, imports: Imports = None) -> None:
    """List the ops, with their implementations."""
    with _plain_messages():
        found, configured = _find_ops(name, imports), config.current()
        table = _table("Op", "Overrides", "Implementation", "Package", "Target", "Notes")
        for op in found:
            candidates = {item.name: item for item in registry.candidates(op)}
            heading = op.name + signatures.shown(op.signature)
            table.add_row(heading, op.overrides, REFERENCE, op.owner, "any", _notes(op, REFERENCE))
            for item in (candidate.implementation for candidate in candidates.values()):
                targets = ", ".join(target or "any" for target in item.targets)
                table.add_row("", "", item.name, item.origin.package, targets, _notes(op, item.name, item))
            if configured.file and (pin := configured.pins.get(op.name)) and pin not in (REFERENCE, *candidates):
                problem = routes.unknown_implementation(op.name, pin, [REFERENCE, *candidates])
                warnings.warn(f"{configured.file.path}: {problem}", stacklevel=1)
        if found:
            _console().print(table)
        if name is None:
            _list_the_rest(configured)


def _notes(op: Op, name: str, item: registry.Implementation | None = None) -> str:
    pin, results = config.current().pins.get(op.name), tuning.read_once(config.current().tuning)
    tuned = [key.device for key, winners in results.items() if key.op == op.name and name in (w.use for w in winners)]
    notes = [
        pin == name and "pinned",
        item and item.when and "has a `when`",
        item and item.approximate and "approximate",
        item and len(item.configs) > 1 and f"{len(item.configs)} configs",
        *(f"tuned for {device}" for device in tuned),
    ]
    return ", ".join(note for note in notes if isinstance(note, str))


def _list_the_rest(configured: config.Config) -> None:
    for name in sorted({*registry.implementations, *configured.pins} - registry.ops.keys()):
        pin, file = configured.pins.get(name), configured.file
        users = [*registry.implementations.get(name, ()), *([str(file.path)] if file and pin else [])]
        if users:
            advice = suggestion(name, choice.known_op_names() - {name})
            warnings.warn(f"No op {name!r} was found, but it is named by {', '.join(users)}.{advice}", stacklevel=1)
    _console().print(f"\nBuilt-in ops: {', '.join(f'gridwork.{name}' for name in builtin.NAMES)}.")
    if configured.file:
        _say(f"The settings are from {configured.file.path}.")


def _with_samples(ops: list[Op], name: str | None) -> list[Op]:
    """An op with no samples is an error only if it was asked for."""
    if not ops:
        _say("No op has implementations to choose between. Name an op, or a module with --import.")
    for op in ops:
        if op.samples is None and name is None:
            _say(f"{op.name} is left out, since it has no samples.", "yellow")
    return [op for op in ops if op.samples or name]


@app.command()
def explain(name: Name = None, imports: Imports = None, devices: Devices = None) -> None:
    """Show which implementation each of an op's samples gets, and why the others lose."""
    with _plain_messages():
        for op in _with_samples(_find_ops(name, imports), name):
            for ctx in _contexts(devices):
                with ctx:
                    found = [explaining.explain(op, item.args, item.kwargs) for item in samples_of(op)]
                for verdicts in dict.fromkeys(item.candidates for item in found):
                    alike = [item for item in found if item.candidates == verdicts]
                    _show_explanation(alike)


def _show_explanation(alike: list[explaining.Explanation]) -> None:
    table, first = _table("Implementation", "Package", "Result", "Why"), alike[0]
    for name, package, reason in first.candidates:
        has_won = name == first.chosen
        table.add_row(name, package, "won" if has_won else "lost", reason, style="green" if has_won else None)
    _say("\n".join(dict.fromkeys(f"{item.call} runs {first.chosen}" for item in alike)), "bold")
    _console().print(table)
    _say("".join(f"{note}\n" for note in first.notes))


def _verified(op: Op, ctx: DeviceContext) -> Session:
    session = Session(op, ctx)
    for index in _progress(len(session.samples), f"Verifying {op.name} on {ctx.device.id}"):
        session.verify(index)
    table = _table("Implementation", "Samples", "Result", "Worst error", "Input behind it")
    table.add_row(REFERENCE, str(len(session.samples)), "runs", "", "")
    for trial in session.trials:
        if trial.worst is None:
            table.add_row(_label(trial), "0", "not run", "", trial.not_run, style="dim")
            continue
        result = "MISMATCH" if trial.has_failed else "ok" if trial.agrees else "approximate"
        error = f"{trial.worst.error:.2g}" if math.isfinite(trial.worst.error) else ""
        source = f"{trial.worst_input}: {trial.worst.detail}" if trial.worst.detail else ""
        style = {"MISMATCH": "red", "approximate": "yellow"}.get(result)
        table.add_row(_label(trial), str(len(trial.samples)), result, error, source, style=style)
    rtol = "by type" if op.rtol is None else f"{op.rtol:g}"
    _say(f"{op.name} on {ctx.device.id} ({ctx.device.name}), with rtol {rtol} and atol {op.atol:g}", "bold")
    _console().print(table)
    _say()
    return session


def _label(trial: Any) -> str:
    name = trial.use if isinstance(trial, tuning.Winner) else trial.name
    return f"{name} ({describe_arguments((), trial.config)})" if trial.config else name


@app.command()
def verify(name: Name = None, imports: Imports = None, devices: Devices = None) -> None:
    """Compare each implementation with the reference on the op's samples. The exit status is 1 on a mismatch."""
    failed = []
    with _plain_messages():
        for op in _with_samples(_find_ops(name, imports), name):
            for ctx in _contexts(devices):
                with ctx:
                    failed += [trial.name for trial in _verified(op, ctx).trials if trial.has_failed]
    if failed:
        _say(f"These do not match the reference: {', '.join(dict.fromkeys(failed))}.", "red")
        raise typer.Exit(1)


@app.command()
def tune(
    name: Name = None,
    imports: Imports = None,
    devices: Devices = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The tuning file to add to.")] = None,
) -> None:
    """Time the implementations that verify, and store the fastest for each device and size or shape."""
    with _plain_messages():
        ops, path = _with_samples(_find_ops(name, imports), name), output or config.current().tuning
        tuning.comments_in(path)  # If it is damaged, or is something else, say so before the wait.
        for op in ops:
            for ctx in _contexts(devices):
                with ctx:
                    winners = _tuned(_verified(op, ctx))
                if winners:
                    tuning.update(path, {tuning.key_for(op, ctx.device): winners})
                    _say(f"Stored in {path}.\n")
            if pin := config.current().pins.get(op.name):
                _say(f"{op.name} is pinned to {pin} in {config.FILE_NAME}, which comes first.\n", "yellow")


def _tuned(session: Session) -> list[tuning.Winner]:
    for index in _progress(len(session.samples), f"Timing {session.op.name} on {session.ctx.device.id}"):
        session.time(index)
    table = _table("Input", "Size", "Implementation", "Time", "Speed-up")
    for column in (1, 3, 4):
        table.columns[column].justify = "right"
    for index, sample in enumerate(session.samples):
        timed = sorted((item for item in session.contenders() if index in item.seconds), key=lambda t: t.seconds[index])
        for rank, trial in enumerate(timed):
            seconds, start = trial.seconds[index], ("", "") if rank else (sample.label, f"{sample.size:,}")
            taken = f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
            table.add_row(*start, _label(trial), taken, f"{session.reference.seconds[index] / seconds:.2f}x")
    _console().print(table)
    winners = session.winners()
    for winner in winners:
        _say(f"{winner.extent.capitalize()}: {_label(winner)}", "green")
    return winners
