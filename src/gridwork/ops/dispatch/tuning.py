"""Tuning files: which implementation was fastest, by op, device, and range of sizes or shapes."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gridwork.core.errors import Error, also_builtin
from gridwork.core.files import write_whole
from gridwork.core.spelling import nearest, suggestion
from gridwork.ops.dispatch import config
from gridwork.ops.dispatch.config import TomlFile
from gridwork.ops.dispatch.messages import warn_once
from gridwork.ops.dispatch.places import Shapes, target_of
from gridwork.ops.dispatch.registry import Op
from gridwork.runtime.device import Device

_VERSIONS = (1, 2)  # The second added `shapes`.
_HEADER = "# Written by `gridwork ops tune`. A size is the number of elements in a call's largest array."
_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*'|#.*""")
_RESULT_FIELDS: dict[str, type] = {"op": str, "device": str, "target": str, "winners": list}
_WINNER_FIELDS: dict[str, type] = {"from_size": int, "use": str, "config": dict}
_SHAPED_WINNER_FIELDS: dict[str, type] = {"shapes": list, "use": str, "config": dict}


class Key(NamedTuple):
    op: str
    device: str
    target: str


class Winner(NamedTuple):
    """It holds from its size up to the next one's. One with `shapes` holds for the calls that are nearest to those."""

    from_size: int
    use: str
    config: dict[str, Any]
    shapes: Shapes = ()

    @property
    def extent(self) -> str:
        """Where it holds, in words."""
        shapes = ", ".join(str(list(shape)) for shape in self.shapes)
        return f"near {shapes}" if shapes else f"from size {self.from_size:,}"


Results = dict[Key, list[Winner]]


def key_for(op: Op, device: Device) -> Key:
    return Key(op.name, device.name, target_of(device))


def nearest_by_shape(winners: Sequence[Winner], shapes: Shapes) -> int | None:
    """The index of the winner whose extents are nearest by ratio, among those with arrays of the same ranks."""
    distances = {}
    for index, winner in enumerate(winners):
        pairs = list(zip(winner.shapes, shapes, strict=False))  # Either may also have an `out`.
        if pairs and all(len(own) == len(given) for own, given in pairs):
            extents = (both for pair in pairs for both in zip(*pair, strict=True))
            distances[index] = sum(math.log2(max(a, 1) / max(b, 1)) ** 2 for a, b in extents) / len(pairs)
    return min(distances, key=distances.__getitem__, default=None)


def files_for(op: Op) -> list[Path]:
    """The project's file, and then the one that the owner ships in its package."""
    folders = getattr(sys.modules.get(op.owner), "__path__", ())
    return [config.current().tuning, *(Path(folder, config.TUNING_FILE_NAME) for folder in folders)]


def stored(op: Op, device: Device) -> tuple[Path | None, list[Winner]]:
    for path in files_for(op):
        if winners := read_once(path).get(key_for(op, device)):
            return path, winners
    return None, []


@functools.cache
def read_once(path: Path) -> Results:
    """A damaged file costs only speed, so it is no error."""
    if not os.path.exists(path) and (meant := nearest(path.name, _tuning_files_in(path.parent), cutoff=0.85)):
        warn_once(path, f"There is no tuning file {path}. Was {meant} meant to be it?")
    try:
        return read(path)
    except Error as error:
        warn_once(path, f"A tuning file is being ignored. {error}")
        return {}


def _tuning_files_in(folder: Path) -> Iterator[str]:
    with contextlib.suppress(OSError):
        yield from (path.name for path in folder.glob("*.toml") if path.name != config.FILE_NAME)


def read(path: Path) -> Results:
    if not os.path.exists(path):
        return {}
    file = TomlFile(path)
    if file.data and (version := file.data.get("version")) not in _VERSIONS:
        raise file.error(f"This gridwork reads tuning files of versions 1 and 2, not {version!r}.")
    results: Results = {}
    _check(file, {"version": 1, "result": [], **file.data}, {"version": int, "result": list})
    for result in file.data.get("result", []):
        _check(file, result, _RESULT_FIELDS)
        winners = [_as_winner(file, table) for table in result["winners"]]
        key = Key(result["op"], result["device"], result["target"])
        results[key] = sorted(winners, key=lambda winner: (bool(winner.shapes), winner.from_size))
    return results


def _as_winner(file: TomlFile, table: Any) -> Winner:
    table = {"config": {}, **table} if isinstance(table, dict) else table
    if file.data["version"] == 1 or not isinstance(table, dict) or "shapes" not in table:
        _check(file, table, _WINNER_FIELDS)
        return Winner(**table)
    _check(file, table, _SHAPED_WINNER_FIELDS)
    shapes = table["shapes"]
    if not shapes or not all(type(shape) is list and all(type(n) is int for n in shape) for shape in shapes):
        raise file.error(f"`shapes` has a list of ints for each array, as in [[64, 512]], and cannot be {shapes!r}.")
    return Winner(0, table["use"], table["config"], tuple(map(tuple, shapes)))


def _check(file: TomlFile, table: Any, fields: dict[str, type]) -> None:
    if not isinstance(table, dict):
        raise file.error(f"Where it has {table!r}, there should be a table of {', '.join(fields)}.")
    for key in table.keys() - fields.keys():
        raise file.error(f"There is no key {key!r}.{suggestion(key, fields)}")
    for key, kind in fields.items():
        if type(table.get(key)) is not kind:
            raise file.error(f"`{key}` is missing from {table!r:.200}, or is not of type {kind.__name__}.")


def comments_in(path: Path) -> list[str]:
    """The comments that a user has added to a tuning file, which is about to be replaced. Any other file is refused."""
    text = TomlFile(path).text if os.path.exists(path) else ""
    is_ours = read(path) or _HEADER in text or "".join(text.split()) in ("", *(f"version={n}" for n in _VERSIONS))
    if path.name == config.FILE_NAME or not is_ours:
        raise also_builtin(ValueError, f"{path} is not a tuning file, so it is left as it is. Name another.")
    return [found for found in _STRING_OR_COMMENT.findall(text) if found.startswith("#") and found != _HEADER]


def update(path: Path, new: Results) -> None:
    """Replace these results and keep the rest. Two devices may be tuned at once."""
    import filelock
    import tomli_w

    path = Path(os.path.realpath(path))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.SoftFileLock(f"{path}.lock", timeout=30):  # This kind leaves no file behind.
            results = sorted({**read(path), **new}.items())
            tables = [{**key._asdict(), "winners": list(map(_as_table, winners))} for key, winners in results]
            has_shapes = any(winner.shapes for _, winners in results for winner in winners)
            text = tomli_w.dumps({"version": 2 if has_shapes else 1, "result": tables})  # The oldest that will do.
            write_whole(path, "\n".join([_HEADER, *comments_in(path), text]).encode())
    except OSError as error:
        raise also_builtin(ValueError, f"{path} cannot be updated: {error}.") from None


def _as_table(winner: Winner) -> dict[str, Any]:
    where = {"shapes": winner.shapes} if winner.shapes else {"from_size": winner.from_size}
    return {**where, "use": winner.use, **({"config": winner.config} if winner.config else {})}
