"""A pinhole camera. As in COLMAP and OpenCV, it looks along its +z, with +x to the right and +y down."""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple

import numpy as np

import gridwork as gw

LONGEST_SIDE = 16384


@dataclasses.dataclass(frozen=True, eq=False)
class Camera:
    world_to_camera: Any  # 4 x 4 or 3 x 4.
    width: int
    height: int
    focal: tuple[float, float]  # In pixels.
    centre: tuple[float, float] | None = None  # Where the axis meets the image; by default its middle.
    near: float = 0.2  # A gaussian whose mean is no deeper than this is not drawn.

    def __post_init__(self):
        for name in ("width", "height"):
            side = getattr(self, name)
            if not isinstance(side, numbers.Integral) or not 0 <= int(side) <= LONGEST_SIDE:
                raise ValueError(f"`{name}` must be a whole number from 0 to {LONGEST_SIDE}, not {side!r}.")
        matrix = finite_numbers("world_to_camera", self.world_to_camera, (4, 4), (3, 4))
        if not np.allclose(matrix[3:], [0, 0, 0, 1], atol=1e-5):
            raise ValueError(f"The last row of `world_to_camera` is {matrix[3]}, not [0 0 0 1]. Is it transposed?")
        if np.linalg.matrix_rank(matrix[:3, :3]) < 3:
            raise ValueError("`world_to_camera` has no inverse.")
        focal = finite_numbers("focal", self.focal, (2,))
        if focal.min() <= 0 or finite_numbers("near", self.near, ()) <= 0:
            raise ValueError(f"`focal` and `near` must be positive, but they are {self.focal} and {self.near}.")
        middle = self.width / 2, self.height / 2
        centre = finite_numbers("centre", middle if self.centre is None else self.centre, (2,))
        eye = -np.linalg.solve(matrix[:3, :3], matrix[:3, 3])
        # Plain floats, worked out once, since every frame and every traced graph needs them.
        packed = np.concatenate([matrix[:3].ravel(), eye, focal, centre, [self.near]])
        object.__setattr__(self, "_packed", tuple(packed.tolist()))

    @classmethod
    def look_at(cls, eye, target, width: int, height: int, *, up=(0, -1, 0), fov: float = 50, near: float = 0.2):
        """`fov` is the angle from the image's top to its bottom, in degrees."""
        eye, target = finite_numbers("eye", eye, (3,)), finite_numbers("target", target, (3,))
        forward = target - eye
        right = np.cross(forward, finite_numbers("up", up, (3,)))
        if not right.any():
            raise ValueError("`eye` and `target` must differ, and the line between them must not run along `up`.")
        if not 0 < fov < 180:
            raise ValueError(f"`fov` must be between 0 and 180 degrees, not {fov}.")
        axes = np.array([axis / np.linalg.norm(axis) for axis in (right, np.cross(forward, right), forward)])
        focal = max(height, 1) / 2 / math.tan(math.radians(fov) / 2)
        return cls(np.column_stack([axes, -axes @ eye]), width, height, (focal, focal), near=near)


class View(NamedTuple):
    """A camera, as kernels take it. Every field is a run-time value, so a new camera compiles nothing."""

    matrix: tuple[gw.f32, ...]  # Three rows of four.
    eye: tuple[gw.f32, ...]
    focal: tuple[gw.f32, ...]
    centre: tuple[gw.f32, ...]
    near: gw.f32
    size: tuple[gw.i32, ...]  # Width and height.

    @classmethod
    def unpack(cls, packed, width, height):
        return cls(packed[:12], packed[12:15], packed[15:17], packed[17:19], packed[19], (int(width), int(height)))


def pack(camera: Any) -> tuple[float, ...]:
    if not isinstance(camera, Camera):
        raise TypeError(f"`camera` must be a `splatting.Camera`, not {type(camera).__name__}.")
    return camera._packed  # type: ignore[attr-defined]


def finite_numbers(name, value, *shapes):
    array = np.array(value.tolist() if hasattr(value, "tolist") else value, np.float64)
    if array.shape not in shapes or not np.isfinite(array).all():
        raise ValueError(f"`{name}` must be finite, with the shape {' or '.join(map(str, shapes))}, not {value!r}.")
    return array
