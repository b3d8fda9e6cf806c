"""The same picture in plain PyTorch, for checking: every gaussian at every pixel, with no tiles and no kernels.

It shares no code with the renderer, and works in the tensors' own type.
"""

import torch
from torch.nn.functional import normalize


def render(gaussians, camera, *, background=(0, 0, 0)):
    like = gaussians.means
    matrix = torch.as_tensor(camera.world_to_camera).to(like)
    turn, shift = matrix[:3, :3], matrix[:3, 3]
    depths = (gaussians.means @ turn.T + shift)[:, 2]
    order = depths.argsort(stable=True)
    means, scales, rotations, opacities, harmonics = (
        tensor[order[depths[order] > camera.near]] for tensor in gaussians
    )

    size, focal = like.new_tensor([camera.width, camera.height]), like.new_tensor(camera.focal)
    centre = size / 2 if camera.centre is None else like.new_tensor(camera.centre)
    places = means @ turn.T + shift
    pixels = focal * places[:, :2] / places[:, 2:] + centre
    lean = centre - pixels.clamp(-0.15 * size, 1.15 * size)
    jacobians = torch.cat([focal.diag().expand(len(means), 2, 2), lean[..., None]], 2) / places[:, 2, None, None]
    axes = jacobians @ turn @ _rotations(normalize(rotations)) * scales[:, None]
    conics = (axes @ axes.mT + 0.3 * torch.eye(2).to(like)).inverse()

    functions = _harmonics(*normalize(means + turn.inverse() @ shift).T)[:, : harmonics.shape[1], None]
    colours = ((functions * harmonics).sum(1) + 0.5).relu()

    grid = torch.meshgrid(torch.arange(camera.width), torch.arange(camera.height), indexing="xy")
    offsets = torch.stack(grid, 2).to(like)[:, :, None] + 0.5 - pixels
    squares = torch.einsum("hwni,nij,hwnj->hwn", offsets, conics, offsets)
    alphas = (opacities * torch.exp(-squares / 2)).clamp(max=0.99)
    alphas = alphas * (alphas >= 1 / 255)
    alphas = alphas * ((1 - alphas).cumprod(2) >= 1e-4)
    light = torch.cat([like.new_ones(camera.height, camera.width, 1), 1 - alphas], 2).cumprod(2)
    return (alphas * light[..., :-1]) @ colours + light[..., -1:] * like.new_tensor(background)


def _rotations(quaternions):
    w, x, y, z = quaternions.T
    zero = torch.zeros_like(w)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], 1).reshape(-1, 3, 3)
    return torch.eye(3).to(w) + 2 * w[:, None, None] * cross + 2 * cross @ cross


def _harmonics(x, y, z):
    functions = [
        0.28209479177 * torch.ones_like(x),
        -0.48860251190 * y,
        0.48860251190 * z,
        -0.48860251190 * x,
        1.09254843059 * x * y,
        -1.09254843059 * y * z,
        0.31539156525 * (3 * z**2 - 1),
        -1.09254843059 * x * z,
        0.54627421530 * (x**2 - y**2),
        -0.59004358993 * y * (3 * x**2 - y**2),
        2.89061144264 * x * y * z,
        -0.45704579946 * y * (5 * z**2 - 1),
        0.37317633259 * z * (5 * z**2 - 3),
        -0.45704579946 * x * (5 * z**2 - 1),
        1.44530572132 * z * (x**2 - y**2),
        -0.59004358993 * x * (x**2 - 3 * y**2),
    ]
    return torch.stack(functions, 1)
