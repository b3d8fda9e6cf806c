"""The `.gwk` file: a header, a manifest in JSON, and then the code. `docs/guide/packages.md` describes it."""

from __future__ import annotations

import hashlib
import json
import os
import struct
from pathlib import Path

from gridwork.core.errors import Error, LaunchError
from gridwork.packages import manifest
from gridwork.packages.contents import Contents

VERSION = 1
MAGIC = b"\x89GWK\r\n\x1a\n"  # Which a transfer as text would spoil.
_HEADER = struct.Struct("<8sIQQ")  # The magic, the version, the manifest's size and the code's. A checksum follows.
_CHECKSUM_BYTES = 32
_MOST_BYTES = 1 << 30


def encode(contents: Contents) -> bytes:
    code = bytearray()
    text = json.dumps(manifest.dump(contents, code), separators=(",", ":")).encode()
    return assemble(text, bytes(code))


def assemble(text: bytes, code: bytes) -> bytes:
    header = _HEADER.pack(MAGIC, VERSION, len(text), len(code))
    return header + hashlib.sha256(header + text + code).digest() + text + code


def read(path: Path) -> bytes:
    """Read a package's file, but no more of it than its header asks for."""
    try:
        if not path.is_file():
            raise LaunchError(f"There is no file {path}.")
        with path.open("rb") as file:
            start = file.read(_HEADER.size)
            _sizes(start, os.fstat(file.fileno()).st_size, str(path))
            return start + file.read()
    except OSError as error:
        raise LaunchError(f"{path} cannot be read: {error.strerror}.") from None


def _sizes(start: bytes, size: int, name: str) -> int:
    """The manifest's, once the header has been found to agree with the file's."""
    if not start or not MAGIC.startswith(start[: len(MAGIC)]):
        raise LaunchError(f"{name} is not a package from `gridwork build`" + ": it is empty" * (not start) + ".")
    if len(start) < _HEADER.size:
        raise LaunchError(f"{name} is cut short: it has only {size} bytes.")
    _, version, text_bytes, code_bytes = _HEADER.unpack_from(start)
    if version > VERSION:
        raise LaunchError(f"{name} has format {version}, and this gridwork reads up to {VERSION}. Upgrade gridwork.")
    expected = _HEADER.size + _CHECKSUM_BYTES + text_bytes + code_bytes
    if size != expected:
        problem = "cut short" if size < expected else "damaged"
        raise LaunchError(f"{name} is {problem}: it has {size:,} bytes, and its header says {expected:,}.")
    if size > _MOST_BYTES:
        raise LaunchError(f"{name} has {size:,} bytes, and a package can have at most {_MOST_BYTES:,}.")
    return text_bytes


def split(data: bytes, name: str) -> tuple[bytes, bytes]:
    """The manifest's text, and the code."""
    text_bytes, start = _sizes(data[: _HEADER.size], len(data), name), _HEADER.size + _CHECKSUM_BYTES
    if hashlib.sha256(data[: _HEADER.size] + data[start:]).digest() != data[_HEADER.size : start]:
        raise LaunchError(f"{name} is damaged or has been altered: its checksum is wrong.")
    return data[start : start + text_bytes], data[start + text_bytes :]


def decode(data: bytes, name: str) -> Contents:
    text, code = split(data, name)
    try:
        return manifest.load(json.loads(text), code)
    except (Error, ValueError, TypeError, LookupError, RecursionError, OverflowError) as error:
        raise LaunchError(f"{name} is damaged: its manifest makes no sense ({error}).") from None
