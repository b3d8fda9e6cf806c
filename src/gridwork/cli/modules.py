"""Imports the module that a command names."""

from __future__ import annotations

import contextlib
import os
import sys
import types
from pathlib import Path

from gridwork.core.errors import LaunchError
from gridwork.ops.dispatch import config
from gridwork.ops.dispatch.messages import describe_error


def import_module(source: str) -> types.ModuleType:
    """Import a module by its dotted name or its file's path, as if it were a script that prints to stderr."""
    is_file = source.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(source)) if is_file else os.getcwd())
    sys.argv = [source]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return config.import_module(Path(source) if is_file else source)
    except Exception as error:
        raise LaunchError(f"{source!r} cannot be imported. {describe_error(error)}.") from None


def parse_block(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise LaunchError(f"A block is one to three whole numbers, such as 256 or 16,16, not {text!r}.") from None
