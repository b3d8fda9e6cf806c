"""Structures for finding what is near a point, in a box or along a ray. Each is built on the device, from the host,
and is then passed to kernels, which call its queries."""

from gridwork.spatial.bvh import Bvh
from gridwork.spatial.hash_grid import HashGrid
from gridwork.spatial.mesh import Hit, Mesh

__all__ = ["Bvh", "HashGrid", "Hit", "Mesh"]
