"""The tables in a `.ply` file, which it calls elements. trimesh reads them, once the file has been tidied."""

import codecs
import io
import re
from typing import Any, NamedTuple

import numpy as np

from splatting.gaussians import HARMONIC_COUNTS

_FORMATS = (b"ascii", b"binary_little_endian", b"binary_big_endian")
_TYPES = {
    1: b"char uchar int8 uint8",
    2: b"short ushort int16 uint16 float16",
    4: b"int uint float int32 uint32 float32",
    8: b"double int64 uint64 float64",
}
_SIZES = {name: size for size, names in _TYPES.items() for name in names.split()}


class Element(NamedTuple):
    title: str  # For messages, in the plural.
    count: int  # type: ignore[assignment]
    names: list[str]
    data: Any

    def expect(self, names):
        if missing := [name for name in names if name not in self.names]:
            raise ValueError(f"its {self.title} lack {', '.join(f'`{name}`' for name in missing)}.")

    def columns(self, names, dtype=np.float32):
        self.expect(names)
        table = np.empty((len(names), self.count), dtype)
        for column, name in zip(table, names if self.count else (), strict=False):
            column[:] = self.data[name].reshape(self.count)
        return table.T

    def higher_harmonics(self):
        """Of shape (count, K - 1, 3). The file has all of red's, then green's, then blue's."""
        highest = max((int(found[1]) for x in self.names if (found := re.fullmatch(r"f_rest_(\d+)", x))), default=-1)
        higher = next((each - 1 for each in HARMONIC_COUNTS if 3 * (each - 1) > highest), None)
        if higher is None:
            raise ValueError(f"it has `f_rest_{highest}`, but harmonics of degree 3, the highest, end at `f_rest_44`.")
        table = self.columns([f"f_rest_{k}" for k in range(3 * higher)])
        return table.reshape(self.count, 3, higher).transpose(0, 2, 1)


def read_elements(content: bytes) -> dict[str, Element]:
    from trimesh.exchange.ply import load_ply  # Slow to import, and rendering does not need it.

    header, body = _split(content)
    # Under another name trimesh leaves the vertices as they are, and does not fail at making a mesh of them.
    header = [[b"element", b"gaussian", *line[2:]] if line[:2] == [b"element", b"vertex"] else line for line in header]
    is_text = header[1][1] == b"ascii"
    rows = [row for row in body.rstrip(b"\0\x1a \r\n").splitlines() if row.strip()] if is_text else []
    body = b"\n".join(rows) if is_text else _without_extra_bytes(header, body)
    tidy = b"\n".join([*map(b" ".join, header), b"end_header", body])
    try:
        found = load_ply(io.BytesIO(tidy), skip_materials=True)["metadata"]["_ply_raw"]
    except KeyError as error:
        raise ValueError(f"its header has the type {error}, which PLY does not.") from None
    except (ValueError, IndexError, TypeError, OverflowError) as error:
        raise ValueError(f"it is cut short, or is not what its PLY header says ({error}).") from None
    if "gaussian" not in found:
        raise ValueError("it has no `vertex` element.")
    found = {"vertex" if name == "gaussian" else name: element for name, element in found.items()}
    if is_text:
        _check_rows(found, rows)
    return {
        name: Element(
            "vertices" if name == "vertex" else f"`{name}` rows", x["length"], [*x["properties"]], x.get("data")
        )
        for name, x in found.items()
    }


def _split(content):
    """The header's lines as words, less the comments and blank lines that trimesh trips on; and what follows."""
    content = content.removeprefix(codecs.BOM_UTF8)
    end = re.search(rb"[\r\n][ \t]*end_header[ \t]*(\r*\n|\r|\Z)", content)
    header = [line.split() for line in content[: end.start()].splitlines() if line.strip()] if end else []
    if end is None or header[:1] != [[b"ply"]]:
        raise ValueError("it does not start with a PLY header, from `ply` to `end_header`.")
    header = [line for line in header if line[0] not in (b"comment", b"obj_info")]
    if len(header) < 2 or header[1][:2] not in [[b"format", form] for form in _FORMATS]:
        raise ValueError(f"its header needs a `format` line, with one of {b', '.join(_FORMATS).decode()}.")
    return header, content[end.end() :]


def _without_extra_bytes(header, body):
    """Some programs pad a file, or add data of their own, and viewers ignore that. Lists have no size that is known."""
    size = count = 0
    for line in header:
        if line[0] == b"element":
            count = int(line[-1]) if line[-1].isdigit() else 0
        elif line[0] == b"property" and count:
            if len(line) != 3 or line[1] not in _SIZES:
                return body
            size += count * _SIZES[line[1]]
    if len(body) > size and len(body) - size == body.count(b"\r\n") == body.count(b"\n") and b"\n" in body[:size]:
        raise ValueError("it is binary, but its line ends have been converted, as if it were text. Copy it again.")
    return body[:size]


def _check_rows(elements, rows):
    """trimesh lets wrong counts pass, and would give values to the wrong properties."""
    if len(rows) != (promised := sum(element["length"] for element in elements.values())):
        raise ValueError(f"its header promises {promised} lines of data, but there are {len(rows)}.")
    start = 0
    for name, element in elements.items():
        wanted = len(element["properties"])
        has_lists = any("$LIST" in kind for kind in element["properties"].values())
        for number, row in enumerate(() if has_lists else rows[start : start + element["length"]]):
            if (found := len(row.split())) != wanted:
                raise ValueError(f"{name} {number} has {found} values, but the header names {wanted} properties.")
        start += element["length"]
