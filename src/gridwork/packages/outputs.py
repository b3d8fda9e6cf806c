"""The files that `gridwork build` writes. It replaces only what it wrote itself."""

from __future__ import annotations

import os
import re
from pathlib import Path

from gridwork.core.errors import LaunchError
from gridwork.core.files import write_whole
from gridwork.packages.for_c.header import OPENING
from gridwork.packages.storing import MAGIC

_ENTRY_POINT = re.compile(rb"_cpu_\d+__run\0")
_IN_EVERY_USER = b"gw_message_"  # A C file that includes the header names the entry points too.


def expect_replaceable(path: Path) -> None:
    try:
        if os.path.lexists(path) and not (path.is_file() and _is_ours(path)):
            raise LaunchError(
                f"{path} is there already, and `gridwork build` did not write it. Move it, or give another name to -o."
            )
    except OSError as error:
        raise LaunchError(f"{path} is there already, and cannot be read: {error.strerror}.") from None


def _is_ours(path: Path) -> bool:
    """Whether `gridwork build` wrote this file, or it is empty, and so has nothing to lose."""
    with path.open("rb") as file:
        data = file.read(-1 if path.suffix == ".o" else len(OPENING))
    if path.suffix == ".o":
        return not data or (bool(_ENTRY_POINT.search(data)) and _IN_EVERY_USER not in data)
    return not data or data.startswith(OPENING.encode() if path.suffix == ".h" else MAGIC)


def write(files: dict[Path, bytes]) -> None:
    """Write nothing unless all may be written."""
    for path in files:
        expect_replaceable(path)
    for path, data in files.items():
        try:
            write_whole(Path(os.path.realpath(path)), data)
        except OSError as error:
            raise LaunchError(f"{path} cannot be written: {error.strerror}.") from None
