"""A tile-based renderer for 3-D gaussians. `splatting.torch.render` is the same for PyTorch's autograd."""

from splatting.camera import Camera
from splatting.framing import overview
from splatting.gaussians import Gaussians
from splatting.pictures import write_png
from splatting.ply import read_ply, write_ply
from splatting.rendering import render
from splatting.scenes import knot
from splatting.starts import first_guess
from splatting.training import Trainer

__all__ = [
    "Camera",
    "Gaussians",
    "Trainer",
    "first_guess",
    "knot",
    "overview",
    "read_ply",
    "render",
    "write_ply",
    "write_png",
]
