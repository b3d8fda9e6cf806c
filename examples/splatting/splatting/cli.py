"""The `splatting` command."""

import contextlib
import math
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress, TextColumn

import gridwork as gw
import splatting
from splatting import framing, pictures, scenes, starts
from splatting.training import decibels

app = typer.Typer(help="Render, fit and train 3-D gaussians.", no_args_is_help=True, add_completion=False)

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
    up: Annotated[Point | None, typer.Option(help="By default, away from the floor, or else 0 -1 0.")] = None,
    fov: Annotated[float, typer.Option(help="From top to bottom, in degrees.")] = scenes.KNOT_FOV,
    background: Annotated[Point, typer.Option(help="Red, green and blue, from 0 to 1.")] = (0, 0, 0),
    device: Device = None,
):
    """Render a scene to a PNG."""
    with _plain_errors():
        _expect_folder(out)
        ctx = gw.DeviceContext(device)
        gaussians = splatting.knot() if file is None else splatting.read_ply(file)
        if file is None:
            place, middle, above, near = scenes.KNOT_EYE, scenes.KNOT_TARGET, up or framing.USUAL_UP, 0.2
        else:
            place, middle, above, near = framing.viewpoint(gaussians, width, height, ctx, up=up, fov=fov)
        if eye or target:
            place, middle = eye or place, target or middle
            near = min(0.2, math.dist(place, middle) / 20)
        camera = splatting.Camera.look_at(place, middle, width, height, up=above, fov=fov, near=near)
        splatting.write_png(out, splatting.render(gaussians, camera, ctx, background=background))
    where = "--eye {:.4g} {:.4g} {:.4g} --target {:.4g} {:.4g} {:.4g} --up {:.3g} {:.3g} {:.3g}".format(
        *place, *middle, *above
    )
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
    """Fit gaussians to a picture, and write their image."""
    with _plain_errors():
        _expect_folder(out)
        ctx = gw.DeviceContext(device)
        if picture is None:
            wanted = splatting.render(splatting.knot(), scenes.knot_camera(size, -(-size * 9 // 16)), ctx).numpy()
        else:
            wanted = pictures.read_picture(picture, size)
        gaussians, camera = starts.in_front_of(wanted := wanted.clip(0, 1), count)
        trainer = splatting.Trainer(gaussians, views := [(camera, wanted)], steps, ctx)
        _run(trainer, "Fitting")
        splatting.write_png(out, splatting.render(trainer.gaussians(), camera, ctx))
    print(f"Wrote {out}: {count:,} gaussians on {ctx.device.id}, with a PSNR of {trainer.psnr(views):.1f} dB")


@app.command()
def train(
    out: Annotated[Path, typer.Option("--out", "-o", help="The .ply to write.")] = Path("knot.ply"),
    count: Annotated[int, typer.Option(min=1, help="How many gaussians.")] = 4000,
    steps: Annotated[int, typer.Option(min=1)] = 1000,
    views: Annotated[int, typer.Option(min=2, help="How many pictures to learn from.")] = 100,
    size: Annotated[int, typer.Option(min=1, help="Their width.")] = 128,
    device: Device = None,
):
    """Learn the built-in scene from pictures of it, and write it as a .ply."""
    with _plain_errors():
        _expect_folder(out)
        ctx, sides = gw.DeviceContext(device), (size, -(-size * 3 // 4))
        knot = splatting.Gaussians(*map(ctx.tensor, splatting.knot(20_000)))
        cameras = scenes.knot_cameras(views, *sides), scenes.knot_cameras(-(-views // 8), *sides, seed=1)
        seen, unseen = ([(x, splatting.render(knot, x, ctx).numpy().clip(0, 1)) for x in some] for some in cameras)
        trainer = splatting.Trainer(splatting.first_guess(seen, count), seen, steps, ctx)
        _run(trainer, "Training")
        splatting.write_ply(out, trainer.gaussians())
    print(
        f"Wrote {out}: {count:,} gaussians on {ctx.device.id}, with a PSNR of {trainer.psnr(unseen):.1f} dB "
        f"on {len(unseen)} views that it was not trained on"
    )


def _run(trainer, title):
    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[psnr]}")) as progress:
        task = progress.add_task(title, total=trainer.steps, psnr="")
        for step in range(trainer.steps):
            error = trainer.step()
            if step % 10 == 0:  # Reading it waits for the device.
                progress.update(task, psnr=f"{decibels(float(error)):.1f} dB")
            progress.advance(task)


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
