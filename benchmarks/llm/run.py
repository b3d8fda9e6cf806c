"""Checks and times `examples/llm/` beside tuned Triton and PyTorch's libraries.

Each family of cases has a process. They all compile and check at once; then they take turns to tune and to time, with
the device otherwise idle. gridwork's and Triton's configs are chosen alike, by the timer that gives the results.
"""

import argparse
import collections
import fnmatch
import functools
import gc
import importlib
import multiprocessing
import shlex
import statistics
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples" / "llm"
sys.path[1:1] = [str(EXAMPLES), str(HERE.parent)]

import cases  # noqa: E402
import lines  # noqa: E402
import stored  # noqa: E402
import torch  # noqa: E402

import gridwork as gw  # noqa: E402
from gridwork.core.errors import OutOfResources  # noqa: E402

WARM_UP = 12  # Calls. A kernel's launcher is compiled after the first few.


class Row(NamedTuple):
    name: str
    problems: list
    times: dict = {}  # noqa: RUF012
    rate: str = ""
    function: str = ""
    lines: tuple = ()
    tuning: tuple = ()


@functools.cache
def ballast():
    return torch.zeros(2**26, device="cuda")


def on_gpu(works):
    events = []
    for work in works:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(3_000_000)  # Keeps the GPU busy while the work is queued, so that Python's time is left out.
        ballast().sum()  # Flushes the L2 cache. Writing would leave dirty lines for the work to pay for.
        start.record()
        work()
        stop.record()
        events.append((start, stop))
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) for start, stop in events]


def on_host(works):
    times = []
    for work in works:
        time.sleep(0.12)  # A peer's threads may spin for a while after its work.
        start = time.perf_counter()
        work()
        times.append((time.perf_counter() - start) * 1000)
    return times


def milliseconds(works, rounds, device):
    """The median time of each function in a dict, taking them in turns. No function always follows the same one."""
    order = [name for turn in range(rounds) for name in (list(works)[::-1] if turn % 2 else works)]
    times = list(zip(order, (on_gpu if device == "cuda" else on_host)([works[name] for name in order]), strict=True))
    return {name: statistics.median(taken for other, taken in times if other == name) for name in works}


def describe(config):
    return " ".join(f"{name}={value}" for name, value in config.items())


