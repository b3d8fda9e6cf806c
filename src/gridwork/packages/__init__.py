"""Kernels compiled ahead of time: `building.py` makes the `contents.py` that `storing.py` writes as a `.gwk` file."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gridwork.packages.loading import Package


def load(path: str | os.PathLike[str]) -> Package:
    """The kernels in a file from `gridwork build`. It is native code, so load only those that you trust."""
    from gridwork.packages import loading  # Most programs never need it.

    return loading.load(path)
