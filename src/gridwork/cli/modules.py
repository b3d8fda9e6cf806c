"""Imports the module that a command names."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
import types
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.ops.dispatch.messages import describe_error


def import_module(place: str) -> types.ModuleType:
    """By its dotted name, or by the path of its file."""
    is_file = place.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
    sys.argv = [place]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return _import_file(place) if is_file else importlib.import_module(place)
    except Exception as error:
        raise LaunchError(f"{place!r} cannot be imported. {describe_error(error)}.") from None


def _import_file(path: str) -> types.ModuleType:
    spec: Any = importlib.util.spec_from_file_location("__named_file__", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def parse_block(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise LaunchError(f"A block is one to three whole numbers, such as 256 or 16,16, not {text!r}.") from None
