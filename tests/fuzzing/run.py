"""Compares many random programs between a reference and devices, and shrinks those on which they differ.

    PYTHONPATH=src python tests/fuzzing/run.py --family scalars --count 10000 --devices check cpu/10

Program number i has the seed `--seed` + i, and `cpu/10` runs one seed in ten on the CPU. Each failure is written to
`--out`, and `--replay` runs such a file again.

A family is a file `family_NAME.py` beside this one. Its `write_program(choices)` gives a program's source, and its
`compare(source, devices)` gives a `Verdict`.
"""

import argparse
import collections
import gc
import importlib
import multiprocessing
import os
import queue
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from comparing import Verdict
from scope import Choices

FAMILIES = sorted(path.stem.removeprefix("family_") for path in Path(__file__).parent.glob("family_*.py"))
_KERNELS_PER_PROCESS = 400  # Compiled code is never unloaded.
_PATIENCE = 120  # Seconds for one kernel.
_PROGRESS_EVERY = 10  # Seconds.
sys.path.append(str(Path(__file__).parents[1] / "support"))  # As pytest does.


def family_named(name):
    return importlib.import_module(f"family_{name}")


def _serve(connection, family):
    family_named(family)
    gc.freeze()
    gc.set_threshold(50_000)  # Compiling makes millions of objects.
    while (task := connection.recv()) is not None:
        connection.send(family_named(family).compare(*task))


class Worker:
    """Compares in a process of its own, so that a crash or a hang is a verdict like any other."""

    def __init__(self, family):
        self.family, self.process, self.served = family, None, 0

    def compare(self, source, devices):
        if self.process is None:
            spawning = multiprocessing.get_context("spawn")
            self.connection, theirs = spawning.Pipe()
            self.process = spawning.Process(target=_serve, args=(theirs, self.family), daemon=True)
            self.process.start()
            theirs.close()
        try:
            self.connection.send((source, devices))
            verdict = self.connection.recv() if self.connection.poll(_PATIENCE) else Verdict("hang")
        except (EOFError, OSError):
            self.process.join()
            verdict = Verdict("crash", f"The process ended with {self.process.exitcode}.")
        self.served += 1
        may_be_broken = verdict.kind in ("hang", "crash") or "Error on cuda" in verdict.kind
        if may_be_broken or self.served % _KERNELS_PER_PROCESS == 0:
            self.close()
        return verdict

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None


def program(seed, family="scalars", simplified=frozenset()):
    """The source, and how many ways there are to simplify it."""
    choices = Choices(random.Random(seed).randrange, simplified)
    return family_named(family).write_program(choices), choices.simplifications


def devices_for(seed, shares):
    named = (share.partition("/") for share in shares)
    return [device for device, _, one_in in named if seed % int(one_in or 1) == 0]


def shrink(seed, devices, verdict, worker, seconds):
    """Leave out each part in turn, outermost first, while the kernel fails in the same way."""
    (source, count), simplified, deadline = program(seed, worker.family), frozenset(), time.monotonic() + seconds
    for number in reversed(range(count)):
        if time.monotonic() > deadline:
            break
        smaller, _ = program(seed, worker.family, simplified | {number})
        if len(smaller) < len(source) and (found := worker.compare(smaller, devices)).kind == verdict.kind:
            source, verdict, simplified = smaller, found, simplified | {number}
    return source, verdict


class Campaign:
    def __init__(self, options):
        self.options = options
        self.seeds = queue.SimpleQueue()
        for seed in [*range(options.seed, options.seed + options.count), *[None] * options.workers]:
            self.seeds.put(seed)
        self.verdicts, self.runs = [], []
        self.began = self.reported = time.monotonic()
        self.deadline = self.began + options.seconds

    def work(self):
        worker = Worker(self.options.family)
        try:
            while (seed := self.seeds.get()) is not None and time.monotonic() < self.deadline:
                if not (devices := devices_for(seed, self.options.devices)):
                    continue
                self.verdicts.append(verdict := worker.compare(program(seed, worker.family)[0], devices))
                self.runs += devices
                if verdict.is_failure:
                    self.record(seed, devices, verdict, worker)
                if time.monotonic() > self.reported + _PROGRESS_EVERY:
                    self.report()
        finally:
            worker.close()

    def record(self, seed, devices, verdict, worker):
        path = self.options.out / f"{worker.family}_{seed}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        print(f"{verdict.kind}: {path}", flush=True)
        _write(path, program(seed, worker.family)[0], verdict)
        if sum(other.kind == verdict.kind for other in self.verdicts) <= self.options.shrink:
            _write(path, *shrink(seed, devices, verdict, worker, min(self.deadline - time.monotonic(), 60)))

    def report(self):
        self.reported = time.monotonic()
        counts = collections.Counter(verdict.kind for verdict in self.verdicts[:])
        runs, seconds = dict(collections.Counter(self.runs[:])), self.reported - self.began
        print(f"{counts.total()} programs in {seconds:.0f} s: {dict(counts)}, on {runs}", flush=True)


def _write(path, source, verdict):
    path.write_text(source + "".join(f"\n# {line}" for line in [verdict.kind, *verdict.details.splitlines()]) + "\n")


def _options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--family", choices=FAMILIES, default="scalars", help="the kind of program")
    parser.add_argument("--count", type=int, default=1000, help="how many programs")
    parser.add_argument("--seed", type=int, default=0, help="the first program's seed")
    parser.add_argument("--devices", nargs="+", default=["cpu"], help="devices, or gpu-passes: a GPU's IR on the CPU")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="how many processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
    parser.add_argument("--shrink", type=int, default=3, help="how many failures of each kind to shrink")
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"), help="the folder for failing programs")
    parser.add_argument("--replay", type=Path, help="run this program of `--family`, and no others")
    return parser.parse_args()


def main():
    options = _options()
    if options.replay:
        verdict = family_named(options.family).compare(options.replay.read_text(), devices_for(0, options.devices))
        print(*verdict, sep="\n")
        return verdict.is_failure
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(options.workers) as threads:
        os.environ["GRIDWORK_CACHE_DIR"] = cache
        for name, count in (("GRIDWORK_CPU_THREADS", "2"), ("OPENBLAS_NUM_THREADS", "1")):
            os.environ.setdefault(name, count)
        campaign = Campaign(options)
        try:
            for task in [threads.submit(campaign.work) for _ in range(options.workers)]:
                task.result()
        finally:
            campaign.deadline = 0
    campaign.report()
    return any(verdict.is_failure for verdict in campaign.verdicts)


if __name__ == "__main__":
    sys.exit(main())
