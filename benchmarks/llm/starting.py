"""How long the kernels of `examples/llm/` take to compile for an H100, and to find in the cache, beside Triton's.

python benchmarks/llm/starting.py [--no-triton] [--save]

It needs no GPU, so nothing is loaded or run. Each side compiles its first config. Cold times include `ptxas`, which
Triton runs itself, and which the driver would run for gridwork. Times are the processor's, with each child's.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import types
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[1:1] = [str(HERE.parents[1] / "examples" / "llm"), str(HERE.parent)]

# The widths are those of `run.py`, and other sizes are not compiled in. Triton takes too long over `sampling`.
CASES = {
    "rope": ("rope", (64, 32, 128)),
    "rmsnorm": ("rmsnorm", (64, 4096)),
    "rmsnorm backward": ("rmsnorm", (64, 4096, True)),
    "linear": ("linear", (256, 512, 512)),
    "swiglu": ("swiglu", (256, 512, 512)),
    "grouped": ("grouped", (256, 512, 512)),
    "int4": ("int4", (256, 512, 512)),
    "f8": ("f8", (256, 512, 512)),
    "head": ("head", (256, 512, 512)),
    "attention": ("attention", (1, 2, 2, 256, 128, True)),
    "attention backward": ("attention", (1, 2, 2, 256, 128, True, True)),
    "paged": ("paged", (2, 256)),
    "scan": ("scan", (1, 64, 64)),
}


def seconds():
    import resource

    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def for_gridwork(is_cold):
    import gridwork as gw
    from gridwork.cli import resources

    def compile_only(kernel, sizes):
        def launch(*args, **kwargs):
            compiled = kernel.compile(*args, target="cuda:sm_90", block=sizes[1], **kwargs)
            if is_cold and not resources.usage_of(compiled):
                sys.exit("This needs ptxas.")

        return launch

    gw.Kernel.__getitem__ = compile_only
    gw.DeviceContext("cpu").empty(1, gw.bf16).numpy()  # The CPU stands in for the GPU's memory, which needs no imports.

    def find(module, name):
        tuned = getattr(importlib.import_module(module), name)
        return lambda *arguments: tuned(*arguments, **tuned.configs[0])

    return find


def for_triton(is_cold):
    import triton
    from triton.backends.compiler import GPUTarget

    target, run = GPUTarget("cuda", 90, 32), triton.JITFunction.run
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(types.SimpleNamespace(**driver))
    triton.JITFunction.run = lambda *args, **kwargs: run(*args, **{**kwargs, "warmup": True})
    autotune = triton.autotune
    triton.autotune = lambda configs, *args, **kwargs: autotune(configs[:1], *args, **kwargs)
    kernels = importlib.import_module("with_triton")
    return lambda module, name: getattr(kernels, name)


def measure(who, is_cold):
    import cases
    import torch

    find, maker, times = (
        (for_triton if who == "Triton" else for_gridwork)(is_cold),
        cases.Maker("cpu", torch.bfloat16, 1),
        {},
    )
    for name, (method, sizes) in CASES.items():
        case = getattr(maker, method)(*sizes)
        function, start = find(*case.function.split(".")), seconds()
        function(*case.arguments)
        times[name] = seconds() - start
    print(json.dumps(times))


def main(options, folder):
    import stored

    environment = {**os.environ, "GRIDWORK_CACHE_DIR": f"{folder}/ours", "TRITON_CACHE_DIR": f"{folder}/theirs"}
    columns = {}
    for state in ("cold", "warm"):
        for who in ("gridwork", "Triton")[: 1 + options.triton]:
            printed = subprocess.check_output([sys.executable, __file__, "--measure", who, state], env=environment)
            times = json.loads(printed)
            columns[f"{who}, {state}"] = {**times, "geometric mean": statistics.geometric_mean(times.values())}
    table = [["Kernels, in ms", *columns]]
    table += [
        [name, *(f"{times[name] * 1000:.1f}" for times in columns.values())] for name in [*CASES, "geometric mean"]
    ]
    for first, *cells in table:
        print(f"{first:20}" + "".join(f"{cell:>16}" for cell in cells))
    if options.save:
        import gridwork as gw

        method = " ".join(__doc__.split("\n\n")[2].split()) + " The first row includes loading each compiler."
        title, machine = "Compiling a language model's kernels", gw.DeviceContext("cpu").device.name
        stored.save("llm-starting", stored.Result(title, machine, method, table, "python benchmarks/llm/starting.py"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-triton", dest="triton", action="store_false")
    parser.add_argument("--save", action="store_true", help="store the figures for docs/performance.md")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.measure:
        measure(chosen.measure[0], chosen.measure[1] == "cold")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(chosen, scratch)
