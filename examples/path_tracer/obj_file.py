"""Reads the shape in a Wavefront `.obj` file. Materials, textures, normals, lines and groups are passed over."""

import io
import math
from pathlib import Path

import numpy as np
import webencodings


def statements(path):
    """Each statement's line number and words."""
    text, _ = webencodings.decode(Path(path).read_bytes(), "utf-8")
    words = []
    for number, line in enumerate(io.StringIO(text + "\n\n", newline=None), 1):
        line = line.partition("#")[0].rstrip()
        words += line.removesuffix("\\").split()
        if words and not line.endswith("\\"):
            yield number, words
            words = []


def read_obj(path):
    """The vertices and the triangles. A `ValueError` names any line that cannot be read."""
    vertices, faces = [], []
    for number, (keyword, *words) in statements(path):
        try:
            if keyword.lower() == "v":  # A weight or a colour may follow.
                wanted = "A vertex is three finite numbers, such as `v 0 1.5 -2`"
                vertices.append([float(word) for word in words[:3]])
                is_right = len(words) >= 3 and all(map(math.isfinite, vertices[-1]))
            elif keyword.lower() == "f":  # Each corner is `v`, `v/vt`, `v//vn` or `v/vt/vn`.
                wanted = "A face is three or more vertices, counted from 1 or back from -1, such as `f 1 2 3`"
                corners = [int(word.partition("/")[0]) for word in words]
                faces.append((number, [k + len(vertices) if k < 0 else k - 1 for k in corners]))
                is_right = len(corners) >= 3 and min(faces[-1][1]) >= 0
            else:
                wanted = "A statement starts with a word such as `v` or `f`, and then a space"
                is_right = keyword.replace("_", "").isalpha() or keyword == "curv2"
        except ValueError:
            is_right = False
        if not is_right:
            raise ValueError(f"{path}, line {number}: cannot read {' '.join([keyword, *words])[:60]!r}. {wanted}.")
    if not faces:
        raise ValueError(f"{path} has no faces, which are lines such as `f 1 2 3`.")
    points = np.array(vertices)
    triangles: list[list[int]] = []
    for number, face in faces:
        if max(face) >= len(points):
            raise ValueError(f"{path}, line {number}: there is no vertex {max(face) + 1}, only {len(points)}.")
        triangles += [face] if len(face) == 3 else cut_up(face, points[face])
    return points, np.array(triangles, np.int32)


def cut_up(face, corners):
    """Triangles that cover a polygon, which need not be convex. It cuts off one corner after another."""
    corners = corners - corners[0]
    normal = np.cross(corners[:-1], corners[1:]).sum(axis=0)
    axis = abs(normal).argmax()
    handedness = 1j if normal[axis] > 0 else -1j
    flat = (corners[:, axis - 2] + handedness * corners[:, axis - 1]).tolist()  # In the plane, going anticlockwise.

    def turn(a, b, c):
        return ((b - a).conjugate() * (c - a)).imag

    def is_ear(k):
        a, b, c = flat[k - 2], flat[k - 1], flat[k]
        others = (p for p in flat if p not in (a, b, c))
        return turn(a, b, c) > 0 and all(min(turn(a, b, p), turn(b, c, p), turn(c, a, p)) < 0 for p in others)

    face, triangles = list(face), []
    while len(face) > 3:
        k = next(filter(is_ear, range(len(face))), 0)
        triangles.append([face[k - 2], face[k - 1], face[k]])
        del face[k - 1], flat[k - 1]
    return [*triangles, face]
