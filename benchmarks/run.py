"""Check and time the suite beside its peers: CUDA C on a GPU; PoCL and Numba on the CPU; OpenCL C on OpenCL.

python benchmarks/run.py [--device cpu | opencl:0] [--only NAME ... | kernels | programs | untuned]
python benchmarks/run.py --sass [sm_90]   # With no GPU: compare machine code with CUDA C's.
python benchmarks/run.py --verify         # With no GPU: compare the results of all three versions, at a tiny size.
"""

import argparse
import functools
import math
import os
import statistics
import sys
import time

import stored
from rich import box
from rich.console import Console
from rich.table import Table
from suite import peers, sass
from suite.cases import CASES
from suite.programs import PROGRAMS, UNTUNED

import gridwork as gw

console = Console(width=200)
LAUNCHES_PER_GPU_SAMPLE = 5
GROUPS = {"kernels": CASES, "programs": PROGRAMS, "untuned": UNTUNED}
TITLES = {
    "kernels": ("small_kernels", "Small kernels"),
    "programs": ("programs", "Whole programs"),
    "untuned": ("untuned_programs", "Programs that nothing was tuned on"),
}
DEVICES = {"cuda": "on a GPU", "cpu": "on the CPU", "opencl": "on OpenCL"}
EVERY = CASES | PROGRAMS | UNTUNED


def time_on_cpu(launch):
    time.sleep(0.05)  # A peer's threads may spin for a while after its launch.
    start = time.perf_counter()
    launch()
    return (time.perf_counter() - start) * 1000


def time_on_one_core(launch):
    start = time.process_time()
    launch()
    return (time.process_time() - start) * 1000


def time_on_gpu(launch):
    import cupy

    if isinstance(launch, peers.Queued):
        launch()
        start = launch.ctx.record()
        for _ in range(LAUNCHES_PER_GPU_SAMPLE):
            launch()
        return start.elapsed_ms(launch.ctx.record()) / LAUNCHES_PER_GPU_SAMPLE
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


def checked_launches(name, case, runners):
    """Each runner's function that launches, and one that reads its results and keeps its buffers alive."""
    made = {label: pair for label, runner in runners.items() if (pair := runner(case))}
    first = None
    for label, (launch, read) in made.items():
        launch()
        results = read()
        first = first or results
        try:
            case.verify(*results) if case.verify else case.compare(results, first)
        except AssertionError as error:
            raise SystemExit(f"{name} is wrong in {label}: {error}") from None
    return made


def measure(name, case, runners, timer, rounds):
    """The median milliseconds of each runner. They take turns, so that drift falls on all alike."""
    made = checked_launches(name, case, runners)
    samples = [{label: timer(launch) for label, (launch, _) in made.items()} for _ in range(rounds)]
    return {label: statistics.median(sample[label] for sample in samples) for label in made}


def verify(names):
    runners = {"CUDA C": peers.serial_c, "gridwork": peers.gridwork, "Numba": peers.numba}
    for name in names:
        console.print(f"{name}: {', '.join(checked_launches(name, EVERY[name]('tiny'), runners))} agree")


def compare_code(names, arch):
    table = [["Kernel", "Registers", "Resident warps", "Stack", "Spills", "Instructions", "Main loop", "C's main loop"]]
    ratios = []
    for name in names:
        case = EVERY[name]("tiny")
        for launch in {launch.kernel: launch for launch in case.launches}.values():
            pair, threads = (sass.of_gridwork(launch, arch), sass.of_c(case, launch, arch)), math.prod(launch.block)
            figures = [(x.registers, x.resident_warps(threads), x.stack, x.spills, len(x.instructions)) for x in pair]
            columns = list(zip(*figures, strict=True))
            cells = [f"{ours} / {theirs}" for ours, theirs in columns] + [str(code.main_loop or "") for code in pair]
            table.append([f"{name}: {launch.kernel.__name__}", *cells])
            ratios.append([ours / theirs for ours, theirs in columns[:2]])
    table.append(["geometric mean", *map(mean_of, zip(*ratios, strict=True)), *[""] * 5])
    method = (
        "Machine code only: nothing was run. Each cell is gridwork's, with checks, and then CUDA C's. Instructions "
        "include the paths that report a fault. A loop is its instructions after unrolling, and among them its Loads "
        "and their Bytes, its Float operations, and the eXtra halves of 64-bit integer ones."
    )
    return stored.Result("Machine code", f"{arch}, assembled", method, table)


