"""The programs' registries, and the types that they share."""

import gridwork as gw

from ..case import registry

PROGRAMS, program = registry()
UNTUNED, untuned = registry()

N = gw.DYNAMIC
Floats, Ints = gw.Tensor[gw.f32, N], gw.Tensor[gw.i32, N]
Vec3s, Vec4s, Mat3s = gw.Tensor[gw.f32, N, 3], gw.Tensor[gw.f32, N, 4], gw.Tensor[gw.f32, N, 3, 3]
