"""Times the splatting example's derived backward pass against a hand-written one.

python benchmarks/splatting_backward.py [--count N] [--save]
"""

import argparse
import time

import numpy as np
import stored
from splatting_scenes import BACKGROUND, HEIGHT, WIDTH, haze, knot

import gridwork as gw

# isort: split
import splatting
import splatting_by_hand
from splatting.camera import View, pack
from splatting.rendering import Frame


def measure(ctx, gaussians, camera):
    gaussians, on_cpu = splatting.Gaussians(*map(ctx.tensor, gaussians)), ctx.device.kind == "cpu"
    frame = Frame(ctx, gaussians, View.unpack(pack(camera), WIDTH, HEIGHT)).prepare()
    image, pull = gw.vjp(lambda scene: splatting.render(scene, camera, ctx, background=BACKGROUND), gaussians)
    weights = ctx.tensor(np.random.default_rng(0).standard_normal(image.shape, np.float32))
    passes = lambda: pull(weights)[0], lambda: splatting_by_hand.backward(frame, image, weights)
    for ours, theirs in zip(*(work() for work in passes), strict=True):
        assert np.linalg.norm((ours - theirs).numpy()) < 1e-2 * np.linalg.norm(theirs.numpy()), "the gradients disagree"
    clock = time.process_time if on_cpu else time.perf_counter

    def once(work):
        start = clock()
        work()
        ctx.synchronize()
        return (clock() - start) * 1000

    works = lambda: splatting.render(gaussians, camera, ctx, background=BACKGROUND), *passes
    forward, ours, theirs = np.min([list(map(once, works)) for _ in range(3 if on_cpu else 25)], axis=0)
    return [*(f"{ms:,.{0 if on_cpu else 2}f}" for ms in (forward, ours, theirs)), f"{ours / theirs:.2f}"]


def main():
    ctx, parser = gw.DeviceContext(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000 if ctx.device.kind == "cpu" else 1_000_000)
    parser.add_argument("--save", action="store_true", help="store the result in benchmarks/results")
    options = parser.parse_args()
    table = [["Scene", "Frame, ms", "Derived, ms", "Hand-written, ms", "Time against hand-written"]]
    table += [[scene.__name__.title(), *measure(ctx, *scene(options.count))] for scene in (knot, haze)]
    print("\n".join("".join(f"{cell:>27}" for cell in row) for row in table))
    if options.save:
        clock = "the processor time of all cores" if ctx.device.kind == "cpu" else "from the call to the finish"
        method = (
            f"{options.count:,} gaussians of degree 3 at {WIDTH} \N{MULTIPLICATION SIGN} {HEIGHT}. "
            "The backward pass alone, as `gw.vjp` derives it, and as "
            "[written by hand](../benchmarks/splatting_by_hand.py). "
            f"Each time is {clock}, and is the least of several that were taken by turns."
        )
        notes = (
            "The hand-written pass goes through a tile's splats once, since it finds what lies behind each from the "
            "finished pixel. The derived one goes forwards three times, to size its tape, to fill it and to keep "
            "each splat's light, and then backwards."
        )
        command = "python benchmarks/splatting_backward.py"
        result = stored.Result("Splatting's derived gradients", ctx.device.name, method, table, command, notes)
        stored.save("splatting_backward", result)


if __name__ == "__main__":
    main()
