"""The host's side of a frame. Sizes are only ever run-time values, and each kernel runs in every frame, even an empty
one. So the first frame compiles all there is.
"""

from typing import Any

import numpy as np

import gridwork as gw
from splatting import binning, blending, projection, sorting
from splatting.camera import Camera, View, finite_numbers, pack
from splatting.gaussians import Gaussians, GaussianTensors, check_shapes
from splatting.splats import PADDED, TILE


def render(
    gaussians: Gaussians, camera: Camera, ctx: gw.DeviceContext | None = None, *, background: Any = (0, 0, 0)
) -> gw.Tensor:
    """An `f32` image of shape (height, width, 3). With no `ctx`, it runs where a launch on these arrays would.

    `gw.grad` and `gw.vjp` differentiate it for the five arrays.
    """
    check_shapes(gaussians)
    view, colour = View.unpack(pack(camera), camera.width, camera.height), as_colour(background)
    if ctx is None:
        ctx = _context_for(gaussians)
    elif not isinstance(ctx, gw.DeviceContext):
        raise TypeError(f'`ctx` must be a context, such as `gw.DeviceContext("cuda")`, not {ctx!r}.')
    image = ctx.empty((camera.height, camera.width, 3))
    Frame(ctx, gaussians, view).prepare().blend(colour, image)
    return image


def as_colour(background: Any) -> tuple[float, ...]:
    return tuple(finite_numbers("background", background, (3,)).tolist())


class Frame:
    """The stages, in order, and the arrays that they hand on."""

    def __init__(self, ctx: gw.DeviceContext, gaussians: Gaussians, view: View):
        self.ctx, self.view = ctx, view
        named = zip(Gaussians._fields, gaussians, strict=True)
        self.gaussians = GaussianTensors(*[_dense_on(ctx, name, array) for name, array in named])
        self.count = len(self.gaussians.means)
        self.tiles_across = gw.ceildiv(view.size[0], TILE)
        self.tiles = self.tiles_across * gw.ceildiv(view.size[1], TILE)

    def prepare(self):
        self.project()
        self.bin()
        self.sort()
        return self

    def project(self):
        ctx, n = self.ctx, self.count
        self.splats, self.depths, self.boxes = ctx.empty((n, PADDED)), ctx.empty(n), ctx.empty((n, 4), gw.i32)
        by_block = ctx.empty(max(gw.ceildiv(n, projection.THREADS), 1), gw.i64)
        self._launch(projection.project, n, projection.THREADS)(
            self.gaussians, self.view, self.splats, self.depths, self.boxes, by_block
        )
        self.totals = ctx.empty(2, gw.i64)
        binning.add_up[1, binning.THREADS, ctx](by_block, self.totals)

    def bin(self):
        ctx = self.ctx
        counts, self.starts = ctx.zeros(self.tiles, gw.i32), ctx.empty(self.tiles + 1, gw.i32)
        self._launch(binning.count, self.count, binning.THREADS)(self.boxes, self.tiles_across, self.totals, counts)
        binning.allot[1, min(1024, ctx.device.max_threads_per_block), ctx](counts, self.starts, self.totals[1:])
        self.overlaps, self.longest = self.totals.numpy().tolist()  # The frame's one wait.
        if self.overlaps > binning.MOST_OVERLAPS:
            raise ValueError(
                f"The gaussians overlap {self.overlaps:,} tiles in all, and the limit is {binning.MOST_OVERLAPS:,}. "
                "`scales` are standard deviations: are they too large?"
            )
        self.keys = ctx.empty(self.overlaps, gw.u64)
        self._launch(binning.fill, self.count, binning.THREADS)(
            self.boxes, self.depths, self.tiles_across, counts, self.keys
        )

    def sort(self):
        sorting.sort_tiles(self.ctx, self.keys, self.starts, self.longest)

    def blend(self, background, image):
        blending.blend[max(self.tiles, 1), blending.THREADS, self.ctx](
            self.splats, self.keys, self.starts, background, image
        )

    def _launch(self, kernel, count, threads):
        return kernel[max(gw.ceildiv(count, threads), 1), threads, self.ctx]


def _owner(array):
    """The context of an array that is on a GPU or is gridwork's own, else None."""
    if isinstance(array, np.ndarray):
        return None
    if isinstance(array, gw.Tensor):
        return array.ctx
    ctx = gw.DeviceContext.of(array)
    return ctx if ctx.device.kind == "cuda" else None


def _context_for(gaussians):
    owners = [owner for owner in map(_owner, gaussians) if owner is not None]
    on_gpus = [owner for owner in owners if owner.device.kind == "cuda"]
    return (on_gpus or owners or [gw.array([0]).ctx])[0]


def _dense_on(ctx, name, array):
    """Row-major `f32` on the context's device, since kernels would be compiled again for other types and strides."""
    if isinstance(array, np.ndarray) and array.dtype.kind in "fiu":
        array = np.require(array, np.float32, ["C_CONTIGUOUS", "ALIGNED"])
    array = array.detach() if hasattr(array, "requires_grad") else array  # `torch.py` sees to gradients.
    tensor = gw.Tensor(array)
    if not (tensor.dtype.is_float or tensor.dtype.is_integer):
        raise TypeError(f"`{name}` must hold real numbers, not {tensor.dtype}.")
    if tensor.dtype is gw.f32 and _is_dense(tensor) and gw.DeviceContext.of(array).device.id == ctx.device.id:
        return tensor
    return ctx.tensor(tensor, gw.f32)


def _is_dense(tensor):
    axes = zip(tensor.shape, tensor.strides, gw.Layout.row_major(*tensor.shape).strides, strict=True)
    return not tensor.size or all(extent == 1 or stride == dense for extent, stride, dense in axes)
