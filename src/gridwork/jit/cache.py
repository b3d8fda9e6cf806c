"""Compiled code, and the choices of `gw.autotune`, on disk. A key covers all that they depend on,
so an entry is never stale.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import struct
import sys
from collections.abc import Callable
from pathlib import Path

import llvmlite

from gridwork.core import settings
from gridwork.core.files import write_whole
from gridwork.core.plan import Binary
from gridwork.core.target import Options, Target

_HEADER = struct.Struct("<32sQQ")  # A checksum of the key and the rest, then the two sizes of scratch memory.
LIMIT_BYTES = 2**30
_MOST_BYTES = LIMIT_BYTES // 256  # In each of the 256 folders, so that making room reads only one.
_FOLDERS, _NAME = "[0-9a-f]" * 2, "[0-9a-f]" * 62


@functools.cache
def _compiler_digest() -> str:
    """A hash of LLVM's version and of all of gridwork's source."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for path in sorted(map(str, Path(sys.modules["gridwork"].__path__[0]).rglob("*.py"))):
        with open(path, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.hexdigest()


def key_of(*parts: str) -> str:
    """For something that depends on these, and on gridwork's own code."""
    return hashlib.sha256("\0".join((_compiler_digest(), *parts)).encode(errors="backslashreplace")).hexdigest()


def key_for(ir: str, target: Target, options: Options) -> str:
    return key_of(sys.platform, str(target), target.features, repr(options), ir)


def fetch(key: str, generate: Callable[[], Binary]) -> Binary:
    """The cached code for `key`, or else what `generate` makes. Damage, or a read-only folder, costs only a compile."""
    if binary := load(key):
        settings.log("compile", "  found its code in the cache")
    else:
        store(key, binary := generate())
    return binary


def load(key: str) -> Binary | None:
    """None if the entry is missing or damaged."""
    if path := _path_of(key):
        with contextlib.suppress(OSError, struct.error):
            data = path.read_bytes()
            checksum, *sizes = _HEADER.unpack_from(data)
            binary = Binary(data[_HEADER.size :], *sizes)
            if checksum == _checksum(key, binary):
                return binary
    return None


def store(key: str, binary: Binary) -> None:
    if path := _path_of(key):
        _save(path, _HEADER.pack(_checksum(key, binary), binary.scratch_bytes, binary.work_bytes) + binary.image)


def _path_of(key: str) -> Path | None:
    folder = settings.cache_folder()
    return None if folder is None else folder / key[:2] / f"{key[2:]}.gwcode"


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


def _checksum(key: str, binary: Binary) -> bytes:
    return hashlib.sha256(f"{key} {binary.scratch_bytes} {binary.work_bytes} ".encode() + binary.image).digest()


def _save(path: Path, data: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        write_whole(path, data, durable=False)
        _make_room(path)


def _make_room(newest: Path) -> None:
    """Delete the oldest entries beside `newest`, and nothing else: the user may have named a folder that is in use."""
    others = [(path.stat(), path) for path in newest.parent.glob(f"{_NAME}.gwcode") if path != newest]
    used = newest.stat().st_size
    for status, path in sorted(others, key=lambda other: -other[0].st_mtime):
        used += status.st_size
        if used > _MOST_BYTES:
            path.unlink()
