"""`gw.autotune`. Where a test needs a winner, the times are pretend ones."""

import collections
import functools
import inspect
import pickle
import pydoc
import threading
import types

import cloudpickle
import numpy as np
import pytest
from processes import run_script
from small_kernels import SLOW, slowly_fill

import gridwork as gw
from gridwork.host import timing
from gridwork.jit import cache, workers
from gridwork.tuner import journal, trials

pytestmark = pytest.mark.no_ptxas
TOO_MUCH = 1 << 26


@gw.kernel
def add(out, x):
    for i in gw.grid.range(out.size):
        out.flat[i] += x.flat[i]


@gw.kernel
def bump(out, room):
    staged = gw.shared(gw.f32, room)
    staged[0] = 1
    for i in range(len(out)):
        out[i] += staged[0]


@gw.kernel
def append(out, count):
    out[gw.atomic.add(count, 0, 1)] = 7


@gw.autotune(blocks=[1, 2])
def accumulate(out, x, scale: int = 1, *, blocks):
    """Add `x` to `out`."""
    add[blocks, 32](out, x)


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    """Each combination is still run some ten times, and nothing is found on disk."""
    monkeypatch.setattr(timing, "_WARM_UP_MS", 0)
    monkeypatch.setattr(trials, "_AMPLE_SECONDS", 0)
    monkeypatch.setattr("gridwork.tuner.autotune._VERSION", repr(np.random.default_rng().random()))


@pytest.fixture
def timed(monkeypatch):
    """The last combination is the fastest. Gives a list that has each tuning's combinations."""
    tunings = []

    def seconds(bench, functions):
        tunings.append([function.keywords for function in functions])
        return [1 / (1 + index) for index in range(len(functions))]

    monkeypatch.setattr(trials.Bench, "seconds", seconds)
    return tunings


def ones(*shape):
    return np.ones(shape, np.float32)


def test_it_tunes_once_for_each_key(timed):
    f = gw.autotune(a=[1, 2], configs=[{"b": 3}, {"b": 4}])(lambda x, n=0, *, a, b: len(x))
    assert f(ones(33)) == 33 and f.best(ones(64)) == {"a": 2, "b": 4}
    assert timed == [[{"b": b, "a": a} for b in (3, 4) for a in (1, 2)]]
    f(x=ones(40)), f(gw.Tensor(ones(40)))
    assert len(timed) == 1
    for args in [(ones(65),), (np.ones(64),), (ones(64, 512),), (ones(8, 4096),), (ones(64), 1), (ones(64), 1.0)]:
        count = len(timed)
        f(*args), f(*args)
        assert len(timed) == count + 1


def test_a_key_of_ones_own(timed):
    f = gw.autotune(a=[1, 2], key=lambda x, fast=False: (len(x) > 9, fast))(lambda x, *, fast=False, other=0, a: 0)
    f(ones(1)), f(ones(9)), f(x=ones(5))
    assert len(timed) == 1
    f(ones(10)), f(np.ones(10)), f(ones(1), fast=True, other=1), f(ones(1), fast=False, other=1)
    assert len(timed) == 5


def test_keywords_that_are_passed_are_not_tuned(timed):
    calls = []
    f = gw.autotune(a=[1, 2], b=[3, 4])(lambda x, a, b: calls.append((a, b)))
    f(0, a=5, b=6), f(0, 7, 8), f(0, 7, b=9)
    assert calls == [(5, 6), (7, 8), (7, 9)] and not timed
    assert f.best(0, b=3) == {"a": 2, "b": 3} and f.best(0, 9) == {"a": 9, "b": 4}


