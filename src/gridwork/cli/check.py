"""`gridwork check`."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from gridwork.core.errors import Error, LaunchError
from gridwork.runtime import check as checker
from gridwork.runtime import unraised

_PACKAGE = str(Path(__file__).parent.parent) + os.sep


def check(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to the script.")] = None,
    arch: Annotated[str, typer.Option(help="Run the code that this GPU would get, such as sm_89.")] = "",
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
) -> None:
    """Run a program with every kernel checked for races, uninitialised reads, bad barriers and bad indices."""
    try:
        os.environ["GRIDWORK_DEVICE"] = checker.device(arch).id  # Its child processes are checked too.
    except LaunchError as error:
        raise typer.BadParameter(str(error), param_hint="--arch") from None
    if not module and not os.path.exists(script):
        raise typer.BadParameter(f"There is no file {script!r}.", param_hint="SCRIPT")
    status = _run(script, arguments or [], module)
    unraised.report_all()
    if unraised.reported:
        status = status or 1
        unraised.reported.clear()
    sys.exit(status)


def _run(script: str, arguments: list[str], is_module: bool) -> str | int | None:
    """Do as `python` would, and give the exit status."""
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        return end.code
    except Exception as error:
        _show(error)
        return 1
    return 0


def _show(error: Exception) -> None:
    """The traceback, without this command's frames, and for a kernel's error without any of gridwork's."""
    report = traceback.TracebackException.from_exception(error)
    hidden = (_PACKAGE if isinstance(error, Error) else __file__, "<frozen runpy>", runpy.__file__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    sys.stdout.flush()
    print(end="".join(report.format()), file=sys.stderr)
