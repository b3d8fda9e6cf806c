"""`gridwork doctor`. Each device is tested in a process of its own, since a bad driver may crash or hang."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from typing import Annotated

import typer

from gridwork.core.errors import Error
from gridwork.runtime import discovery

_MOST_SECONDS = 120  # For one test.
_LIBRARIES = "gridwork", "llvmlite", "numpy", "ml_dtypes", "pyopencl"
_WORKER = "-c", "from gridwork.cli import self_tests; self_tests.serve()"


def doctor(
    devices: Annotated[list[str] | None, typer.Argument(help="Such as cuda:0. By default, every device.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Run only this test. Repeat it for more.")] = None,
) -> None:
    """Test each device against NumPy on the CPU, for about a minute, and print a report to paste into a bug."""
    from gridwork.cli.self_tests import TESTS

    if unknown := set(only or ()) - TESTS.keys():
        raise typer.BadParameter(f"There is no test {min(unknown)!r}. The tests are {', '.join(TESTS)}.")
    try:
        queues = [discovery.new_queue(name) for name in devices or discovery.devices()]
    except Error as error:
        raise typer.BadParameter(str(error)) from None
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(", ".join(_versions()))
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("GRIDWORK_")]
    for line in [*settings, *discovery.why_some_are_missing()]:
        print(line)
    failures = 0
    for queue in queues:
        device, counts = queue.device, Counter[str]()
        print(f"\n{device.id}: {device.name} ({device.arch}; {queue.driver_version})")
        print(f"  {device.compute_units} units, {device.memory / 2**30:.1f} GiB, blocks of ", end="")
        print(f"{device.max_threads_per_block} threads and {device.max_shared_bytes // 1024} KiB; ", end="")
        print(", ".join(sorted(device.features)) or "no optional features")
        for name, outcome, detail, seconds in _results(device.id, only or list(TESTS)):
            counts[outcome] += 1
            print(f"  {outcome:8}{name:16}{seconds:5.1f} s  {detail}".rstrip(), flush=True)
        verdict = "Do not trust what failed, and please report it" if counts["FAILED"] else "No fault was found"
        print(f"  {counts['passed']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped. {verdict}.")
        failures += counts["FAILED"]
    raise typer.Exit(1 if failures else 0)


def _versions() -> Iterator[str]:
    for library in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield f"{library} {metadata.version(library)}"


def _results(device: str, names: list[str]) -> Iterator[tuple[str, str, str, float]]:
    """Each test's name, outcome, details and time. After a failure, which can spoil a GPU, a new process goes on."""
    names = list(names)
    while names:
        command = [sys.executable, *_WORKER, device, *names]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as worker:
            try:
                outcome = ""
                while names and outcome != "FAILED":
                    start = time.perf_counter()
                    outcome, detail = _next_result(worker)
                    yield names.pop(0), outcome, detail, time.perf_counter() - start
            finally:
                worker.kill()


def _next_result(worker: subprocess.Popen[str]) -> tuple[str, str]:
    from gridwork.cli.self_tests import MARK

    watchdog, last_words = threading.Timer(_MOST_SECONDS, worker.kill), ""
    deadline = time.monotonic() + _MOST_SECONDS
    watchdog.start()
    try:
        for line in worker.stdout or ():
            if MARK in line:
                outcome, detail = json.loads(line.partition(MARK)[2])
                return outcome, detail
            last_words = line.strip() or last_words
        status = worker.wait()
        if time.monotonic() >= deadline:
            return "FAILED", f"It did not finish in {_MOST_SECONDS} s."
        return "FAILED", f"The process ended with status {status}. {last_words}"
    finally:
        watchdog.cancel()
