"""A kernel runs the code that Python loaded, wherever it came from, or says that there is none to read."""

import importlib.util
import itertools
import pickle
import sys

import numpy as np
import pytest
from helpers import on_device
from invalid_programs import load

import gridwork as gw

pytestmark = pytest.mark.no_ptxas
_serials = itertools.count()

MODULE = """\
import gridwork as gw

def helper(x):
    for _ in range(3):
        x += 1
        continue
    return x

@gw.kernel
def kernel(out):
    out[0] = helper(10)
"""


def import_file(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    spec = importlib.util.spec_from_file_location(f"module_{next(_serials)}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(autouse=True)
def no_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def result_of(kernel, *args):
    out = np.zeros(1, np.int64)
    kernel[1, 1](out, *args)
    return out.item()


def test_two_closures_and_two_lambdas_on_a_line(ctx):
    def make(amount):
        @gw.kernel
        def kernel(out):
            out[0] = amount

        return kernel

    assert [result_of(make(1)), result_of(make(2))] == [1, 2]
    first, second, third, fourth = lambda x: x + 1, lambda x: x + 2, (lambda x: lambda y: x * y)(5), lambda x: 7
    assert [on_device(function, [10]).item() for function in (first, second, third, fourth)] == [11, 12, 50, 7]


def test_asserts_that_pytest_rewrote(ctx):
    @gw.kernel
    def kernel(out, n):
        for i in range(n):
            assert all(k < n for k in range(i)) and (
                n > 0  # On several lines.
            ), f"{n}"
            out[0] += i

    assert result_of(kernel, 4) == 6
    assert "@pytest_ar" in kernel.__wrapped__.__code__.co_names


AWKWARD = '''\
from __future__ import annotations
from typing import TYPE_CHECKING, NamedTuple
import gridwork as gw
if TYPE_CHECKING:
    from nowhere import Missing

class Größe(NamedTuple):
    wert: gw.u8

def make(dtype):
    def narrow(x: dtype, other: Missing = 0):
        return x

    if True:
        @gw.kernel
        def größe(out: gw.Tensor[gw.i64], é: dtype):
# A comment in column 0.
            """A string
in column 0."""
            à: gw.u8 = é + \\
250
            ü: Missing = Größe(à + 256).wert
            kept: dtype = 65536
            out[0] = ü + kept + narrow(65536)
    return größe

kernel = make(gw.i16)
'''


@pytest.mark.parametrize(
    "content",
    [
        AWKWARD.encode(),
        AWKWARD.replace("\n", "\r\n").encode("utf-8-sig"),
        ("# coding: latin-1\n\f\n" + AWKWARD.replace("    ", "\t").rstrip()).encode("latin-1"),
    ],
    ids=["utf-8", "CRLF and a BOM", "latin-1, tabs and a form feed"],
)
def test_awkward_files(ctx, tmp_path, content):
    assert result_of(import_file(tmp_path / "awkward.py", content).kernel, 10) == 4


def test_an_annotation_whose_value_is_lost_is_not_ignored():
    text = "from __future__ import annotations\ndef make(kind):\n  def f(x: kind):\n    return x\n  return f\n"
    with pytest.raises(gw.CompileError, match=r"`kind\(\.\.\.\)`"):
        on_device(load(text)["make"](gw.u8), [300])


def test_notebook_cells(ctx):
    first, second = load(MODULE), load(MODULE.replace("10", "20"))
    assert [result_of(first["kernel"]), result_of(second["kernel"])] == [13, 23]


def test_ipython_cells():
    shells = pytest.importorskip("IPython.core.interactiveshell", reason="IPython is not installed")
    main = sys.modules["__main__"]
    shell = shells.InteractiveShell()
    sys.modules["__main__"] = main
    cells = [
        "from __future__ import annotations\nimport math\n%who\n" + MODULE.replace("10", "math.floor(10.5)"),
        "def helper(x):\n    return math.floor(x * 2.5)",
    ]
    for cell, expected in zip(cells, (13, 25), strict=True):
        shell.run_cell(cell).raise_error()
        assert result_of(shell.user_ns["kernel"]) == expected


def test_a_file_that_is_edited_after_import_keeps_its_meaning(tmp_path):
    old = import_file(tmp_path / "edited.py", MODULE)
    new = import_file(tmp_path / "edited.py", MODULE.replace("+= 1", "+= 100"))
    (tmp_path / "edited.py").unlink()
    assert [result_of(old.kernel), result_of(new.kernel)] == [13, 310]


def test_a_helper_in_another_module_is_kept_too(tmp_path):
    library = import_file(tmp_path / "library.py", MODULE.partition("@")[0])
    kernel = gw.kernel(lambda out: out.fill(library.helper(10)))
    (tmp_path / "library.py").write_text("")
    assert result_of(kernel) == 13


@pytest.mark.parametrize(
    ("old", "new"), [("+= 1", "+= 2"), ("+= 1", "-= 1"), ("continue", "break"), ("def helper", "\ndef helper")]
)
def test_an_edit_before_the_source_was_read_is_never_run(tmp_path, old, new):
    text = MODULE.partition("@")[0]
    module = import_file(tmp_path / "edited.py", text)
    (tmp_path / "edited.py").write_text(text.replace(old, new))
    with pytest.raises(gw.CompileError, match="has changed"):
        on_device(module.helper, [10])


@pytest.mark.parametrize(
    ("old", "new"), [("x - y", "y - x"), ("x.real - x.imag", "x.imag - x.real"), ("x * -1", "x * -2"), ("True", "None")]
)
def test_nor_is_an_edit_that_keeps_the_names(tmp_path, old, new):
    module = import_file(tmp_path / "edited.py", f"def helper(x, y):\n    return {old}\n")
    (tmp_path / "edited.py").write_text(f"def helper(x, y):\n    return {new}\n")
    with pytest.raises(gw.CompileError, match="has changed"):
        on_device(module.helper, [10], [3])


FOR_A_TYPE_CHECKER = """\
import dataclasses, typing
import gridwork as gw
if typing.TYPE_CHECKING:
    from nowhere import Missing

@dataclasses.dataclass
class Pair:
    low: gw.u8
    other: Missing

def make(dtype):
    def narrow(x: dtype, other: Missing | None = None) -> Missing[int]:
        return x

    @gw.kernel
    def kernel(out: Missing, x: gw.u16, function: Missing.Function = narrow):
        out[0] = function(x) + Pair(x, 0).low + x
    return kernel

@gw.graph
def doubled(x: Missing):
    return x + x
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="until Python 3.14, a `def` evaluates its annotations")
def test_an_annotation_for_a_type_checker_spoils_no_other(tmp_path):
    module = import_file(tmp_path / "checked.py", FOR_A_TYPE_CHECKER)
    kernel = module.make(gw.u8)
    assert result_of(kernel, 300) == 44 + 44 + 300
    assert result_of(pickle.loads(pickle.dumps(kernel)), 300) == 44 + 44 + 300
    assert module.doubled(gw.DeviceContext().tensor([1, 2])).numpy().tolist() == [2, 4]


@pytest.mark.parametrize("file", ["<string>", "<stdin>", __file__])
def test_exec_keeps_no_source(file):
    namespace = {}
    exec(compile(MODULE, file, "exec"), namespace)
    with pytest.raises(gw.CompileError, match=r"source.*`exec`"):
        result_of(namespace["kernel"])
