"""The kernels behind a copy of structs, of some elements, or with a nested or swizzled layout."""

from typing import Any

from gridwork.lib.scopes import grid


def copy_elements(destination: Any, source: Any) -> None:
    for index in grid.range(destination.size):
        destination.flat[index] = source.flat[index]


def copy_where(destination: Any, source: Any, where: Any) -> None:
    for index in grid.range(destination.size):
        if where.flat[index]:
            destination.flat[index] = source.flat[index]
