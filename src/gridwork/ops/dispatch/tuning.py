"""Tuning files: which implementation was fastest, by op, device and range of sizes."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gridwork.core.errors import Error, also_builtin
from gridwork.core.files import write_whole
from gridwork.core.spelling import nearest, suggestion
from gridwork.ops.dispatch import config
from gridwork.ops.dispatch.config import TomlFile
from gridwork.ops.dispatch.messages import warn_once
from gridwork.ops.dispatch.places import target_of
from gridwork.ops.dispatch.registry import Op
from gridwork.runtime.device import Device

_VERSION = 1
_HEADER = "# Written by `gridwork ops tune`. A size is the number of elements in a call's largest array."
_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*'|#.*""")
_RESULT_FIELDS: dict[str, type] = {"op": str, "device": str, "target": str, "winners": list}
_WINNER_FIELDS: dict[str, type] = {"from_size": int, "use": str, "config": dict}


class Key(NamedTuple):
    op: str
    device: str
    target: str


class Winner(NamedTuple):
    """It holds from its size up to the next one's."""

    from_size: int
    use: str
    config: dict[str, Any]


Results = dict[Key, list[Winner]]


def key_for(op: Op, device: Device) -> Key:
    return Key(op.name, device.name, target_of(device))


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
    if file.data and (version := file.data.get("version")) != _VERSION:
        raise file.error(f"This gridwork reads tuning files of version {_VERSION}, not {version!r}.")
    results: Results = {}
    _check(file, {"version": _VERSION, "result": [], **file.data}, {"version": int, "result": list})
    for result in file.data.get("result", []):
        _check(file, result, _RESULT_FIELDS)
        winners = [{"config": {}, **item} if isinstance(item, dict) else item for item in result["winners"]]
        for winner in winners:
            _check(file, winner, _WINNER_FIELDS)
        key = Key(result["op"], result["device"], result["target"])
        results[key] = sorted((Winner(**winner) for winner in winners), key=lambda winner: winner.from_size)
    return results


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
    is_ours = read(path) or _HEADER in text or "".join(text.split()) in ("", f"version={_VERSION}")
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
            tables = [
                {**key._asdict(), "winners": list(map(_as_table, winners))}
                for key, winners in sorted({**read(path), **new}.items())
            ]
            text = tomli_w.dumps({"version": _VERSION, "result": tables})
            write_whole(path, "\n".join([_HEADER, *comments_in(path), text]).encode())
    except OSError as error:
        raise also_builtin(ValueError, f"{path} cannot be updated: {error}.") from None


def _as_table(winner: Winner) -> dict[str, Any]:
    return {name: value for name, value in winner._asdict().items() if value != {}}
