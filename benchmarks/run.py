"""Check and time the suite beside its peers: CUDA C on a GPU; PoCL and Numba on the CPU; OpenCL C on OpenCL.

python benchmarks/run.py [--device cpu | opencl:0] [--only NAME ...]
"""

import argparse
import functools
import statistics
import time

from rich import box
from rich.console import Console
from rich.table import Table
from suite import peers
from suite.cases import CASES

import gridwork as gw

console = Console(width=180)
LAUNCHES_PER_GPU_SAMPLE = 5


def time_on_cpu(launch):
    time.sleep(0.05)  # A peer's threads may spin for a while after its launch.
    start = time.perf_counter()
    launch()
    return (time.perf_counter() - start) * 1000


def time_on_gpu(launch):
    import cupy

    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    launch()  # Keeps the GPU busy while the timed launches are queued.
    start.record()
    for _ in range(LAUNCHES_PER_GPU_SAMPLE):
        launch()
    stop.record()
    stop.synchronize()
    return cupy.cuda.get_elapsed_time(start, stop) / LAUNCHES_PER_GPU_SAMPLE


@gw.kernel
def keep_busy(out):
    state = gw.u32(1)
    for _ in range(400_000):
        state = (state ^ (state >> 7)) * 2654435761 | 1
    out[0] = state


@functools.cache
def one_word(ctx):
    return ctx.empty(1, gw.u32)


def time_by_events(queued):
    keep_busy[1, 1](one_word(queued.ctx))  # While the launches are queued, so that Python's time is left out.
    queued()
    start = queued.ctx.record()
    for _ in range(LAUNCHES_PER_GPU_SAMPLE):
        queued()
    return start.elapsed_ms(queued.ctx.record()) / LAUNCHES_PER_GPU_SAMPLE


def opencl_runners(ctx):
    """With the CUDA target too, if it has a GPU of the same name."""
    runners = {
        "OpenCL C": functools.partial(peers.opencl_c, ctx),
        "unchecked": functools.partial(peers.gridwork_on, ctx, checked=False),
        "checked": functools.partial(peers.gridwork_on, ctx),
    }
    if twins := [device for device in gw.devices() if (device.kind, device.name) == ("cuda", ctx.device.name)]:
        runners["CUDA target"] = functools.partial(peers.gridwork_on, gw.DeviceContext(twins[0]), checked=False)
    return runners


def measure(name, case, runners, timer, rounds):
    """The median milliseconds of each runner. They take turns, so that drift falls on all alike."""
    launches, readers = {}, {}  # The readers also keep the buffers alive.
    for label, runner in runners.items():
        if made := runner(name, case):
            launches[label], readers[label] = made
            launches[label]()
            try:
                case.verify(readers[label]())
            except AssertionError as error:
                raise SystemExit(f"{name} is wrong in {label}: {error}") from None
    samples = [{label: timer(launch) for label, launch in launches.items()} for _ in range(rounds)]
    return {label: statistics.median(sample[label] for sample in samples) for label in launches}


def cpu_peers():
    """Those that are installed."""
    found = {}
    for label, runner, probe in (
        ("PoCL", peers.pocl, peers.pocl_queue),
        ("Numba", peers.numba, lambda: __import__("numba")),
    ):
        try:
            probe()
            found[label] = runner
        except Exception as problem:
            console.print(f"{label} is left out: {problem}", markup=False)
    if "PoCL" in found:
        console.print(peers.pocl_queue()[0].device.platform.version, markup=False)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=gw.devices()[0].id, help="cuda, cpu or opencl:N")
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()

    ctx = gw.DeviceContext(options.device)
    device = ctx.device
    if device.kind == "opencl":
        runners, timer, scale = opencl_runners(ctx), time_by_events, device.arch[:3]
        ratios = [(label, "OpenCL C") for label in list(runners)[1:]]
    elif device.kind == "cuda":
        unchecked = functools.partial(peers.gridwork_on_gpu, checked=False)
        runners = {"CUDA C": peers.cuda_c, "unchecked": unchecked, "checked": peers.gridwork_on_gpu}
        ratios, timer, scale = [("unchecked", "CUDA C"), ("checked", "CUDA C")], time_on_gpu, "gpu"
    else:
        others = cpu_peers()
        runners = {"gridwork": peers.gridwork, **others}
        ratios, timer, scale = [(label, "gridwork") for label in others], time_on_cpu, "cpu"

    table = Table(title=f"{device.name}, {device.compute_units} compute units", box=box.MARKDOWN)
    table.add_column("Kernel")
    for heading in ("Size", *(f"{label}, ms" for label in runners), *(f"{a} / {b}" for a, b in ratios)):
        table.add_column(heading, justify="right")
    columns = [[] for _ in ratios]
    for name in options.only:
        with console.status(name):
            case = CASES[name](scale)
            times = measure(name, case, runners, timer, options.rounds)
        cells = [f"{times[label]:.3f}" if label in times else "" for label in runners]
        for column, (a, b) in zip(columns, ratios, strict=True):
            column += [times[a] / times[b]] if a in times else []
            cells.append(f"{column[-1]:.2f}" if a in times else "")
        table.add_row(name, case.size, *cells)
    means = [f"{statistics.geometric_mean(column):.2f}" if column else "" for column in columns]
    table.add_row("geometric mean", "", *[""] * len(runners), *means)
    console.print(table)


if __name__ == "__main__":
    main()