def mean_of(ratios):
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""


def cpu_peers(names):
    """Those that are installed. PoCL has only the small kernels."""
    found = {}
    for label, runner, probe in (
        ("PoCL", peers.pocl, peers.pocl_queue),
        ("Numba", peers.numba, lambda: __import__("numba")),
    ):
        if label == "PoCL" and CASES.keys().isdisjoint(names):
            continue
        try:
            probe()
            found[label] = runner
        except Exception as problem:
            console.print(f"{label} is left out: {problem}", markup=False)
    if "PoCL" in found:
        console.print(peers.pocl_queue().device.platform.version, markup=False)
    return found


def compare_times(names, options):
    ctx = gw.DeviceContext(options.device or gw.devices()[0].id)
    device, method = ctx.device, f"Medians of {options.rounds} rounds, taken in turns after the results are checked."
    if device.kind == "opencl":
        runners, timer, scale = opencl_runners(ctx), time_by_events, device.arch[:3]
        ratios = [(label, "OpenCL C") for label in list(runners)[1:]]
    elif device.kind == "cuda":
        ours = functools.partial(peers.gridwork_on, ctx)
        runners = {"CUDA C": peers.cuda_c, "unchecked": functools.partial(ours, checked=False), "checked": ours}
        ratios, timer, scale = [("unchecked", "CUDA C"), ("checked", "CUDA C")], time_on_gpu, "gpu"
    else:
        others = cpu_peers(names)
        runners, timer = {"gridwork": peers.gridwork, **others}, time_on_one_core if options.one_core else time_on_cpu
        ratios, scale = [(label, "gridwork") for label in others], "cpu"
        method += " Checks are on, and Numba has `prange` and `fastmath`."
        method += " Each has one thread, and the times are processor time." * options.one_core

    headings = [f"{a} / {b}" for a, b in ratios]
    table, columns = [["Name", "Size", *(f"{label}, ms" for label in runners), *headings]], [[] for _ in ratios]
    for name in names:
        with console.status(name):
            case = EVERY[name](scale)
            times = measure(name, case, runners, timer, options.rounds)
        cells = [f"{times[label]:.3f}" if label in times else "" for label in runners]
        for column, (a, b) in zip(columns, ratios, strict=True):
            column += (found := [times[a] / times[b]] if {a, b} <= set(times) else [])
            cells.append(mean_of(found))
        table.append([name, case.size, *cells])
    table.append(["geometric mean", "", *[""] * len(runners), *map(mean_of, columns)])
    better = "higher" if device.kind == "cpu" else "lower"
    return stored.Result(f"On {device.kind}", device.name, method, table, chart=headings, better=better)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", help="cuda, cpu or opencl:N")
    parser.add_argument("--only", nargs="+", choices=[*EVERY, *GROUPS], default=list(GROUPS), metavar="NAME")
    parser.add_argument("--sass", nargs="?", const="sm_90", metavar="ARCH")
    parser.add_argument("--verify", action="store_true")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--one-core", action="store_true", help="compare processor time, which suits a busy machine")
    parser.add_argument("--save", action="store_true", help="store one group's figures for docs/performance.md")
    options = parser.parse_args()
    if options.save and (len(options.only) > 1 or options.only[0] not in GROUPS):
        parser.error("--save needs --only with one of kernels, programs and untuned")
    if options.one_core:
        os.environ.update(GRIDWORK_CPU_THREADS="1", NUMBA_NUM_THREADS="1", POCL_MAX_PTHREAD_COUNT="1")
    names = [name for choice in options.only for name in GROUPS.get(choice, [choice])]
    if options.verify:
        return verify(names)

    result = compare_code(names, options.sass) if options.sass else compare_times(names, options)
    table = Table(*result.table[0], title=result.machine, caption=result.method, box=box.MARKDOWN)
    for row in result.table[1:]:
        table.add_row(*row)
    console.print(table)
    if options.save:
        (stem, title), kind = TITLES[options.only[0]], "sass" if options.sass else result.title.split()[-1]
        result.title = f"{title}: {'machine code' if options.sass else DEVICES[kind]}"
        result.command = " ".join(["python benchmarks/run.py", *(word for word in sys.argv[1:] if word != "--save")])
        stored.save(f"{stem}_{kind}", result)


if __name__ == "__main__":
    main()
