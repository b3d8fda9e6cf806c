"""Each example checks its own result."""

import runpy
import zlib
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
TESTED_APART = {"quickstart.py", "dask_cluster.py", "snow.py", "steer_snow.py", "dam_break.py"}


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GRIDWORK_DEVICE", raising=False)

    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", sorted({path.name for path in EXAMPLES.glob("*.py")} - TESTED_APART))
def test_example(run_example, name):
    if "import torch" in (EXAMPLES / name).read_text(encoding="utf-8"):
        pytest.importorskip("torch", reason="needs PyTorch")
    assert run_example(name)


def test_quickstart(run_example, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm-256color", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    output = run_example("quickstart.py")
    assert "▀" in output and "agree with NumPy's" in output and output.count(" ms") == 2
    picture = Path("mandelbrot.png").read_bytes()
    assert len(zlib.decompress(picture.partition(b"IDAT")[2])) == 800 * (1 + 3 * 1200)
