"""The `splatting` command."""

import contextlib
import importlib.util
import math
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.progress import Progress, TextColumn

import gridwork as gw
import splatting
from splatting import pictures, scenes

app = typer.Typer(help="Render and fit 3-D gaussians.", no_args_is_help=True, add_completion=False)

Point = tuple[float, float, float]
Out = Annotated[Path, typer.Option("--out", "-o", help="The PNG to write.")]
Device = Annotated[str | None, typer.Option(help="Such as cuda or cpu. By default, the best here.")]


@app.command()
def render(
    file: Annotated[Path | None, typer.Argument(help="A 3DGS .ply file. With none, a built-in scene.")] = None,
    out: Out = Path("splats.png"),
    width: Annotated[int, typer.Option(min=1)] = 1280,
    height: Annotated[int, typer.Option(min=1)] = 720,
    eye: Annotated[Point | None, typer.Option(help="The camera's place. By default, one that shows the scene.")] = None,
    target: Annotated[Point | None, typer.Option(help="What it looks at. By default, the scene's middle.")] = None,
    up: Point = (0, -1, 0),
    fov: Annotated[float, typer.Option(help="From top to bottom, in degrees.")] = scenes.KNOT_FOV,
    background: Annotated[Point, typer.Option(help="Red, green and blue, from 0 to 1.")] = (0, 0, 0),
    device: Device = None,
):
    """Render a scene to a PNG."""
    with _plain_errors():
        _expect_folder(out)
        ctx = gw.DeviceContext(device)
        gaussians = splatting.knot() if file is None else splatting.read_ply(file)
        place, middle = (scenes.KNOT_EYE, scenes.KNOT_TARGET) if file is None else _overview(gaussians.means, up, fov)
        place, middle = eye or place, target or middle
        near = min(0.2, math.dist(place, middle) / 20)
        camera = splatting.Camera.look_at(place, middle, width, height, up=up, fov=fov, near=near)
        splatting.write_png(out, splatting.render(gaussians, camera, ctx, background=background))
    where = "--eye {:.3g} {:.3g} {:.3g} --target {:.3g} {:.3g} {:.3g}".format(*place, *middle)
    print(f"Wrote {out}: {len(gaussians.means):,} gaussians on {ctx.device.id}, with {where}")


@app.command()
def fit(
    picture: Annotated[Path | None, typer.Argument(help="Any picture. With none, one of the built-in scene.")] = None,
    out: Out = Path("fitted.png"),
    count: Annotated[int, typer.Option(min=1, help="How many gaussians.")] = 3000,
    steps: Annotated[int, typer.Option(min=1)] = 300,
    size: Annotated[int, typer.Option(min=1, help="The picture is shrunk until no side is longer.")] = 384,
    device: Device = None,
):
    """Fit gaussians to a picture, and write their image. Needs PyTorch."""
    with _plain_errors():
        _expect_folder(out)
        if importlib.util.find_spec("torch") is None:
            raise ValueError("Fitting needs PyTorch: pip install torch")
        import torch

        from splatting.fitting import Fit

        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        ctx = gw.DeviceContext(device)
        if device != "cpu" and not (ctx.device.kind == "cuda" and torch.cuda.is_available()):
            raise ValueError(f"This PyTorch cannot use the device {device}.")
        if picture is None:
            wanted = splatting.render(splatting.knot(), scenes.knot_camera(size, -(-size * 9 // 16)), ctx).numpy()
        else:
            wanted = pictures.read_picture(picture, size)
        fitting = Fit(wanted.clip(0, 1), count, steps, device)
        with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[psnr]}")) as progress:
            task = progress.add_task("Fitting", total=steps, psnr="")
            for _ in range(steps):
                progress.update(task, advance=1, psnr=(psnr := f"{fitting.step():.1f} dB"))
        splatting.write_png(out, fitting.image().detach())
    print(f"Wrote {out}: {count:,} gaussians on {ctx.device.id}, with a PSNR of {psnr}")


def _overview(means, up, fov):
    """An eye and a target that show most of the gaussians. Captures have strays far away, so not all."""
    means = means[np.isfinite(means).all(axis=1)].astype(np.float64)
    middle = np.median(means, axis=0) if len(means) else np.zeros(3)
    radius = np.quantile(np.linalg.norm(means - middle, axis=1), 0.7) if len(means) else 0
    level = np.array([0, -1, 0] if abs(up[2]) > abs(up[1]) else [0, 0, -1])
    back = 0.9 * level + 0.4 * np.array(up) / (math.hypot(*up) or 1)  # From a little above, so that a floor shows.
    return middle + back * (radius or 1) / math.sin(math.radians(np.clip(fov, 1, 179)) / 2), middle


def _expect_folder(out):
    if out.is_dir() or not out.parent.is_dir():
        raise ValueError(f"--out must name a file in a folder that exists, not {out}.")


@contextlib.contextmanager
def _plain_errors():
    try:
        yield
    except (OSError, ValueError, gw.LaunchError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