class Contest:
    """One case and its contenders. One that fails is dropped, and the problem is kept."""

    def __init__(self, name, case, options):
        self.name, self.case, self.options = name, case, options
        self.problems, self.configs, self.peers, self.tuners = [], {}, {}, []
        module, function = case.function.split(".")
        tuned = getattr(importlib.import_module(module), function)
        self.lines = lines.count(EXAMPLES / f"{module}.py", function), lines.count(HERE / "with_triton.py", function)
        for config in tuned.configs:
            make = functools.partial(self.filling, functools.partial(tuned, **config))
            self.enter(self.configs, f"gridwork {describe(config)}", make)
        if options.triton:
            self.enter(self.peers, "Triton", lambda: self.compile_triton(function))
        for library, make in case.libraries.items():
            self.enter(self.peers, library, make)

    def filling(self, function):
        def work():
            function(*self.case.arguments)
            return self.case.outputs

        return work

    def enter(self, group, name, make):
        try:
            work = make()
            self.check(work)
            group[name] = work
        except OutOfResources as error:
            print(f"{self.name}: {name} does not fit: {error.message}", flush=True)
        except Exception:
            group.pop(name, None)
            self.problems.append(f"{name}: {traceback.format_exc(limit=-3)}")

    def check(self, work):
        for output in self.case.outputs:
            output.fill_(self.case.start)
        results = work()
        gw.DeviceContext.of(self.case.outputs[0]).synchronize()
        # A library's attention gives no `lse`.
        for index, (found, wanted) in enumerate(zip(results, self.case.wanted, strict=False)):
            errors, size = found.detach().float() - wanted, wanted.float().square().mean().sqrt()
            typical, worst = errors.square().mean().sqrt() / size, errors.abs().max() / wanted.abs().max()
            if not (typical <= self.case.tolerance and worst <= 3 * self.case.tolerance):
                raise ValueError(f"Output {index} is wrong, typically by {typical:.2g} and at worst by {worst:.2g}.")

    def compile_triton(self, function):
        """Run each config once, untimed, and forget the choice."""
        import triton
        import with_triton

        def untimed(tuner, launch, quantiles):
            launch()
            if tuner not in self.tuners:
                self.tuners.append(tuner)
            return [0.0]

        for tuner in vars(with_triton).values():
            if isinstance(tuner, triton.runtime.Autotuner):
                tuner.do_bench = functools.partial(untimed, tuner)
                tuner.cache.clear()
        return self.filling(getattr(with_triton, function))

    def measure(self):
        timed = functools.partial(milliseconds, device=self.options.device)
        rounds = max(self.options.rounds // 3, 1)
        timed(self.configs, WARM_UP)
        tuning = timed(self.configs, rounds)
        works = {"gridwork": self.configs[min(tuning, key=tuning.get)]} if tuning else {}
        if not tuning and not self.problems:
            self.problems.append("No config of gridwork's fits.")
        if "Triton" in self.peers:
            for tuner in self.tuners:
                tuner.do_bench = lambda launch, quantiles: [timed({"": launch}, rounds)[""]]
                tuner.cache.clear()
            self.peers["Triton"]()
            self.enter(self.peers, "Triton", lambda: self.peers["Triton"])  # Checks the config that it chose.
            for tuner in self.tuners:
                for config, (taken, *_) in tuner.configs_timings.items():
                    settings = config.kwargs | {"warps": config.num_warps, "stages": config.num_stages}
                    tuning[f"Triton {tuner.base_fn.__name__} {describe(settings)}"] = taken
        times, case = timed(works | self.peers, self.options.rounds), self.case
        rate = case.work / times["gridwork"] / (1e9 if case.unit == "TFLOP/s" else 1e6) if works else 0
        rate = f"{rate:,.{0 if rate >= 10 else 3}f} {case.unit:7}"
        return Row(self.name, self.problems, times, rate, case.function, self.lines, tuple(tuning.items()))


def serve(family, options, pipe):
    """A worker. It says when it is ready, waits for its turn, and sends a row for each case."""
    torch.set_default_device(options.device)
    torch.backends.cuda.matmul.allow_tf32 = True  # For the references, whose inputs mostly have fewer bits than that.
    maker, contests = cases.Maker(options.device, getattr(torch, options.dtype), options.shrink), {}
    for name, method, arguments in family:
        try:
            torch.manual_seed(0)
            case = method(maker, *arguments)
            torch.cuda.empty_cache()  # The other workers need that memory.
            contests[name] = Contest(name, case, options)
            torch.cuda.empty_cache()
        except Exception:
            pipe.send(Row(name, [traceback.format_exc(limit=-3)]))
    torch.set_default_device(None)  # It slows each call of PyTorch's.
    gc.freeze()
    pipe.send("ready")
    pipe.recv()
    for name, contest in contests.items():
        try:
            pipe.send(contest.measure())
        except Exception:
            pipe.send(Row(name, [*contest.problems, traceback.format_exc(limit=-3)]))
    pipe.send("done")
    pipe.recv()


class Worker:
    def __init__(self, family, options):
        self.left = [name for name, *_ in family]
        self.pipe, other = multiprocessing.Pipe()
        # Forking saves importing PyTorch again. It is safe since this process never uses a device.
        self.process = multiprocessing.get_context("fork").Process(
            target=serve, args=(family, options, other), daemon=True
        )
        self.process.start()
        other.close()

    def rows_until(self, deadline):
        """Its rows, up to its next word. If it dies or is late, its other cases fail."""
        try:
            while self.pipe.poll(max(deadline - time.monotonic(), 0)):
                if not isinstance(row := self.pipe.recv(), Row):
                    return
                self.left.remove(row.name)
                yield row
            problem = "Its process took longer than --limit."
        except (EOFError, ConnectionError):
            problem = "Its process died."
        self.process.kill()
        self.process.join()
        yield from (Row(name, [problem]) for name in self.left)
        self.left = []


def results(families, options):
    start, workers = time.monotonic(), [Worker(family, options) for family in families]
    for worker in workers:
        yield from worker.rows_until(start + options.limit)
    print(f"Compiled and checked in {time.monotonic() - start:.0f} s. Times are in ms; over 1x is gridwork ahead.")
    print(f"{'case':27}{'gridwork':>9}{'':16}{'Triton':>16}{'lines':>9}  libraries", flush=True)
    for worker in workers:
        if worker.left:
            worker.pipe.send("go")
            yield from worker.rows_until(time.monotonic() + options.limit)
    for worker in workers:  # Only now, since tearing a context down may disturb the device.
        worker.process.kill()


def show(row, options):
    def cell(name):
        speed = f"{row.times[name] / row.times['gridwork']:.2f}x" if "gridwork" in row.times else ""
        return f"{row.times[name]:.3f} {speed}"

    if row.times:
        ours = f"{row.times['gridwork']:9.3f}{row.rate:>16}" if "gridwork" in row.times else f"{'-':>9}{'':16}"
        libraries = "  ".join(f"{name} {cell(name)}" for name in row.times if name not in ("gridwork", "Triton"))
        triton = cell("Triton") if "Triton" in row.times else "-"
        print(f"{row.name:27}{ours}{triton:>16}{'{}/{}'.format(*row.lines):>9}  {libraries}".rstrip())
    for config, taken in row.tuning if options.configs else ():
        print(f"    {taken:9.3f}  {config}")
    for problem in row.problems:
        print(f"{row.name} FAILED: {problem.rstrip()}")
    sys.stdout.flush()


def summarise(rows):
    """Each function counts once against Triton, however many cases it has."""
    speeds = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in rows:
        for peer in [name for name in row.times if name != "gridwork" and "gridwork" in row.times]:
            speeds[peer][row.function].append(row.times[peer] / row.times["gridwork"])
    mean = statistics.geometric_mean
    print("\nGeometric means of gridwork's speed, over each function's cases and then over the functions:")
    for peer, functions in speeds.items():
        each = ", ".join(f"{name.split('.')[1]} {mean(found):.2f}x" for name, found in functions.items())
        least = min(map(min, functions.values()))
        print(f"  {peer}: {mean(map(mean, functions.values())):.2f}x, and at least {least:.2f}x ({each})")
    if counts := {row.function: row.lines for row in rows if row.lines}:
        print(f"Lines of code: {mean(ours / theirs for ours, theirs in counts.values()):.2f}x Triton's")


def save(rows, options):
    peers = sorted({name for row in rows for name in row.times} - {"gridwork"})
    table = [["Case", "ms", "Rate", *(f"Speed against {peer}" for peer in peers)]]
    for row in rows:
        ours = row.times["gridwork"]
        speeds = [f"{row.times[peer] / ours:.2f}" if peer in row.times else "" for peer in peers]
        table.append([row.name, f"{ours:.3f}", row.rate, *speeds])
    machine = gw.DeviceContext(options.device).device.name
    method = f"In `{options.dtype}`. Contenders take turns, for {options.rounds} rounds."
    method += " The L2 cache is flushed between runs, and Triton is autotuned." * (options.device == "cuda")
    command = shlex.join(["python", "benchmarks/llm/run.py", *sys.argv[1:]])
    stored.save("llm", stored.Result("A language model's kernels", machine, method, table, command, chart=table[0][3:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="cases, or their first words: int4, attention-128, 'attention-*-8192'")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU runs attention in f32")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--configs", action="store_true", help="show the time of each config too")
    parser.add_argument("--no-triton", dest="triton", action="store_false")
    parser.add_argument("--limit", type=float, default=90, help="seconds for compiling, and for each family's turn")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this, to try the harness out")
    parser.add_argument("--save", action="store_true", help="store the figures for docs/performance.md")
    options = parser.parse_args()
    if min(options.rounds, options.shrink) < 1:
        parser.error("--rounds and --shrink are at least 1.")
    options.dtype = "bfloat16" if options.device == "cuda" else "float32"
    options.triton &= options.device == "cuda"

    families = cases.families(options.device)
    known, chosen = [name for family in families for name, *_ in family], set()
    for pattern in options.names or ["*"]:
        if not (found := fnmatch.filter(known, pattern) + fnmatch.filter(known, f"{pattern}-*")):
            parser.error(f"No case is called {pattern}. There are {', '.join(known)}.")
        chosen.update(found)
    families = [own for family in families if (own := [case for case in family if case[0] in chosen])]
    return run(families, options)


def run(families, options):
    rows = []
    for row in results(families, options):
        show(row, options)
        rows.append(row)
    summarise(rows)
    failed = [row.name for row in rows if row.problems]
    if options.save and not failed:
        save(rows, options)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
