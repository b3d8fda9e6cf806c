"""`gridwork.spatial`: what building costs as the input grows, rays a second, and neighbour search beside SciPy's.

python benchmarks/spatial.py [--sizes 100000 1000000 10000000] [--only build rays neighbours] [--cpu-time] [--save]
"""

import argparse
import functools
import math
import time

import numpy as np
import stored
from scipy.spatial import cKDTree

import gridwork as gw
from gridwork.spatial import Bvh, HashGrid, Mesh

NEIGHBOURS = 32  # For each point, on average.
WARM_UP = 20_000  # Items, in a run that only compiles.
Points = gw.Tensor[gw.f32, gw.DYNAMIC, 3]


def cloud(n):
    """Random points in the unit cube, and the radius that holds `NEIGHBOURS` of them."""
    return np.random.default_rng(0).random((n, 3), np.float32), (NEIGHBOURS / n * 3 / (4 * math.pi)) ** (1 / 3)


def knobbly_torus(n):
    """A closed mesh of about `n` triangles, in random order."""
    side = round(math.sqrt(n / 2))
    a, b = np.meshgrid(*[np.linspace(0, 2 * math.pi, side, endpoint=False, dtype=np.float32)] * 2, sparse=True)
    tube = 0.35 + 0.06 * np.sin(17 * a) * np.cos(11 * b)
    ring = 1 + tube * np.cos(b)
    vertices = np.stack([ring * np.cos(a), ring * np.sin(a), tube * np.sin(b)], axis=-1).reshape(-1, 3)
    here = np.arange(side * side, dtype=np.int32).reshape(side, side)
    right, below, beyond = np.roll(here, 1, 0), np.roll(here, 1, 1), np.roll(here, (1, 1), (0, 1))
    triangles = np.stack([here, right, beyond, here, beyond, below], axis=-1).reshape(-1, 3)
    return vertices, triangles[np.random.default_rng(0).permutation(len(triangles))]


def bytes_in(value):
    if isinstance(value, gw.Tensor):
        return value.size * value.dtype.itemsize
    parts = vars(value).values() if isinstance(value, HashGrid | Bvh | Mesh) else value
    return sum(map(bytes_in, parts)) if isinstance(value, HashGrid | Bvh | Mesh | tuple) else 0


