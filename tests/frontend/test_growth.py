"""What would take for ever to compile is refused, and what is no longer used is freed."""

import gc
import os
import threading
import weakref

import numpy as np
import pytest
from invalid_programs import load
from processes import run_script

import gridwork as gw
from gridwork.frontend import growth
from gridwork.jit import kernel as kernels

pytestmark = pytest.mark.no_ptxas
PAIR = "import copy, dataclasses\n@dataclasses.dataclass\nclass Pair:\n a: object\n b: object\n"


def helpers(body, count=30):
    chain = "".join(
        f"def h{n + 1}(v):\n {body.replace('h(', f'h{n}(').replace('h,', f'h{n},')}\n" for n in range(count)
    )
    return f"def h0(v): return v * v + 1\n{chain}def kernel(x): x[0] = h{count}(x[0])"


def doubling(start, step, end="pass"):
    return f"{PAIR}def kernel(x):\n t = {start}\n" + f" t = {step}\n" * 40 + f" {end}"


def compile_text(text):
    return gw.kernel(load(text)["kernel"]).compile(np.zeros(400), target="check")


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(growth, "MOST_REPEATED_WORK", 1000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (helpers("return h(h(v))"), "inlined over 64 times"),
        (helpers("return sum(map(h, (v,))) + sum(map(h, (-v,)))"), "inlined over 64 times"),
        (helpers("s = [[0]]\n for i in range(int(v)): s[0][0] += h(v)\n return s[0][0]"), "too long to settle"),
        (doubling("(x[0],)", "t + t"), "1,048,576 items"),
        (doubling("x[0]", "(t, t)"), "1,048,576 items"),
        (doubling("f'{x[0]}'", "f'{t}{t}'"), "1,048,576 items"),
        (doubling("x", "t * t + 1"), "4,096 parts"),
        (doubling("range(len(x))", "zip(t, t)"), "limit is 65,536"),
        (doubling("x[0]", "Pair(t, t)", "copy.deepcopy(t)"), "nested objects"),
    ],
    ids=["calls", "map", "loops", "tuple", "nest", "text", "expression", "zip", "objects"],
)
def test_doubling_is_refused(small_budget, text, message):
    with pytest.raises(gw.CompileError, match=message) as caught:
        compile_text(text)
    assert caught.value.location is not None


def test_unrolling_recursion_and_long_functions_are_not_doubling(small_budget):
    text = """
import gridwork as gw
def leaf(v): return v * v + 1
def twice(v): return leaf(leaf(v))
def tree(v, n): return twice(v) if n == 0 else tree(tree(v, n - 1), n - 1)
def kernel(x):
 v = tree(x[0], 9)
 for _ in gw.unroll(range(500)): v = twice(v)
"""
    assert compile_text(text + " v = leaf(v)\n" * 600 + " x[0] = v").ir.count("= fused") == 2 * 512 + 2 * 500 + 600


def test_the_least_recently_used_variants_are_freed(ctx, monkeypatch):
    monkeypatch.setattr(kernels, "MOST_VARIANTS", 3)

    @gw.kernel
    def fill(out, n: gw.Static[int]):
        out[0] = n

    def launch(n):
        fill[1, 1](out := ctx.zeros(1), n)
        assert out.item() == n

    for n in [0] * 10 + [1]:
        launch(n)
    often, once = (weakref.ref(variant._program(ctx._queue)) for variant in fill.specializations)
    for n in (2, 0, 3, 0, 4):
        launch(n)
    gc.collect()
    assert len(fill.specializations) == 3 and often() is not None and once() is None
    fill = None
    gc.collect()
    assert often() is None


def test_variants_are_freed_while_other_threads_run_them(monkeypatch):
    monkeypatch.setattr(kernels, "MOST_VARIANTS", 1)
    started, totals = np.zeros(2, np.int32), np.zeros(1, np.int32)

    @gw.kernel
    def wait(flags, out, n: gw.Static[int]):
        gw.atomic.store(flags, 0, 1)
        while gw.atomic.load(flags, 1) == 0:
            pass
        out[0] += n

    launch = wait[1, 1, gw.DeviceContext("cpu")]
    for _ in range(10):  # So that it is a native launcher that the thread is in.
        launch(np.ones(2, np.int32), totals, 1)
    thread = threading.Thread(target=wait[1, 1, gw.DeviceContext("cpu")], args=(started, totals, 1))
    thread.start()
    try:
        while not started[0]:
            thread.join(0.01)
        for _ in range(10):
            wait[1, 1, gw.DeviceContext("cpu")](np.ones(2, np.int32), totals, 100)
        gc.collect()
    finally:
        started[1] = 1
        thread.join()
    assert totals[0] == 1011 and len(wait.specializations) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_other_threads_hold_the_locks(tmp_path):
    text = """
        import os, signal, threading, time
        from llvmlite.binding import ffi
        from gridwork.core.locking import compiler_lock_and_stack
        from gridwork.ops.dispatch import registry

        def hold(lock, seconds):
            with lock:
                ready.release()
                time.sleep(seconds)

        ready = threading.Semaphore(0)
        for held in ((compiler_lock_and_stack(), 0.3), (ffi.lib._lock, 0.6), (registry.lock, 100)):
            threading.Thread(target=hold, args=held, daemon=True).start()
            ready.acquire()
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int(gw.ops.add(np.ones(1), 2).item()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """
    assert run_script(tmp_path, text, GRIDWORK_DEVICE="cpu").stdout == "3\n"
