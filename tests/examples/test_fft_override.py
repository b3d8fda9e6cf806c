"""Installs the three packages of `examples/fft_override` in a venv, one by one."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "fft_override"
PROGRAM = """
import numpy as np, acme
for n in (4, 100, 256):
    x = np.random.default_rng(0).standard_normal((2, n)).astype(np.complex64)
    assert np.allclose(acme.fft(x), np.fft.fft(x), atol=3 if "rough" in acme.fft.explain(x).chosen else 1e-3)
    print(acme.fft.explain(x).chosen)
"""


def test_the_story(tmp_path):
    for module in ("hatchling", "pip"):
        pytest.importorskip(module, reason=f"building the packages needs {module}")
    home, example = tmp_path / "venv", shutil.copytree(EXAMPLE, tmp_path / "example")
    venv.create(home)
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    Path(paths["purelib"], "outer.pth").write_text(f"import site; [*map(site.addsitedir, {site.getsitepackages()})]")
    (tmp_path / "pyproject.toml").touch()
    environment = {**os.environ, "GRIDWORK_DEVICE": "cpu", "PYTHONPATH": os.pathsep.join(sys.path[1:])}

    def run(*args):
        command = [Path(paths["scripts"], "python"), *args]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def install(name):
        run("-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps", example / name)

    install("owner")
    assert run("-c", PROGRAM).stdout.split() == ["reference"] * 3
    build = ["build", example / "vendor/private_kernels.py", "-o", example / "vendor/vendor/kernels.gwk"]
    run("-m", "gridwork", *build, "--target", "cpu", "--block", "128")
    install("vendor")
    shipped = [path for path in Path(paths["purelib"]).glob("**/*.*") if path.is_file()]
    assert "kernels.gwk" in [path.name for path in shipped] and not any(
        b"cmath.rect(1, gw.f32(k)" in path.read_bytes() for path in shipped
    )
    assert run("-c", PROGRAM).stdout.split() == ["vendor.radix2", "reference", "vendor.radix2"]
    install("challenger")
    tied = run("-c", PROGRAM)
    assert tied.stdout.split() == ["reference", "reference", "vendor.radix2"]
    assert tied.stderr.count("'challenger.tiny' and 'vendor.radix2' tie") == 1

    report = run("-m", "gridwork", "ops", "tune", "acme.fft").stdout
    assert "approximate" in report and "MISMATCH" not in report
    assert "rough" not in (tmp_path / "gridwork-tuning.toml").read_text()
    assert "tie" not in run("-c", PROGRAM).stderr

    (tmp_path / "gridwork.toml").write_text('[ops]\nacme.fft = "challenger.rough"\n')
    assert run("-c", PROGRAM).stdout.split() == ["challenger.rough"] * 3
