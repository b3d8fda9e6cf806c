"""A kernel that is in the cache's index starts with no compile, and never with code that is out of date.

Each run loads a program's modules afresh, as a new process would.
"""

import functools
import linecache
import shutil
import sys
import textwrap
import weakref
from pathlib import Path

import numpy as np
import pytest
from processes import run_script

import gridwork as gw
from gridwork.core import settings
from gridwork.frontend.evaluate import attributes
from gridwork.frontend.session import active
from gridwork.jit import cache, compiler

pytestmark = pytest.mark.no_ptxas

IMPORTS = "import dataclasses, enum, functools, os, types, typing\nimport numpy as np\nimport gridwork as gw\n"
MAIN = """
import warm_helpers as h
{before}
@gw.kernel
def kernel(out, *args):
{body}
def launch():
    kernel[1, 1, gw.DeviceContext("cpu")](out := np.zeros(1), {arguments})
    return out[0]
"""


class Program:
    def __init__(self, folder):
        self.folder, self.compiles = folder, 0

    def load(self, helpers, body, arguments="", before=""):
        main = MAIN.format(before=before, body=textwrap.indent(body, "    "), arguments=arguments)
        for name, text in {"warm_helpers": helpers, "main": main}.items():
            (self.folder / f"{name}.py").write_text(IMPORTS + text + "\n")
        sys.modules.pop("warm_helpers", None)
        linecache.clearcache()
        self.compiles = 0
        self.names = {"__name__": "warm_main"}
        exec(compile((path := self.folder / "main.py").read_text(), path, "exec"), self.names)
        return self.names["launch"]

    def run(self, *texts, **more):
        """The result, and whether the frontend ran."""
        return self.load(*texts, **more)(), self.compiles > 0


@pytest.fixture
def program(tmp_path, monkeypatch):
    def counted(*inputs, lower=compiler.lower_kernel):
        made.compiles += 1
        return lower(*inputs)

    made = Program(tmp_path)
    monkeypatch.setenv("GRIDWORK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GRIDWORK_WARM_START", "on")
    monkeypatch.setattr(compiler, "lower_kernel", counted)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    yield made
    sys.modules.pop("warm_helpers", None)


