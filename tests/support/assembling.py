"""Shows, with no GPU, that the suite's kernels compile to PTX that assembles."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path

from gridwork.core.errors import Error
from gridwork.core.locking import compiler_lock_and_stack
from gridwork.core.target import Target
from gridwork.frontend.session import active
from gridwork.ir import printer
from gridwork.jit import compiler
from gridwork.targets import cuda, parse_target

ARCHITECTURES = ("sm_75", "sm_80", "sm_89", "sm_90")


@functools.cache
def find_ptxas():
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    return next((path for folder in folders for path in Path(folder).glob("*/bin/ptxas*")), None)


def is_wanted():
    """GRIDWORK_TEST_PTXAS=0 skips this, for a quicker run; 1 insists on it."""
    return os.environ.get("GRIDWORK_TEST_PTXAS") != "0" and find_ptxas() is not None


def _run_ptxas(ptx, architecture, *options):
    architecture += "a" * (f".target {architecture}a" in ptx)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        command = [find_ptxas(), "-v", *options, f"-arch={architecture}", source, "-o", Path(folder, "kernel.cubin")]
        return subprocess.run(command, capture_output=True, text=True)


@functools.cache
def assemble(ptx, architecture, origin="the code"):
    """What `ptxas -v` says."""
    done = _run_ptxas(ptx, architecture)
    assert done.returncode == 0, f"ptxas refused {origin} for {architecture}:\n{done.stderr}\n{ptx}"
    return done.stderr


class Batch:
    """Kernels that wait to be assembled together, since starting ptxas takes longer than a small kernel does."""

    def __init__(self):
        self.waiting = collections.defaultdict(list)

    def add(self, ptx, architecture):
        heading, end, body = ptx.partition(".address_size 64\n")
        self.waiting[architecture, heading + end].append((body, os.environ.get("PYTEST_CURRENT_TEST")))

    def assemble(self):
        while self.waiting:
            (architecture, heading), kernels = self.waiting.popitem()
            together = "".join(_with_own_names(body, number) for number, (body, _) in enumerate(kernels))
            if _run_ptxas(heading + together, architecture, "-O0").returncode:  # Which takes half the time.
                for body, test in kernels:  # To say which. Some also fail only together, as by filling a bank.
                    assemble(heading + body, architecture, f"a kernel of {test}")


def _with_own_names(body, number):
    name = re.search(r"\.entry (\w+)", body)[1]
    body = re.sub(rf"(?<=\.entry ){name}\b|\b{name}(?=_param_\d)|\bgridwork_\w+", rf"\g<0>_{number}", body)
    return re.sub(r"(\.file|\.loc)\s+(\d+)", lambda found: f"{found[1]} {100 * number + int(found[2])}", body)


class _WatchedTarget(Target):
    """Notes what the frontend and the passes ask that another architecture might answer otherwise."""

    @classmethod
    def of(cls, target):
        watched = cls(**vars(dataclasses.replace(target, intrinsics=_WatchedSet(target.intrinsics))))
        vars(watched).update(real=target, was_asked=False)
        return watched

    def __getattribute__(self, name):
        if name == "arch":  # All else that differs is worked out from this.
            with contextlib.suppress(Error):
                vars(self)["was_asked"] |= active() is not None
        return super().__getattribute__(name)

    def answers_like(self, other):
        return (
            not self.was_asked
            and self.intrinsics.asked & self.real.intrinsics == self.intrinsics.asked & other.intrinsics
        )


class _WatchedSet(frozenset):
    def __init__(self, names):
        self.asked = set()

    def __contains__(self, name):
        self.asked.add(name)
        return super().__contains__(name)


_seen = set()


def _ptx_for(architectures, function, name, options, arguments, keywords, grid, block):
    """PTX for the oldest and the newest architecture that get each IR, unless that has been assembled before."""
    watched, by_digest = None, {}
    for architecture in architectures:
        target = parse_target(f"cuda:{architecture}")
        if watched is None or not watched.answers_like(target):
            watched = _WatchedTarget.of(target)
            session, _ = compiler.lower_kernel(function, name, options, arguments, keywords, watched, grid, block)
            facts = printer.render(session.function).partition("(")[2], session.function.limits, options  # No name.
            digest = hashlib.sha256(repr(facts).encode()).digest()
        by_digest.setdefault(digest, (session.function, []))[1].append(architecture)
    for digest, (lowered, alike) in by_digest.items():
        module = None
        for architecture in (x for x in (alike[0], alike[-1]) if (digest, x) not in _seen):
            machine = cuda.llvm_machine_for(lowered, parse_target(f"cuda:{architecture}"))
            # The architectures part only in LLVM's back end. A clone may renumber registers.
            module = module or cuda.optimised_module(lowered, options, machine)
            yield machine.emit_assembly(module.clone()), architecture
            _seen.add((digest, architecture))


@contextlib.contextmanager
def every_kernel(batch, compiled_for="cpu", architectures=ARCHITECTURES):
    """Add to `batch` the GPU's version of each kernel that is compiled meanwhile."""

    def also_for_gpus(function, name, options, arguments, keywords, target, grid, block):
        if target.kind == compiled_for:
            with compiler.lock, compiler_lock_and_stack():
                for pair in _ptx_for(architectures, function, name, options, arguments, keywords, grid, block):
                    batch.add(*pair)

    compiler.observers.append(also_for_gpus)
    try:
        yield
    finally:
        compiler.observers.remove(also_for_gpus)
