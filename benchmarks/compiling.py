"""How long a user waits for `import gridwork`, for a first kernel, and for each further one, with every cache cold;
and for a first kernel that is in the cache.

python benchmarks/compiling.py
"""

import collections
import functools
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np
from small_kernels import EXPECTED, SHAPES, SIZE, with_gridwork

import gridwork as gw
from gridwork.jit import lowering
from gridwork.passes import pipeline
from gridwork.targets import backend

PEERS = {
    "cuda": {"CuPy": "with_cupy", "Triton": "with_triton", "numba.cuda": "with_numba_cuda"},
    "cpu": {"Numba": "with_numba"},
}
STAGES = ("frontend", "passes", "LLVM", "load")
_TIME_IMPORT = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"

spent = collections.Counter()  # Milliseconds in each stage.


def time_stages(contexts):
    def wrap(owner, name, stage):
        def timed(*args, original=getattr(owner, name)):  # noqa: B008 (it must be read before it is replaced)
            start = time.perf_counter()
            result = original(*args)
            spent[stage] += (time.perf_counter() - start) * 1000
            return result

        setattr(owner, name, timed)

    wrap(lowering, "evaluate_kernel", "frontend")
    wrap(pipeline, "run_passes", "passes")
    for ctx in contexts:
        wrap(backend(ctx.device.kind), "generate", "LLVM")
        wrap(type(ctx._queue), "load", "load")


def first_call(prepare, name):
    """Milliseconds from call to result."""
    x = np.random.default_rng(0).uniform(-1, 1, SHAPES.get(name, SIZE)).astype(np.float32)
    run, fetch = prepare(name, x)
    spent.clear()
    start = time.perf_counter()
    run()
    elapsed = (time.perf_counter() - start) * 1000
    np.testing.assert_allclose(fetch(), EXPECTED[name](x), rtol=1e-4, atol=1e-4)
    return elapsed


def further_kernels(ctx):
    warm_up, *names = EXPECTED
    ours, peers = functools.partial(with_gridwork.prepare, ctx=ctx), {}
    first_call(ours, warm_up)
    for peer, module in PEERS[ctx.device.kind].items():
        try:
            prepare = importlib.import_module(f"small_kernels.{module}").prepare
            first_call(prepare, warm_up)
            peers[peer] = prepare
        except Exception as error:
            print(f"{peer} is left out: {error!r}")

    print(f"\nA further kernel on {ctx.device.name}, in ms")
    print(f"{'':12}" + "".join(f"{column:>11}" for column in (*peers, "gridwork", *STAGES)))
    rows = []
    for name in names:
        row = [first_call(prepare, name) for prepare in (*peers.values(), ours)]
        rows.append([*row, *(spent[stage] for stage in STAGES)])
        print(f"{name:12}" + "".join(f"{figure:11.1f}" for figure in rows[-1]))
    print(f"{'median':12}" + "".join(f"{statistics.median(column):11.1f}" for column in zip(*rows, strict=True)))


def python(folder, *arguments, cache=None):
    """What a new process prints. It has bytecode to read, as after `pip install`, and by default an empty cache."""
    variables = {
        "GRIDWORK_CACHE_DIR": cache or tempfile.mkdtemp(dir=folder),
        "PYTHONPYCACHEPREFIX": f"{folder}/bytecode",
    }
    environment = {**os.environ, **variables, "PYTHONDONTWRITEBYTECODE": ""}
    return json.loads(subprocess.check_output([sys.executable, *arguments], env=environment))


def imports(folder):
    modules = ("numpy", "gridwork")
    rounds = [[python(folder, "-c", _TIME_IMPORT.format(module)) * 1000 for module in modules] for _ in range(8)]
    theirs, ours = map(statistics.median, zip(*rounds[1:], strict=True))  # The first round writes the bytecode.
    print(f"import numpy: {theirs:.0f} ms. import gridwork, NumPy included: {ours:.0f} ms, or {ours - theirs:.0f} more")


def first_kernel(folder, ctx):
    runs = [python(folder, __file__, "--first", ctx.device.id) for _ in range(4)][1:]
    total, stages = sorted(runs, key=lambda run: run[0])[1]
    split = ", ".join(f"{stage} {stages[stage]:.0f}" for stage in STAGES)
    print(f"The first kernel of a process on {ctx.device.name}: {total:.0f} ms ({split})")
    warm = [python(folder, __file__, "--first", ctx.device.id, cache=f"{folder}/warm")[0] for _ in range(4)][1:]
    print(f"With its code in the cache: {statistics.median(warm):.0f} ms")


def main(folder):
    os.environ.update({f"{owner}_CACHE_DIR": f"{folder}/{owner}" for owner in ("GRIDWORK", "CUPY", "TRITON", "NUMBA")})
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    warnings.filterwarnings("ignore", "(?s).*Grid size")  # Numba finds these launches small.
    imports(folder)
    contexts = [gw.DeviceContext(kind) for kind in ["cuda"] * (gw.devices()[0].kind == "cuda") + ["cpu"]]
    time_stages(contexts)
    for ctx in contexts:
        first_kernel(folder, ctx)
    for ctx in contexts:
        further_kernels(ctx)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--first"]:
        context = gw.DeviceContext(sys.argv[2])
        time_stages([context])
        print(json.dumps([first_call(functools.partial(with_gridwork.prepare, ctx=context), "saxpy"), spent]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(scratch)
