"""The words that the registry's errors, warnings and reports share."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from gridwork.core.dtypes import find_dtype
from gridwork.core.errors import first_caller

_LONGEST_VALUE = 40
warned: set[Any] = set()


def warn_once(subject: Any, message: str) -> None:
    """Warn, at the user's line, unless there has been a warning about `subject`."""
    if subject in warned:
        return
    warned.add(subject)
    warnings.warn(message, RuntimeWarning, stacklevel=first_caller()[1])


def listed(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def describe(value: Any) -> str:
    """An argument in a few characters, such as `f32[8, 1024]`."""
    if isinstance(shape := getattr(value, "shape", None), tuple) and hasattr(value, "dtype"):
        return f"{find_dtype(value.dtype) or value.dtype}[{', '.join(map(str, shape))}]"
    if type(value) in (tuple, list) and len(value) <= 4:
        return f"({describe_arguments(value)})"
    if isinstance(value, tuple | list):
        return f"{type(value).__name__} of {len(value)}"
    text = " ".join(repr(value).split())
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def describe_arguments(args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> str:
    return ", ".join([*map(describe, args), *(f"{name}={describe(value)}" for name, value in (kwargs or {}).items())])


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}".rstrip(": ")
