"""Times the suite's differentiable programs with their gradients, beside the same launches alone.

python benchmarks/gradients.py [--only sph cloth] [--save MACHINE]
"""

import argparse
import statistics
import time

import numpy as np
import stored
from suite import peers
from suite.cases import CASES
from suite.programs import PROGRAMS, UNTUNED

import gridwork as gw

ROUNDS = 5
NAMES = (
    "saxpy stencil transpose reduction naive_matmul tiled_matmul nbody gelu spmv pagerank marching_stencil "
    "lattice_boltzmann bilateral_filter sph mpm lennard_jones rms_norm finite_elements seismic_wave "
    "volume_rendering cloth cross_entropy"
).split()
NOTES = {
    "cpu": "A read that is not a thread's own element becomes an add under a lock, which costs several times what "
    "the read did. The simplest kernels are bound by memory, for the copies and the gradients.",
    "cuda": "A read becomes an atomic add, and those are slow where many blocks read one element, as in the matmuls. "
    "Each launch also costs about half a millisecond of Python, which `gw.graph` round the gradient saves.",
}
METHOD = (
    "Forward is a program's launches. Both is `gw.vjp` of those launches and one call of its `pull`, for the "
    "gradient of every float array that the program reads, so it includes copying those arrays and allocating the "
    f"results and the gradients. Each time is the least of {ROUNDS} interleaved rounds."
)


def leaves(item):
    return [leaf for part in item for leaf in leaves(part)] if isinstance(item, tuple) else [item]


def is_float(array) -> bool:
    return not np.issubdtype(array.dtype, np.integer)


def start(launch) -> None:
    peers.as_kernel(launch.kernel)[launch.grid, launch.block](*launch.arguments)


def as_function(case, ctx):
    """The case's inputs, and a function from those to its float outputs."""
    arrays = {id(a): a for launch in case.launches for a in leaves(launch.arguments) if isinstance(a, np.ndarray)}
    read = {key: array for key, array in arrays.items() if not np.isnan(array).any()}  # Results start as NaN.
    inputs = {key: ctx.tensor(array) for key, array in read.items() if is_float(array)}
    fixed = {key: ctx.tensor(array) for key, array in read.items() if not is_float(array)}

    def run(inputs):
        given = fixed | inputs

        def place(array):
            return given[id(array)] if id(array) in given else ctx.empty(array.shape, array.dtype)

        launches, outputs = peers.placed(case, place)
        for launch in launches:
            start(launch)
        return [output for output in outputs if output.dtype.is_float]

    return inputs, run


def milliseconds(work, ctx, clock) -> float:
    ctx.synchronize()
    began = clock()
    work()
    ctx.synchronize()
    return (clock() - began) * 1e3


def measure(name: str, ctx, clock) -> tuple[float, float]:
    case = (CASES | PROGRAMS | UNTUNED)[name]("cpu" if ctx.device.kind == "cpu" else "gpu")
    inputs, run = as_function(case, ctx)
    launches, _ = peers.placed(case, ctx.tensor)
    random = np.random.default_rng(1)
    seeds = [ctx.tensor(random.standard_normal(out.shape), out.dtype) for out in gw.vjp(run, inputs)[0]]

    def forward():
        for launch in launches:
            start(launch)

    def both():
        return gw.vjp(run, inputs)[1](seeds)[0]

    forward()
    gradients = [gradient.numpy() for gradient in both().values()]
    assert all(np.isfinite(g).all() for g in gradients) and any(g.any() for g in gradients), name
    return np.min([[milliseconds(work, ctx, clock) for work in (forward, both)] for _ in range(ROUNDS)], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=NAMES, choices=NAMES, metavar="NAME")
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine, with one CPU thread")
    parser.add_argument("--save", metavar="MACHINE", help="store the table under this machine's name")
    options = parser.parse_args()
    table, ratios = [["Program", "Forward, ms", "Both, ms", "Times the forward time"]], []
    with gw.DeviceContext() as ctx:
        for name in options.only:
            forward, both = measure(name, ctx, time.process_time if options.processor_time else time.perf_counter)
            ratios.append(both / forward)
            table.append([name.replace("_", " "), f"{forward:.2f}", f"{both:.2f}", f"{ratios[-1]:.1f}"])
            print(*table[-1], sep="\t", flush=True)
    table.append(["Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.1f}"])
    print(table[-1][0], table[-1][-1])
    if options.save:
        cores = f" It ran on {ctx.device.compute_units} cores." * (ctx.device.kind == "cpu")
        method = METHOD + (" Times are the processor's, on one thread." if options.processor_time else cores)
        command = "python benchmarks/gradients.py" + " --processor-time" * options.processor_time
        notes = NOTES.get(ctx.device.kind, "")
        result = stored.Result("Whole programs with their gradients", options.save, method, table, command, notes)
        stored.save("gradients", result)


if __name__ == "__main__":
    main()
