"""Runs programs in a Python of their own, for what shows only at start-up, at exit or between processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import gridwork as gw

_PREAMBLE = "import numpy as np\nimport gridwork as gw\n"


def start(*command, **variables):
    """Start Python with this copy of gridwork. A variable given as None is unset."""
    paths = [str(Path(gw.__file__).parent.parent), str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "GRIDWORK_DEVICE": None,
        **variables,
    }
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def finish(process, status=0):
    """Wait for a process, which must end with that status."""
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, f"It ended with {process.returncode}:\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def write_script(folder, text):
    path = folder / "script.py"
    path.write_text(_PREAMBLE + textwrap.dedent(text), encoding="utf-8")
    return path


def run_script(folder, text, status=0, **variables):
    return finish(start(write_script(folder, text), **variables), status)
