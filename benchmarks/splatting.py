"""Times the splatting example at 1920 x 1080: a whole frame, and each stage. On a GPU it also times blending against
CUDA C.

python benchmarks/splatting.py [--count N]. A GPU needs PyTorch and CuPy; GRIDWORK_DEVICE=cpu needs neither.
"""

import argparse
import itertools
import statistics
import time
from pathlib import Path

import numpy as np
import timing
from splatting_scenes import BACKGROUND, HEIGHT, WIDTH, haze, knot

import gridwork as gw

# isort: split
import splatting
from splatting import blending
from splatting.camera import View, pack
from splatting.rendering import Frame


def call_to_finish(ctx, work, rounds):
    def once():
        start = time.perf_counter()
        work()
        ctx.synchronize()
        return (time.perf_counter() - start) * 1000

    return statistics.median([once() for _ in range(2 * rounds)][rounds:])


def stages(frame, image, rounds):
    """Between events, so a stage's time includes any wait for the host."""
    steps = {"project": frame.project, "bin": frame.bin, "sort": frame.sort}
    steps["blend"] = lambda: frame.blend(BACKGROUND, image)
    samples = []
    for _ in range(rounds):
        frame.ctx.synchronize()
        events = [frame.ctx.record()]
        for step in steps.values():
            step()
            events.append(frame.ctx.record())
        samples.append([start.elapsed_ms(stop) for start, stop in itertools.pairwise(events)])
    return {f"  {name}, ms": median for name, median in zip(steps, np.median(samples, axis=0), strict=True)}


def against_cuda_c(frame, image):
    import cupy

    source = Path(__file__).with_suffix(".cu").read_text(encoding="utf-8")
    inputs = [cupy.from_dlpack(tensor) for tensor in (frame.splats, frame.keys, frame.starts)]
    theirs, contenders = cupy.empty(image.shape, np.float32), {}
    arguments = *inputs, *np.float32(BACKGROUND), theirs, np.int32(WIDTH), np.int32(HEIGHT)
    for unroll in (1, 2, 4, 8):
        kernel = cupy.RawKernel(source, "blend", options=(f"-DUNROLL_BY={unroll}",))
        contenders[unroll] = lambda kernel=kernel: kernel((frame.tiles,), (blending.THREADS,), arguments)
        theirs.fill(np.nan)
        contenders[unroll]()
        errors = abs(theirs.get() - image.numpy())  # Rounding can put a splat on either side of alpha's threshold.
        assert errors.max() < 0.02 and errors.mean() < 1e-6, "the two kernels disagree"
    times = timing.milliseconds({"ours": lambda: frame.blend(BACKGROUND, image), **contenders}, rounds=15)
    ours, best = times.pop("ours"), min(times.values())
    return {"blending alone, ms": ours, "the same in CUDA C, ms": best, "time against C": ours / best}


def with_gradients(ctx, gaussians, camera, rounds):
    import torch
    from splatting.torch import render

    leaves = splatting.Gaussians(*[tensor.detach().requires_grad_() for tensor in gaussians])
    weights = torch.randn(HEIGHT, WIDTH, 3, device="cuda")
    both = call_to_finish(ctx, lambda: torch.autograd.grad(render(leaves, camera), leaves, weights), rounds)
    return {"forward and backward, ms": both}


def measure(ctx, gaussians, camera):
    on_gpu = ctx.device.kind == "cuda"
    if on_gpu:
        import torch

        gaussians = splatting.Gaussians(*[torch.from_numpy(array).cuda() for array in gaussians])
        ctx = gw.DeviceContext.of(gaussians.means)
    rounds, image = 25 if on_gpu else 5, ctx.empty((HEIGHT, WIDTH, 3))
    whole = call_to_finish(ctx, lambda: splatting.render(gaussians, camera, ctx, background=BACKGROUND), rounds)
    frame = Frame(ctx, gaussians, View.unpack(pack(camera), WIDTH, HEIGHT))
    times = {"frame, ms": whole, **stages(frame, image, rounds)}
    if on_gpu:
        times |= against_cuda_c(frame, image) | with_gradients(ctx, gaussians, camera, rounds)
    drawn = np.count_nonzero(frame.boxes.numpy()[:, 3])
    counts = {"gaussians drawn": drawn, "overlaps with tiles": frame.overlaps, "most in one tile": frame.longest}
    return {name: f"{count:,}" for name, count in counts.items()} | {name: f"{ms:.3f}" for name, ms in times.items()}


def main():
    ctx, parser = gw.DeviceContext(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000 if ctx.device.kind == "cuda" else 100_000)
    count = parser.parse_args().count
    columns = {scene.__name__: measure(ctx, *scene(count)) for scene in (knot, haze)}
    print(f"{count:,} gaussians of degree 3 on {ctx.device.name}, with {ctx.device.compute_units} compute units")
    print(" " * 26 + "".join(f"{name:>12}" for name in columns))
    for row in columns["knot"]:
        print(f"{row:26}" + "".join(f"{column[row]:>12}" for column in columns.values()))


if __name__ == "__main__":
    main()
