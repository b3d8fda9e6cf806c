"""`render` as a PyTorch op, with gradients for all five arrays."""

from collections.abc import Sequence

import torch

import gridwork as gw
from gridwork.interop.torch import custom_op
from splatting.camera import Camera, View, pack
from splatting.gaussians import Gaussians, check_shapes
from splatting.rendering import Frame, as_colour

__all__ = ["render"]


def render(gaussians: Gaussians, camera: Camera, *, background: Sequence[float] = (0, 0, 0)) -> torch.Tensor:
    """A `float32` image of shape (height, width, 3), on the device of the gaussians' tensors."""
    check_shapes(gaussians)
    for name, tensor in zip(Gaussians._fields, gaussians, strict=True):
        if not isinstance(tensor, torch.Tensor) or tensor.is_complex():
            raise TypeError(f"`{name}` must be a PyTorch tensor of real numbers.")
    if len({tensor.device for tensor in gaussians}) > 1:
        raise ValueError(f"The tensors must be on one device, not on {[str(tensor.device) for tensor in gaussians]}.")
    if isinstance(background, torch.Tensor) and background.requires_grad:
        raise ValueError("`background` gets no gradient. Detach it.")
    dense = [tensor.float().contiguous() for tensor in gaussians]
    return _render(*dense, pack(camera), camera.width, camera.height, [float(part) for part in background])


def _forward(image, means, scales, rotations, opacities, harmonics, camera, width, height, background):
    gaussians = Gaussians(means, scales, rotations, opacities, harmonics)
    frame = Frame(gw.DeviceContext.of(means), gaussians, View.unpack(camera, width, height))
    frame.prepare().blend(as_colour(background), image)


@custom_op("splatting::render", _forward, backward=gw.AUTO)
def _render(
    means: torch.Tensor,
    scales: torch.Tensor,
    rotations: torch.Tensor,
    opacities: torch.Tensor,
    harmonics: torch.Tensor,
    camera: Sequence[float],
    width: int,
    height: int,
    background: Sequence[float],
) -> torch.Tensor:
    return means.new_empty((height, width, 3))