# In each, `N` is 1 or 2, and so is the result. It comes from the environment, so no file changes.
SET = 'N = int(os.environ["WARM_N"])\nT = [gw.u8, gw.u16][N - 1]\n'
WRAPS = "out[0] = 1 + {} // 256"  # Of 256, converted to `T`.
EDITS = {
    "a global": ("", "out[0] = h.N"),
    "a helper's global": ("def f(): return N", "out[0] = h.f()"),
    "a helper": ("def a(): return 1\ndef b(): return 2\nf = [a, b][N - 1]", "out[0] = h.f()"),
    "lambdas on one line": ("f = [lambda: 1, lambda: 2][N - 1]", "out[0] = h.f()"),
    "a default": ("def f(x=N): return x", "out[0] = h.f()"),
    "a keyword's default": ("def f(*, x=N): return x", "out[0] = h.f()"),
    "a closure": ("f = (lambda x: lambda: x)(N)", "out[0] = h.f()"),
    "a closure as an argument": ("f = (lambda x: lambda: x)(N)", "out[0] = args[0]()", "h.f"),
    "a partial": ("f = functools.partial(lambda x: x, x=N)", "out[0] = h.f()"),
    "another kernel": ("@gw.kernel\ndef f(): return N", "out[0] = h.f()"),
    "a function's attribute": ("def f(): pass\nf.n = N", "out[0] = h.f.n"),
    "a base class": (
        "class A: n = 1\nclass B: n = 2\nclass C([A, B][N - 1]): pass",
        "out[0] = h.C().n",
    ),
    "a base's method": (
        "class A:\n def f(self): return N\n@dataclasses.dataclass\nclass B(A): x: int",
        "out[0] = args[0].f()",
        "h.B(0)",
    ),
    "an override": (
        "class A:\n def f(self): return 1\nclass B(A):\n if N == 2:\n  def f(self): return 2",
        "out[0] = h.B().f()",
    ),
    "a constructor": ("class A:\n def __init__(self): self.x = N", "out[0] = h.A().x"),
    "a field's default": ("@dataclasses.dataclass\nclass A: x: int = N", "out[0] = h.A().x"),
    "a named tuple's default": ("class A(typing.NamedTuple): x: int = N", "out[0] = h.A().x"),
    "an attribute besides the fields": (
        "@dataclasses.dataclass\nclass A:\n x: int\n n = 1\na = A(0)\nif N == 2: a.n = 2",
        "out[0] = args[0].n",
        "h.a",
    ),
    "an object's attribute": ("a = types.SimpleNamespace(n=N)", "out[0] = h.a.n"),
    "an absent attribute": ("if N == 2: later = 2", 'out[0] = getattr(h, "la" + "ter", 1)'),
    "a computed attribute": ("class A:\n def __getattr__(self, name): return N\na = A()", "out[0] = h.a.n"),
    "what Python calls": ("class A:\n def __index__(self): return N\na = A()", "out[0] = len(gw.local(int, (h.a,)))"),
    "an enum's value": ("class E(enum.Enum): A = N", "out[0] = h.E.A.value"),
    "an enum as an argument": ("class E(enum.Enum): A = N", "out[0] = args[0].value", "h.E.A"),
    "an item": ("a = {'k': [0, (N,)]}", "out[0] = h.a['k'][1][0]"),
    "a zero's sign": ("z = [0.0, -0.0][N - 1]", "out[0] = 1 + np.signbit(h.z)"),
    "a table": ("a = gw.constant(np.array([0, N]))", "out[0] = h.a[1]"),
    "a frozen array": ("a = np.array([0, N])\na.flags.writeable = False", "out[0] = h.a[1]"),
    "a layout": ("a = gw.Layout.row_major(N, 3)", "out[0] = h.a.shape[0]"),
    "an annotation": ("def f(x: T): return x", WRAPS.format("gw.i32(h.f(256))")),
    "a quoted annotation": ("U = [gw.u8, int][N - 1]\ndef f(x: 'U'): return x", WRAPS.format("gw.i32(h.f(256))")),
    "a variable's annotation": (
        "U = [gw.u8, int][N - 1]\ndef f():\n x: 'U' = 256\n return x",
        WRAPS.format("gw.i32(h.f())"),
    ),
    "a local annotation": (
        "def make(U):\n def f():\n  x: 'U' = 256\n  return x\n gw.kernel(f)\n return f\nf = make(T)",
        WRAPS.format("gw.i32(h.f())"),
    ),
    "a field's annotation": (
        "U = [gw.u8, int][N - 1]\nclass A(typing.NamedTuple): x: 'U'",
        WRAPS.format("gw.i32(h.A(256).x)"),
    ),
    "a static size": ("", "out[0] = gw.static(len(args[0]))", "np.zeros(h.N)"),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_change_is_seen_and_no_change_compiles_nothing(name, program, monkeypatch):
    helpers, *texts = EDITS[name]
    found = []
    for n in (1, 2, 1, 2):
        monkeypatch.setenv("WARM_N", str(n))
        found.append(program.run(SET + helpers, *texts))
    assert found == [(1, True), (2, True), (1, False), (2, False)]


UNKNOWN = {
    "comptime": ("def f(): return N", "out[0] = gw.comptime(h.f())"),
    "the environment": ("", 'out[0] = gw.comptime(int(os.environ["WARM_N"]))'),
    "the environment, through Python": (
        "class A:\n def __index__(self): return int(os.environ['WARM_N'])\na = A()",
        "out[0] = len(gw.local(int, (h.a,)))",
    ),
    "an object with hidden state": ("import collections\na = collections.deque([N])", "out[0] = tuple(h.a)[0]"),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_has_no_fingerprint_is_compiled_each_time(name, program, monkeypatch):
    helpers, body = UNKNOWN[name]
    for n in (1, 2, 1):
        monkeypatch.setenv("WARM_N", str(n))
        assert program.run(SET + helpers, body) == (n, True)


@pytest.mark.parametrize("way", ["an unknown reader", "an unknown owner"])
def test_a_new_way_to_read_the_host_gives_no_entry(way, program, monkeypatch):
    hidden = {"n": 1}
    read = functools.partial(hidden.get, "n", attributes.MISSING) if "owner" in way else lambda: hidden["n"]
    monkeypatch.setattr(attributes, "_module_attribute", lambda *_: active().guards.watch("n", "`n`", read))
    for hidden["n"] in (1, 2, 1):
        assert program.run("", "out[0] = h.n") == (hidden["n"], True)


def test_edits_to_files_are_seen(program):
    helper = "def f():\n    x: gw.{} = 256\n    return x + {}"  # A variable's annotation leaves no bytecode.
    edits = [("u8", 1), ("u8", 2), ("u16", 1), ("u8", 1)]
    found = [program.run(helper.format(*edit), "out[0] = h.f()") for edit in edits]
    assert found == [(1, True), (2, True), (257, True), (1, False)]


def test_a_file_that_changed_after_its_import_does_not_pass_for_the_new_code(program):
    old, new, body = "def f(): return 1", "def f(): return 2", "out[0] = h.f()"
    assert program.run(new, body) == (2, True)
    launch = program.load(old, body)
    (program.folder / "warm_helpers.py").write_text(f"{IMPORTS}{new}\n")
    linecache.clearcache()
    assert launch() == 1
    assert program.run(new, body) == (2, False)


def test_a_warm_kernel_has_its_guards_its_faults_and_its_listings(program):
    texts = "n = 1\nitems = [0]", "out[h.items[0]] = h.n"
    program.run(*texts)
    ir, code = next((item.ir, item.code) for item in program.names["kernel"].specializations)
    launch = program.load(*texts)
    assert [launch() for _ in range(20)] == [1] * 20 and not program.compiles  # The last are native.
    (warm,) = program.names["kernel"].specializations
    assert (warm.ir, warm.code) == (ir, code)
    program.names["h"].n = 2
    assert launch() == 2

    for is_cold in (True, False):
        launch = program.load(texts[0], "out[args[0]] = 1", "5")
        with pytest.raises(IndexError, match=r"(?s)main\.py.*out\[args\[0\]\] = 1"):
            launch()
        assert bool(program.compiles) == is_cold


def test_a_specialization_keeps_no_array_alive():
    kernel, x = gw.kernel(lambda x: None), np.zeros(1)
    kernel.compile(x, target="cpu")
    reference = weakref.ref(x)
    del x
    assert reference() is None and kernel.specializations


def test_code_for_a_huge_launch_does_not_serve_a_small_one(program):
    def limits(count):
        program.load("", "out[args[0]] = 1")
        return program.names["kernel"].compile(np.zeros(1), count, target="cuda:sm_80")._plan.limits

    assert limits(2**40) is None and limits(1) is not None and limits(2) is not None and not program.compiles


def test_damage_costs_only_a_compile(program):
    texts = "", "out[0] = 3"
    program.run(*texts)
    first, second = cache.entries()
    for path, other in ((first, second), (second, first)):
        whole = path.read_bytes()
        for damaged in (b"", whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], other.read_bytes(), None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            assert [program.run(*texts), program.run(*texts)] == [(3, True), (3, False)]


def test_checking_finds_a_stale_entry(program, monkeypatch):
    program.run("n = 1", "out[0] = h.n")
    monkeypatch.setenv("GRIDWORK_WARM_START", "check")
    assert program.run("n = 1", "out[0] = h.n") == (1, True)
    monkeypatch.setattr(
        attributes, "_module_attribute", lambda module, name: active().guards.attribute(module, name) + 1
    )
    with pytest.raises(gw.Error, match="is not what compiling it gives"):
        program.run("n = 1", "out[0] = h.n")


def test_an_upgrade_changes_every_key(tmp_path, monkeypatch):
    digest, package = cache._compiler_digest.__wrapped__, tmp_path / "gridwork"
    shutil.copytree(Path(gw.__file__).parent / "ir", package)
    monkeypatch.setattr(gw, "__path__", [str(package)])
    assert digest() != digest()  # Files that came after this process began may not be those that it runs.
    monkeypatch.setattr(settings, "IMPORTED_AT", float("inf"))
    seen = [digest()]
    assert digest() in seen
    edit = functools.partial((package / "ops" / "core.py").write_text, "")
    for upgrade in (edit, (np, "__version__", "9.0"), (sys, "version", "3.99"), (cache.llvmlite, "__version__", "9")):
        upgrade() if upgrade is edit else monkeypatch.setattr(*upgrade)
        assert digest() not in seen
        seen.append(digest())


def test_the_compiler_reads_no_setting_that_the_index_lacks():
    root = Path(gw.__file__).parent
    files = [path for folder in ("frontend", "lang", "lib", "passes", "ir") for path in (root / folder).rglob("*.py")]
    lines = [line for path in files for line in path.read_text(encoding="utf-8").splitlines()]
    reads = [
        line
        for line in lines
        if any(text in line for text in ("os.environ.", "os.environ[", "= settings.", "return settings."))
    ]
    assert [line.strip() for line in reads] == ["return settings.cpu_threads()"]


def test_a_second_process_compiles_nothing_for_ops_graphs_tiles_matmul_or_launchers(tmp_path):
    script = """
        from gridwork.jit import compiler
        from gridwork.targets.llvm import toolchain

        compiled, lower, optimise = [], compiler.lower_kernel, toolchain.optimise
        toolchain.optimise = lambda *inputs, **level: compiled.append("LLVM") or optimise(*inputs, **level)
        compiler.lower_kernel = lambda *inputs: compiled.append(inputs[1]) or lower(*inputs)

        @gw.kernel
        def multiply(a, out):
            gw.block.matmul(a, a, out=out)

        @gw.kernel
        def double(a):
            gw.block.store(a, gw.block.load(a, (4, 4)) * 2)

        @gw.graph
        def fused(a):
            return np.maximum(a * 2 + 1, 0).sum(axis=1)

        a = gw.DeviceContext("cpu").full((4, 4), 1.0)
        multiply[1, 32](a, out := a + a)
        double[1, 32](out)
        for _ in range(10):  # Enough for a native launcher.
            double[1, 32](a)
        print(fused(out).numpy()[0], len(compiled))
        """
    variables = {"GRIDWORK_CACHE_DIR": tmp_path / "cache", "GRIDWORK_WARM_START": None}
    cold, warm = (run_script(tmp_path, script, **variables, PYTHONHASHSEED=seed).stdout.split() for seed in (1, 2))
    assert int(cold[1]) >= 4 and warm == [cold[0], "0"] and cold[0] == "68.0"


def test_a_warm_start_loads_no_compiler_and_threads_may_race_to_load_it(tmp_path):
    script = """
        import sys
        from concurrent.futures import ThreadPoolExecutor

        def loaded():
            return sorted({name.split(".")[1] for name in sys.modules if name.startswith("gridwork.")})

        print(*loaded())

        @gw.kernel
        def fill(x):
            x[gw.thread_idx.x] = 1

        fill[gw.ceildiv(3, 3), 3](x := np.zeros(3))
        print(x.sum(), "lang" in loaded())
        uses = [lambda: gw.block, lambda: gw.ops.add, lambda: gw.Tensor(x).numpy(), lambda: gw.rsqrt, lambda: gw.grad]
        with ThreadPoolExecutor(len(uses)) as pool:
            list(pool.map(lambda use: use(), uses))
        """
    variables = {"GRIDWORK_CACHE_DIR": tmp_path / "cache", "GRIDWORK_WARM_START": None}
    cold, warm = (run_script(tmp_path, script, **variables).stdout for _ in range(2))
    assert (cold, warm) == ("core\n3.0 True\n", "core\n3.0 False\n")
