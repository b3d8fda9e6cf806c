"""Kernels that go to other processes, which may not have their source."""

import copy
import pickle
import threading
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from processes import finish, run_script, start, write_script

import gridwork as gw

pytestmark = pytest.mark.no_ptxas

# Each element of `out` depends on one thing that has to travel.
DEFINITIONS = """\
from __future__ import annotations
import dataclasses, enum, functools, math, pickle, sys
from typing import NamedTuple
import numpy as np
import gridwork as gw
from gridwork import thread_idx, fast
from gridwork.fast import sqrt

N, NARROW, LAYOUT, GROUP = gw.Dim("N"), gw.u8, gw.Layout.col_major(2, 3), gw.warp.split(4)
TABLE = gw.constant(np.arange(10) * 10)[::2]
FROZEN = np.arange(6)
FROZEN.flags.writeable = False
EVERY_OTHER = FROZEN[::2]

class Mode(enum.Enum):
    ADD = 1
    SCALE = 2

class Pixel(NamedTuple):
    level: NARROW
    def doubled(self):
        return self.level * 2

@dataclasses.dataclass
class Box:
    side: int
    @property
    def area(self):
        return self.side**2

def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def wrapped(x):
    kept: NARROW = x
    return kept

@gw.kernel
def last(out):
    out[-1] = math.floor(sqrt(16.5)) + thread_idx.x

def make(offset, wide):
    @gw.kernel(checked=True)
    def kernel(out: gw.Tensor[gw.i64, N], x: wide, mode=Mode.SCALE):
        kept: wide = x * 200
        out[:-1] = gw.array([
            offset + gw.comptime(fibonacci(10)), factorial(4), wrapped(x), kept, Pixel(1)._replace(level=x).doubled(),
            Box(3).area + (Box(x) == Box(x)), TABLE[2], EVERY_OTHER[2],
            LAYOUT(1, 2), GROUP.sum(3), mode == Mode.SCALE,
        ], gw.i64)
        last(out)
    return kernel

kernel = make(7, gw.i16)
"""
EXPECTED = [62, 24, 44, -5536, 88, 10, 40, 4, 5, 3, 1, 4]
LOADER = """
    import pickle, sys
    data = open(sys.argv[1], "rb").read()
    kernel, layout, tensor = pickle.loads(data)
    out = np.zeros(12, np.int64)
    kernel[1, 1](out, 300)
    print(out.tolist(), layout, tensor.numpy().tolist(), pickle.loads(data)[0] is kernel, sep="\\n")
    for wrong in (np.zeros(12), out[:0]):
        try:
            kernel[1, 1](wrong, 300)
        except gw.Error as error:
            print(error)
    pickle.dump((kernel, layout, tensor), open(sys.argv[1], "wb"))
    """


def test_a_kernel_of_main_runs_where_its_file_is_not(tmp_path):
    origin, stored = tmp_path / "origin.py", tmp_path / "kernel.pickle"
    saving = "pickle.dump((kernel, LAYOUT, gw.array([[1, 2], [3, 4]]).T), open(sys.argv[1], 'wb'))\n"
    origin.write_text(DEFINITIONS + saving)
    finish(start(origin, stored))
    origin.write_text("# This is something else by now.\n")
    for _ in range(2):  # The second time, it has been pickled again by a process that never had the file.
        output = finish(start(write_script(tmp_path, LOADER), stored)).stdout
        assert output.splitlines()[:4] == [str(EXPECTED), "(2, 3):(1, 2)", "[[1, 3], [2, 4]]", "True"]
        assert "must be Tensor[i64, N]" in output
        assert f'File "{origin}", line' in output and "out[:-1] = gw.array([" in output


def test_a_kernel_and_its_arguments_agree_on_classes(tmp_path):
    """`pickle` sends a class of `__main__` by name and cloudpickle by value, and a spawned worker has both."""
    done = run_script(
        tmp_path,
        """
        import enum, multiprocessing, pickle, typing
        import cloudpickle

        class Mode(enum.Enum):
            ADD = 1

        class Point(typing.NamedTuple):
            x: int
            def twice(self):
                return 2 * self.x

        SCALE = 1

        def negated(x):
            return -x

        @gw.kernel
        def probe(out, mode, point, function):
            out[...] = gw.array([mode == Mode.ADD, isinstance(point, Point), function(point.twice()), SCALE], gw.i64)

        def run(data):
            kernel, *arguments = pickle.loads(data)
            out = np.zeros(4, np.int64)
            kernel[1, 1](out, *arguments)
            return out.tolist()

        if __name__ == "__main__":
            SCALE = 5
            assert pickle.loads(pickle.dumps(probe)) is probe
            work = [module.dumps((probe, Mode.ADD, Point(3), negated)) for module in (pickle, cloudpickle)]
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(*pool.map(run, work), sep="\\n")
        """,
    )
    assert done.stdout.splitlines() == ["[1, 1, -6, 5]"] * 2


def test_what_cannot_be_pickled_is_named_but_can_be_copied():
    lock = threading.Lock()

    @gw.kernel
    def guarded(out):
        out[0] = gw.comptime(lock.locked())

    with pytest.raises(pickle.PicklingError, match=r"`guarded`.*lock"):
        pickle.dumps(guarded)
    assert copy.deepcopy({"kernel": guarded})["kernel"] is guarded


def test_another_python_is_refused():
    load, (version, _, *rest), *_ = gw.kernel(lambda out: None).__reduce__()
    with pytest.raises(pickle.UnpicklingError, match=r"Python 3\.9 "):
        load(version, "3.9", *rest)


def test_a_plain_function_that_lost_its_source_says_so():
    namespace = {}
    exec("def nowhere_else(out):\n    out[0] = 1", namespace)
    function = pickle.loads(cloudpickle.dumps(namespace["nowhere_else"]))
    with pytest.raises(gw.CompileError, match=r"`nowhere_else` (was pickled without its|has no) source"):
        gw.kernel(function)[1, 1](np.zeros(1))


EXAMPLE = Path(__file__).parents[2] / "examples" / "dask_cluster.py"


def test_the_dask_example_starts_a_cluster():
    pytest.importorskip("distributed", reason="needs dask.distributed")
    assert "8 chunks match" in finish(start(EXAMPLE)).stdout


def test_the_dask_example_joins_a_cluster_that_lacks_its_file(tmp_path):
    distributed = pytest.importorskip("distributed", reason="needs dask.distributed")
    # The worker is a thread of this process, and the script deletes itself once Python has read its kernel.
    script = tmp_path / "client.py"
    script.write_text(EXAMPLE.read_text(encoding="utf-8").replace("    main()", "    os.remove(__file__)\n    main()"))
    options = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        assert "8 chunks match" in finish(start(script, cluster.scheduler_address)).stdout
