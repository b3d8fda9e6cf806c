"""Kernels that are typed into a notebook, IPython or a command line."""

import json
import os
import sys
from pathlib import Path

import pytest
from processes import finish, start

import gridwork as gw

IMPORTS = "import numpy as np\nimport gridwork as gw\n"
HELPER = "def helper(x):\n    return x + {}\n"
KERNEL = "@gw.kernel\ndef kernel(out):\n    out[{}] = helper({})\n"
LAUNCH = "out = np.zeros(1, np.int64)\nkernel[1, 1](out)\nprint(out[0])\n"


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Starts a Jupyter kernel, and gives a function that runs a cell in it and returns what it showed."""
    pytest.importorskip("ipykernel", reason="needs Jupyter's ipykernel")
    from jupyter_client.manager import start_new_kernel

    spec = tmp_path / "kernels" / "this-python" / "kernel.json"
    spec.parent.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": command, "display_name": "This Python", "language": "python"}))
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(gw.__file__).parent.parent), prepend=os.pathsep)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # ipykernel behaves differently when it sees this.
    manager, client = start_new_kernel(kernel_name="this-python", startup_timeout=300, cwd=str(tmp_path))

    def run(text):
        messages = []
        client.execute_interactive(text, timeout=300, output_hook=lambda message: messages.append(message["content"]))
        return "".join(content.get("text") or content.get("evalue", "") for content in messages).strip()

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_notebook(run_cell, tmp_path):
    for cell in (IMPORTS, HELPER.format(1), "%env UNUSED=1\n" + KERNEL.format(0, 10)):
        run_cell(cell)
    assert run_cell(LAUNCH) == "11"
    run_cell(HELPER.format(2))
    assert run_cell(LAUNCH) == "12"
    run_cell(KERNEL.format(0, 20))
    assert run_cell(LAUNCH) == "22"
    assert run_cell("%%time\n" + KERNEL.format(0, 30) + LAUNCH).splitlines()[0] == "32"

    run_cell("import pathlib, pickle\npathlib.Path('kernel.pickle').write_bytes(pickle.dumps(kernel))")
    loading = f"import pickle\nkernel = pickle.load(open({str(tmp_path / 'kernel.pickle')!r}, 'rb'))\n"
    assert finish(start("-c", IMPORTS + loading + LAUNCH)).stdout == "32\n"

    fault = run_cell(KERNEL.format(5, 0) + LAUNCH)
    assert "line 3, in kernel" in fault and "out[5] = helper(0)" in fault


def test_ipython(tmp_path):
    pytest.importorskip("IPython", reason="needs IPython")
    cells = [IMPORTS + HELPER.format(1) + KERNEL.format(0, 10) + LAUNCH, HELPER.format(2) + LAUNCH]
    first = f"--InteractiveShellApp.exec_lines={cells[0]}"
    assert finish(start("-m", "IPython", first, "-c", cells[1], IPYTHONDIR=tmp_path)).stdout.split()[-1:] == ["12"]


@pytest.mark.parametrize(
    "words", [["-c", "{}", "-c", "an argument"], ["-W", "error", "-uc{}"]], ids=["apart", "joined"]
)
def test_python_dash_c(words):
    program = IMPORTS + HELPER.format(1) + KERNEL.format(0, 10) + LAUNCH + HELPER.format(2) + LAUNCH
    assert finish(start(*(word.replace("{}", program) for word in words))).stdout == "11\n12\n"


def test_methods_from_dash_c_are_not_taken_for_those_that_dataclass_writes():
    program = """if True:
        import dataclasses, pickle, cloudpickle
        import numpy as np
        import gridwork as gw

        @dataclasses.dataclass
        class Angle:
            degrees: int
            def __eq__(self, other):
                return (self.degrees - other.degrees) % 360 == 0

        def compare(out):
            out[0] = Angle(10) == Angle(370)

        for _ in range(2):
            gw.kernel(compare)[1, 1](out := np.zeros(1, np.int64))
            print(out[0])
            pickle.loads(cloudpickle.dumps(Angle))  # This replaces its methods with copies that have no file's name.
    """
    assert finish(start("-c", program)).stdout == "1\n1\n"
