"""Compiled code, its index, and the choices of `gw.autotune`, on disk. A key covers all that an entry depends on,
so none is ever stale.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import numpy as np

from gridwork.core import settings
from gridwork.core.files import write_whole
from gridwork.core.target import Options, Target

T = TypeVar("T")

LIMIT_BYTES = 2**30
_MOST_BYTES = LIMIT_BYTES // 256  # In each of the 256 folders, so that making room reads only one.
_FOLDERS, _NAME = "[0-9a-f]" * 2, "[0-9a-f]" * 62
_ENTRY = re.compile(r"[0-9a-f]{62}\.gwcode")
_CHECKSUM_BYTES = 32


@functools.cache
def _compiler_digest() -> str:
    """A hash of all of gridwork's source, and of the versions of what it computes with."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__} {llvmlite.__version__}".encode())
    narrow_floats = importlib.util.find_spec("ml_dtypes")  # It is slow to import, and its version is in this file.
    paths, now = list(_sources(sys.modules["gridwork"].__path__[0])), time.time()
    for path in [*paths, narrow_floats.origin] if narrow_floats and narrow_floats.origin else paths:
        with open(path, "rb", buffering=0) as file:
            digest.update(file.read())
            status = os.fstat(file.fileno())
        if settings.IMPORTED_AT < max(status.st_mtime, status.st_ctime) <= now:
            digest.update(os.urandom(16))  # An upgrade came while this process ran, and it has some of the old code.
    return digest.hexdigest()


def _sources(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


def key_of(*parts: str) -> str:
    """For something that depends on these, and on gridwork's own code."""
    return hashlib.sha256("\0".join((_compiler_digest(), *parts)).encode(errors="backslashreplace")).hexdigest()


def key_for(ir: str, target: Target, options: Options) -> str:
    return key_of(sys.platform, str(target), target.features, repr(options), ir)


def fetch(key: str, generate: Callable[[], T]) -> T:
    """The cached code for `key`, or else what `generate` makes. Damage, or a read-only folder, costs only a compile."""
    if (value := load(key)) is not None:
        settings.log("compile", "  found its code in the cache")
    else:
        store(key, value := generate())
    return value


def load(key: str) -> Any:
    """None if the entry is missing or damaged. Entries are trusted as the machine code in them is."""
    if path := _path_of(key):
        with contextlib.suppress(OSError):
            data = path.read_bytes()
            if data[:_CHECKSUM_BYTES] == _checksum(key, data[_CHECKSUM_BYTES:]):
                return pickle.loads(data[_CHECKSUM_BYTES:])
    return None


def store(key: str, value: Any) -> None:
    if path := _path_of(key):
        data = pickle.dumps(value)
        _save(path, _checksum(key, data) + data)


def _path_of(key: str) -> Path | None:
    folder = settings.cache_folder()
    return None if folder is None else folder / f"{key[:2]}/{key[2:]}.gwcode"


def entries() -> list[Path]:
    return _files(f"{_NAME}.gwcode")


def clear() -> None:
    """Delete the entries, and the drafts of processes that were killed, but nothing else that is in the folder."""
    for path in (*entries(), *_files(f"{_NAME}.[0-9]*-[0-9]*.tmp")):
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It is not empty.
            path.parent.rmdir()


def _files(pattern: str) -> list[Path]:
    folder = settings.cache_folder()
    return list(folder.glob(f"{_FOLDERS}/{pattern}")) if folder else []


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _save(path: Path, data: bytes) -> None:
    with contextlib.suppress(OSError):
        if not path.parent.is_dir():
            path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
        write_whole(path, data, durable=False)
        _make_room(path, len(data))


def _make_room(newest: Path, used: int) -> None:
    """Delete the oldest entries beside `newest`, and nothing else: the user may have named a folder that is in use."""
    others = [item for item in os.scandir(newest.parent) if item.name != newest.name and _ENTRY.fullmatch(item.name)]
    for other in sorted(others, key=lambda other: -other.stat().st_mtime):
        used += other.stat().st_size
        if used > _MOST_BYTES:
            os.unlink(other)