def test_the_slower_loses(ctx):
    if ctx.device.kind == "check":
        pytest.skip("it takes the first that fits")
    f = gw.autotune(steps=[SLOW, 1, SLOW // 2])(lambda out, *, steps: slowly_fill[1, 1](out, 1, steps))
    assert f.best(out := ctx.zeros(4)) == {"steps": 1}
    assert not out.numpy().any()


def test_memory_ends_as_after_one_run(ctx):
    whole, host, state = ctx.zeros((4, 6)), ones(12), types.SimpleNamespace(parts={"a": [ctx.zeros(3)]})
    log, count = ctx.zeros(1), ctx.zeros(1, gw.i32)

    @gw.autotune(blocks=[1, 2])
    def step(x, *, blocks):
        add[blocks, 32](whole[1, ::2], x)
        whole[1:3] += 1
        add[blocks, 32](whole[:3, 0], x)
        add[blocks, 32](host[::-4], x)
        state.parts["a"][0][1:] = state.parts["a"][0][:2] + 5
        append[1, 1](log, count)  # A second run would be out of bounds.
        return whole.sum()

    assert step(ctx.full(3, 1.0)).item() == 18
    assert whole.numpy().tolist() == [[1, 0, 0, 0, 0, 0], [3, 1, 2, 1, 2, 1], [2, 1, 1, 1, 1, 1], [0] * 6]
    assert host.tolist() == [1, 1, 1, 2] * 3
    assert state.parts["a"][0].numpy().tolist() == [0, 5, 5] and count[0] == 1


def in_a_thread(x):
    (thread := threading.Thread(target=lambda: add[1, 32](x, ones(4)))).start()
    thread.join()


def through_a_map(x):
    with x.map_to_host() as array:
        array += 1


@pytest.mark.parametrize(
    ("update", "as_tensor"),
    [
        (lambda x: np.add(x, 1, x), False),
        (lambda x: x.fill(x[0] + 1), False),
        (lambda x: x.__iadd__(1), False),
        (lambda x: x.base.put([0, 1, 2, 3], x + 1), False),
        (lambda x: np.asarray(x).fill(x[0] + 1), True),
        (in_a_thread, True),
        (through_a_map, True),
    ],
)
def test_other_ways_to_write(update, as_tensor):
    x = ones(5)[:4]
    gw.autotune(a=[1, 2])(lambda x, *, a: [update(x), None][1])(gw.Tensor(x) if as_tensor else x)
    assert x.tolist() == [2] * 4


def test_one_librarys_method_on_anothers_array():
    gw.autotune(a=[1, 2])(lambda x, *, a: np.asarray(x).fill(x[0] + 1))(x := bytearray(2))
    assert list(x) == [1, 1]


def test_a_choice_that_does_not_fit_a_later_call_is_explained(timed):
    f = gw.autotune(times=[1, 2])(lambda x, n, *, times: add[1, n * times](x, x))
    f(ones(4), 16)
    with pytest.raises(gw.LaunchError, match="took times=2 without trying it"):
        f(ones(4), 1024)


def test_memory_that_no_walk_finds_and_misaligned_arrays():
    hidden = threading.local()
    hidden.x, odd = ones(4), np.zeros(17, np.uint8)[1:].view(np.float32)
    gw.autotune(blocks=[1, 2])(lambda *, blocks: add[blocks, 32](hidden.x, ones(4)))()
    accumulate(odd, ones(4))
    assert hidden.x.tolist() == [2] * 4 and odd.tolist() == [1] * 4


def test_only_what_may_be_written_is_copied(ctx, monkeypatch):
    copied, start = [], journal._Entry.__init__
    monkeypatch.setattr(
        journal._Entry, "__init__", lambda *args, **more: copied.append(args[1]) or start(*args, **more)
    )

    @gw.autotune(blocks=[1, 2])
    def f(out, x, *, blocks):
        add[blocks, 32](out[: x.shape[0] // 25], x)

    f(ctx.zeros(50), ones(100))
    assert [array.shape for array in copied] == [(4,)] * (ctx.device.kind != "check")


class Simulation:
    def __init__(self, ctx):
        self.now, self.next, self.steps, self.total = ctx.full(4, 1.0), ctx.zeros(4), 0, None
        self.history, self.log, self.noise = [], [], np.random.default_rng(1)

    @gw.autotune(blocks=[1, 2])
    def step(self, by, *, blocks):
        """One step."""
        self.steps += 1
        if self.total is None:
            self.total = self.now.ctx.zeros(4)
        self.next[...] = self.now * by + self.steps + self.noise.random()
        add[blocks, 32](self.total, self.next)
        self.now, self.next = self.next, self.now
        self.history.append(self.now.copy())
        self.log.append(blocks)


def test_a_method_and_its_objects_state(ctx):
    tuned, plain = Simulation(ctx), Simulation(ctx)
    assert tuned.step.best(2.0).keys() == {"blocks"} and tuned.steps == 0
    for _ in range(3):
        tuned.step(2.0), plain.step(2.0, blocks=1)
    assert (tuned.steps, len(tuned.history)) == (3, 3) and len(tuned.log) > 3
    for name in ("now", "next", "total"):
        np.testing.assert_array_equal(getattr(tuned, name).numpy(), getattr(plain, name).numpy())


@pytest.mark.parametrize("size", [None, 4])
def test_arrays_that_a_cache_makes_at_the_first_call(size):
    @functools.lru_cache(size)
    def table(n):
        add[1, 32](made := np.zeros(n, np.float32), ones(n))
        return made

    gw.autotune(blocks=[1, 2])(lambda out, *, blocks: add[blocks, 32](out, table(4)))(out := ones(4))
    assert out.tolist() == [2] * 4 and table(4).tolist() == [1] * 4


def test_pytorchs_updates(ctx):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    where = "cuda" if ctx.device.kind == "cuda" and torch.cuda.is_available() else "cpu"

    def train(tune):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout()).to(where)
        x = torch.rand(8, 3, device=where)

        @gw.autotune(blocks=[1, 2], key=lambda x, n: n)
        def step(x, n, *, blocks):
            model(x.mul_(2)).square().sum().backward()
            add[blocks, 32](model[0].weight.detach(), model[0].weight.grad)

        for n in range(2):
            step(x, n) if tune else step(x, n, blocks=1)
        return [x, *model.state_dict().values(), *(item.grad for item in model.parameters())]

    torch.testing.assert_close(train(True), train(False))


def test_undoing_a_trial_is_never_put_off_for_another_process_to_compile(monkeypatch):
    def as_on_a_gpu(entry, put_back=journal._Entry.put_back):
        if workers.current.workers and not put_off:
            put_off.append(entry)
            raise workers.Deferred
        put_back(entry)

    put_off = []
    monkeypatch.setattr(journal._Entry, "put_back", as_on_a_gpu)
    gw.autotune(blocks=[1, 2])(lambda out, *, blocks: add[blocks, 32](out, ones(4)))(out := ones(4))
    assert out.tolist() == [2] * 4 and not put_off


def test_a_count_beside_arrays_is_state():
    state = {"total": ones(4), "steps": 0}

    @gw.autotune(blocks=[1, 2])
    def step(*, blocks):
        state["steps"] += 1
        add[blocks, 32](state["total"], ones(4) * state["steps"])

    step(), step()
    assert state["steps"] == 2 and state["total"].tolist() == [4] * 4


def test_pytorchs_compiler_takes_the_stored_choice_or_the_first(timed):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    runs = gw.autotune(n=[1, 2], atol=5)(lambda x, *, n: x + n)
    runs.best(torch.zeros(100))
    compiled = torch.compile(lambda x: runs(x), backend="eager", fullgraph=True, dynamic=False)
    assert (compiled(torch.zeros(3))[0], compiled(torch.zeros(100))[0], len(timed)) == (1, 2, 1)


def test_cupys_updates(cupy):
    x, y = cupy.ones(64, "f4"), cupy.ones(64, "f4")

    @gw.autotune(blocks=[1, 2])
    def f(x, *, blocks):
        x *= 3
        add[blocks, 32](y, x)

    f(x)
    assert (x == 3).all() and (y == 4).all()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("fatal_run", [2, 6])
def test_an_error_leaves_memory_as_it_was(error, fatal_run):
    runs, x, y = [], ones(4), ones(4)

    @gw.autotune(blocks=[1, 2])
    def f(*, blocks):
        add[blocks, 32](x, x)
        y[0] += 1
        runs.append(blocks)
        if len(runs) == fatal_run:
            raise error

    with pytest.raises(error):
        f()
    assert x.tolist() == y.tolist() == [1] * 4
    f()
    assert x[0] == y[0] == 2


def test_ctrl_c_while_memory_is_being_restored(monkeypatch):
    put_back, interrupts = journal._Entry.put_back, [KeyboardInterrupt] * 2

    def interrupted(entry):
        if interrupts:
            raise interrupts.pop()
        put_back(entry)

    monkeypatch.setattr(journal._Entry, "put_back", interrupted)
    with pytest.raises(KeyboardInterrupt):
        accumulate(x := ones(3, 1, 1), x)
    assert (x == 1).all()


def test_a_fault_is_raised_and_undone(ctx):
    f = gw.autotune(n=[3, 4])(lambda x, *, n: (add[1, 32](x, x), add[1, 32](x, x[:n]))[0])
    with pytest.raises(IndexError) as caught:
        f(x := ctx.full(4, 1.0))
        ctx.synchronize()
    if ctx.device.kind != "check":
        assert "n=3" in caught.value.__notes__[0] and x.numpy().tolist() == [1] * 4


def two_launches(x, *, room, threads):
    bump[1, 1](x, 1)
    add[1, threads](x, x)
    bump[1, 1](x, room)


def test_what_does_not_fit_is_skipped(ctx):
    f = gw.autotune(room=[TOO_MUCH, 4], threads=[2048, 32])(two_launches)
    f(x := ctx.zeros(4))
    assert x.numpy().tolist() == [3] * 4 and f.best(x) == {"room": 4, "threads": 32}
    with pytest.raises(gw.LaunchError, match=r"(?s)No combination fits.*threads=2048: The block.*=32: .*shared memory"):
        gw.autotune(room=[TOO_MUCH], threads=[2048, 32])(two_launches)(x)
    with pytest.raises(gw.LaunchError, match=r"^The block's x is 0"):
        gw.autotune(room=[1], threads=[0, 32])(two_launches)(x)
    assert x.numpy().tolist() == [3] * 4


@pytest.mark.parametrize("wrong", [1, 3])
def test_the_odd_one_out_is_named(wrong):
    out = ones(4)

    def f(*, a):
        add[1, 32](out, ones(4) * (1.001 if a == wrong else 1))

    with pytest.raises(ValueError, match=rf"With a={wrong}: `out` has 2\.001\d* at \[0\], not 2\.0"):
        gw.autotune(a=[1, 2, 3])(f)()
    assert out.tolist() == [1] * 4
    gw.autotune(a=[1, 2, 3], rtol=0.01)(f)()
    with pytest.raises(ValueError, match="With a=2: the result has 2"):
        gw.autotune(a=[1, 2])(lambda *, a: a)()
    with pytest.raises(ValueError, match=r"With a=2: the argument `x` has 1\.0 at \[0\], not 2\.0"):
        gw.autotune(a=[1, 2])(lambda x, *, a: add[1, 32](x, x) if a == 1 else None)(ones(4))


def test_a_function_that_never_repeats_itself():
    counts = collections.Counter()

    def f(*, a):
        counts["runs"] += 1
        return counts["runs"]

    with pytest.raises(ValueError, match="two runs with a=1 differ"):
        gw.autotune(a=[1, 2])(f)()


def test_a_graph_takes_the_stored_choice_or_the_first_that_fits(ctx, timed):
    f = gw.autotune(room=[TOO_MUCH, 4, 8], threads=[32])(two_launches)
    graph = gw.graph(lambda x: f(x := x + 1) or x * 2)
    assert [graph(ctx.zeros(4)).numpy()[0] for _ in range(3)] == [10] * 3 and not timed
    assert "4" in str(graph.trace(ctx.zeros(4))).split("launch")[-1]
    room = f.best(ctx.zeros(4))["room"]
    assert gw.graph(lambda x: f.best(x)["room"])(ctx.zeros(4)) == room == (4 if ctx.device.kind == "check" else 8)


def test_a_graph_inside_is_undone(ctx):
    def grow(x):
        for _ in range(10):  # Enough for a CUDA graph.
            bump[1, 1](x, 1)

    graph, x = gw.graph(grow), ctx.zeros(4)
    for _ in range(4):
        graph(x)
    gw.autotune(a=[1, 2])(lambda *, a: graph(x))()
    assert x.numpy().tolist() == [50] * 4


def test_a_cuda_graph_gets_the_first_that_fits(cuda_torch):
    f, x = gw.autotune(room=[TOO_MUCH, 4, 8], threads=[32])(two_launches), cuda_torch.zeros(4, device="cuda")
    with cuda_torch.cuda.graph(graph := cuda_torch.cuda.CUDAGraph()):
        f(x)
    graph.replay()
    assert x.tolist() == [3] * 4


def test_the_choice_is_kept_on_disk_for_that_code(tmp_path, monkeypatch, timed):
    monkeypatch.setenv("GRIDWORK_CACHE_DIR", str(tmp_path / "cache"))
    text = "SIZE = 1\ndef helper(x): return x + SIZE\n@gw.kernel\ndef k(x): x[0] = helper(x[0])\n"
    text += "@gw.autotune(a=[1, 2])\ndef f(x, *, a): k[1, 1](x)\n"

    def is_tuned(text, namespace=None):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.py").write_text(text)
        exec(compile(text, path, "exec"), namespace := namespace or {"gw": gw, "__name__": "cell"})
        count = len(timed)
        assert namespace["f"].best(ones(1)) == {"a": 2}
        return len(timed) > count

    assert is_tuned(text) and not is_tuned(f"# A comment.\n{text}", notebook := {"gw": gw, "__name__": "cell"})
    assert is_tuned("@gw.kernel\ndef k(x): x[0] = 5", notebook)
    assert is_tuned(text.replace("x + SIZE", "x - SIZE")) and is_tuned(text.replace("SIZE = 1", "SIZE = 2"))
    for path in cache.entries():
        path.write_bytes(path.read_bytes()[:-1] + b"0")
    assert is_tuned(text) and not is_tuned(text)


def test_another_process_finds_the_choice(tmp_path):
    script = """
        from small_kernels import add_one
        runs = []

        @gw.autotune(blocks=[1, 2], how=[lambda: {"a", "b"}])
        def f(x, *, blocks, how):
            runs.append(blocks in {1, 2, "c", "d"})
            add_one[blocks, 32](x, x)

        f(np.ones(4))
        print(len(runs))
    """
    assert [int(run_script(tmp_path, script).stdout) > 1 for _ in range(2)] == [True, False]


def test_help_and_pickles():
    assert "accumulate(out, x, scale: int = 1, *, blocks)\n    Add `x`" in pydoc.plain(pydoc.render_doc(accumulate))
    method = Simulation(gw.DeviceContext("cpu")).step
    assert str(inspect.signature(method)) == "(by, *, blocks)" and method.__doc__ == "One step."
    assert pickle.loads(pickle.dumps(accumulate)) is accumulate
    pickle.loads(pickle.dumps(method))(1.0)
    by_value = gw.autotune(room=[1], threads=[1, 2], key=lambda x: len(x))(two_launches)
    for library in (pickle, cloudpickle):
        pickle.loads(library.dumps(by_value))(x := ones(4))
        assert x[0] == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs something to choose"),
        ({"rows": 64}, "`rows` must be a list"),
        ({"rows": []}, "`rows` must be a list"),
        ({"row": [1]}, "no keyword `row`. Did you mean"),
        ({"configs": {"rows": 1}}, "list of dicts"),
        ({"configs": [{"rows": 1}, {}]}, "lacks `rows`"),
        ({"configs": [{"rows": 1}], "rows": [2]}, "both"),
        ({"rows": [1], "key": ["x"]}, "`key` is a function"),
        ({"rows": [1], "key": lambda x: [x]}, "`key` must give"),
        ({"rows": [1], "rtol": -1}, "`rtol`"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(gw.Error, match=message):
        gw.autotune(**options)(lambda x, *, rows: None)(0)


def test_a_kernel_is_refused():
    with pytest.raises(TypeError, match="launches the kernel `add`"):
        gw.autotune(rows=[1])(add)