def build(ctx, sizes, milliseconds):
    def cases(n):
        points, radius = cloud(n)
        points = ctx.tensor(points)
        yield "HashGrid", functools.partial(HashGrid, points, radius)
        yield "Bvh", functools.partial(Bvh, points, points + radius / 3)
        points[: n // 2] += 1e3
        yield "Bvh of two far clusters", functools.partial(Bvh, points, points + radius / 3)
        del points
        yield "Mesh", functools.partial(Mesh, *map(ctx.tensor, knobbly_torus(n)))

    yield ["Structure", "Items", "ms", "ns an item", "Bytes kept an item"]
    for n in sizes:
        for name, make in cases(n):
            kept = []
            (ms,) = milliseconds(lambda make=make, kept=kept: kept.append(bytes_in(make())))
            yield [name, f"{n:,}", f"{ms:.2f}", f"{ms * 1e6 / n:.1f}", f"{kept[0] / n:.0f}"]


@gw.kernel
def camera_rays(mesh, depths):
    row, col, side = gw.global_idx.y, gw.global_idx.x, gw.f32(len(depths))
    across, down = gw.f32(col) / side - 0.5, gw.f32(row) / side - 0.5
    depths[row, col] = mesh.cast((0, -2.2, 2.2), (across, 0.7 - 0.7 * down, -0.7 - 0.7 * down)).distance


@gw.kernel
def random_rays(mesh, origins: Points, directions: Points, depths):
    for i in gw.grid.range(len(origins)):
        depths[i] = mesh.cast(origins[i], directions[i]).distance


@gw.kernel
def nearest_points(mesh, places: Points, distances):
    for i in gw.grid.range(len(places)):
        distances[i] = mesh.closest(places[i]).distance


def rays(ctx, sizes, milliseconds):
    side = 512 if ctx.device.kind == "cpu" else 4096
    image, few, r = ctx.empty((side, side)), ctx.empty(side * side // 8), np.random.default_rng(1)
    origins, directions = (ctx.tensor(r.normal(size=(len(few), 3)) * 0.5, gw.f32) for _ in range(2))
    yield ["Triangles", "Camera rays, millions a second", "Share that hit", "Random rays", "Closest points"]
    for n in sizes:
        vertices, triangles = knobbly_torus(n)
        mesh = Mesh(ctx.tensor(vertices), ctx.tensor(triangles))
        near_surface = ctx.tensor(vertices[r.integers(len(vertices), size=len(few))]) + directions * 0.02
        times = milliseconds(
            functools.partial(camera_rays[(side // 8, side // 16), (8, 16)], mesh, image),
            functools.partial(random_rays[gw.AUTO, 128], mesh, origins, directions, few),
            functools.partial(nearest_points[gw.AUTO, 128], mesh, near_surface, few),
        )
        rates = [f"{out.size / ms / 1e3:.2f}" for out, ms in zip((image, few, few), times, strict=True)]
        yield [f"{len(mesh):,}", rates[0], f"{np.isfinite(image.numpy()).mean():.0%}", *rates[1:]]


@gw.kernel
def count_neighbours(grid, points: Points, radius, counts, order):
    for k in gw.grid.range(len(points)):
        i = k if order is None else order[k]
        counts[i] = sum(1 for _ in grid.near(points[i], radius))


def neighbours(ctx, sizes, milliseconds):
    def compare(n, is_ordered):
        points, radius = cloud(n)
        on_device, ours, theirs = ctx.tensor(points), ctx.empty(n, gw.i32), np.empty(n, np.int64)

        def with_gridwork():
            grid = HashGrid(on_device, radius)
            count_neighbours[gw.AUTO, 128](grid, on_device, radius, ours, grid.order if is_ordered else None)

        def with_scipy():
            tree = cKDTree(points, balanced_tree=False)  # Its quickest on such points.
            order = tree.indices if is_ordered else slice(None)
            theirs[order] = tree.query_ball_point(points[order], radius, workers=-1, return_length=True)

        ms, peers_ms = milliseconds(with_gridwork, with_scipy)
        assert (ours.numpy() != theirs).mean() < 1e-3  # SciPy decides the last bit in f64.
        order = "The structure's" if is_ordered else "Random"
        return [f"{n:,}", order, f"{ms:.1f}", f"{peers_ms:.0f}", f"{peers_ms / ms:.1f}"]

    yield ["Points", "Order of queries", "gridwork, ms", "cKDTree, ms", "Speed against cKDTree"]
    yield from (compare(n, is_ordered) for n in sizes for is_ordered in (False, True))


PARTS = {
    "build": (build, "Building spatial structures", "From `f32` input on the device, with its validation."),
    "rays": (rays, "Queries of a mesh", "On a knobbly torus. Closest points start about 0.02 from its surface."),
    "neighbours": (
        neighbours,
        "Neighbour search",
        f"Builds, and counts about {NEIGHBOURS} neighbours of each of some random points, both on all cores.",
    ),
}


def main(sizes, only, rounds, cpu_time, save):
    ctx, clock = gw.DeviceContext(), time.process_time if cpu_time else time.perf_counter

    def timed(work):
        start = clock()
        work()
        ctx.synchronize()
        return (clock() - start) * 1000

    def milliseconds(*contenders, rounds=rounds):
        return np.min([[timed(work) for work in contenders] for _ in range(rounds)], axis=0)

    for name in only:
        part, title, method = PARTS[name]
        method += f" The least of {rounds} turns" if rounds > 1 else " One turn"
        method += ", in processor time summed over all threads." if cpu_time else ", in wall time."
        print(f"\n{title}, on {ctx.device.name}. {method}")
        list(part(ctx, [WARM_UP], functools.partial(milliseconds, rounds=1)))
        table = []
        for row in part(ctx, sizes, milliseconds):
            table.append(row)
            print("  ".join(cell.rjust(max(len(head), 12)) for cell, head in zip(row, table[0], strict=True)))
        if save:
            options = f"--only {name} --sizes {' '.join(map(str, sizes))} --rounds {rounds}"
            options += " --cpu-time" * cpu_time
            result = stored.Result(title, ctx.device.name, method, table, f"python benchmarks/spatial.py {options}")
            stored.save(f"spatial_{name}", result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10**5, 10**6, 10**7])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for the CPU of a machine that is busy")
    parser.add_argument("--save", action="store_true", help="store the figures for docs/performance.md")
    main(**vars(parser.parse_args()))
