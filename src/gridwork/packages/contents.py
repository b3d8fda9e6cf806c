"""What a package holds."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.plan import Binary, LaunchPlan
from gridwork.core.target import Machine

Outline = tuple[Any, ...]  # For each array, the strides that are compiled in; for each number, its type's name.


class Struct(NamedTuple):
    """The type of a tuple, `NamedTuple` or dataclass."""

    keys: tuple[str, ...] | None  # None for a plain tuple.
    fields: tuple[Any, ...]


class Fixed(NamedTuple):
    """The type of a parameter that was compiled in, and so has only one value."""

    value: Any


class Parameter(NamedTuple):
    name: str
    kind: str  # As `inspect.Parameter` names it.
    type: Any  # A `TensorType`, a `PointerAnnotation`, a `DType`, `int`, `float`, `complex`, or one of the above.
    is_optional: bool  # Whether it may be None.
    default: tuple[Any, ...]  # Empty if it has none.


class Variant(NamedTuple):
    machine: int  # Its place among the package's.
    absent: tuple[str, ...]  # The optional parameters that are None.
    outline: Outline
    block: tuple[int, ...] | None  # If the code is for only one.
    plan: LaunchPlan
    binary: Binary


class Entry(NamedTuple):
    """One kernel. Of its variants, the first that admits a launch is the best."""

    name: str
    parameters: tuple[Parameter, ...]
    max_threads: int | None
    variants: tuple[Variant, ...]


class Contents(NamedTuple):
    machines: tuple[Machine, ...]
    kernels: tuple[Entry, ...]
