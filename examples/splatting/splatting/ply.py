"""Reads the `.ply` files that 3DGS trainers save."""

import codecs
import io
import itertools
import os
import re
from pathlib import Path

import numpy as np

from splatting.gaussians import HARMONIC_COUNTS, Gaussians

_FORMATS = (b"ascii", b"binary_little_endian", b"binary_big_endian")
_NAMES = {
    "means": ["x", "y", "z"],
    "scales": ["scale_0", "scale_1", "scale_2"],
    "rotations": ["rot_0", "rot_1", "rot_2", "rot_3"],
    "opacities": ["opacity"],
    "colours": ["f_dc_0", "f_dc_1", "f_dc_2"],
}


def read_ply(path: str | os.PathLike[str]) -> Gaussians:
    """As NumPy arrays. The file has the logarithms of the scales, and the logits of the opacities."""
    try:
        return _gaussians(_vertex_element(Path(path).read_bytes()))
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def _vertex_element(content):
    from trimesh.exchange.ply import load_ply  # Slow to import, and rendering does not need it.

    header, body = _split(content)
    # Under another name trimesh leaves the vertices as they are, and does not fail at making a mesh of them.
    header = [[b"element", b"gaussian", *line[2:]] if line[:2] == [b"element", b"vertex"] else line for line in header]
    is_text = header[1][1] == b"ascii"
    rows = [row for row in body.splitlines() if row.strip()] if is_text else []
    tidy = b"\n".join([*map(b" ".join, header), b"end_header", *(rows if is_text else [body])])
    try:
        elements = load_ply(io.BytesIO(tidy), skip_materials=True)["metadata"]["_ply_raw"]
    except KeyError as error:
        raise ValueError(f"its header has the type {error}, which PLY does not.") from None
    except (ValueError, IndexError, TypeError, OverflowError) as error:
        raise ValueError(f"it is cut short, or is not what its PLY header says ({error}).") from None
    if "gaussian" not in elements:
        raise ValueError("it has no `vertex` element.")
    if is_text:
        _check_rows(elements, rows)
    return elements["gaussian"]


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


def _check_rows(elements, rows):
    """trimesh lets wrong counts pass, and would give values to the wrong properties."""
    if len(rows) != (promised := sum(element["length"] for element in elements.values())):
        raise ValueError(f"its header promises {promised} lines of data, but there are {len(rows)}.")
    start = sum(elements[name]["length"] for name in itertools.takewhile("gaussian".__ne__, elements))
    count, properties = elements["gaussian"]["length"], elements["gaussian"]["properties"]
    if any("$LIST" in kind for kind in properties.values()):
        return
    for number, row in enumerate(rows[start : start + count]):
        if (found := len(row.split())) != len(properties):
            raise ValueError(f"vertex {number} has {found} values, but the header names {len(properties)} properties.")


def _gaussians(element):
    count, properties = element["length"], element["properties"]
    highest = max((int(found[1]) for name in properties if (found := re.fullmatch(r"f_rest_(\d+)", name))), default=-1)
    higher = next((each - 1 for each in HARMONIC_COUNTS if 3 * (each - 1) > highest), None)
    if higher is None:
        raise ValueError(f"it has `f_rest_{highest}`, but harmonics of degree 3, the highest, end at `f_rest_44`.")
    names = {**_NAMES, "rest": [f"f_rest_{k}" for k in range(3 * higher)]}
    if missing := [name for group in names.values() for name in group if name not in properties]:
        hint = " It is a compressed scene: export it as plain PLY." * ("packed_position" in properties)
        raise ValueError(f"its vertices lack {', '.join(f'`{name}`' for name in missing)}.{hint}")

    def columns(group):
        table = np.empty((len(names[group]), count), np.float32)
        for column, name in zip(table, names[group] if count else (), strict=False):
            column[:] = element["data"][name].reshape(count)
        return np.ascontiguousarray(table.T)

    # The file has all of red's higher coefficients, then green's, then blue's.
    rest = columns("rest").reshape(count, 3, higher).transpose(0, 2, 1)
    harmonics = np.ascontiguousarray(np.concatenate([columns("colours")[:, None], rest], axis=1))
    with np.errstate(over="ignore"):
        scales, opacities = np.exp(columns("scales")), 1 / (1 + np.exp(-columns("opacities")[:, 0]))
    return Gaussians(columns("means"), scales, columns("rotations"), opacities, harmonics)
