"""Compiled code on disk."""

import os

import numpy as np
import pytest
from processes import finish, run_script, start, write_script

import gridwork as gw

pytestmark = pytest.mark.no_ptxas

HIT = "found its code in the cache"
PROGRAM = """
    from helper import step

    @gw.kernel
    def advance(x):
        x[gw.thread_idx.x] = step(gw.thread_idx.x)

    x = np.zeros(3, np.int64)
    advance[1, 3](x)
    print(*x)
    """


def square(x):
    x[0] *= x[0]


@pytest.fixture
def launch_afresh(ctx, tmp_path, monkeypatch, capsys):
    """Launches a kernel that this process has not compiled, and gives whether its code came from the disk."""
    if ctx.device.kind == "check":
        pytest.skip("the check device generates no code")
    monkeypatch.setenv("GRIDWORK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GRIDWORK_LOG", "compile")

    def launch(**options):
        x = np.array([3.0])
        gw.kernel(square, **options)[1, 1](x)
        assert x[0] == 9
        return HIT in capsys.readouterr().err

    return launch


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_code_is_found_again_but_not_for_other_options(launch_afresh):
    assert [launch_afresh(), launch_afresh(), launch_afresh(max_threads=32)] == [False, True, False]


def test_a_damaged_entry_is_replaced(launch_afresh, tmp_path):
    launch_afresh()
    (entry,) = entries(tmp_path)
    whole = entry.read_bytes()
    for damaged in (b"", whole[:20], whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]):
        entry.write_bytes(damaged)
        assert [launch_afresh(), launch_afresh()] == [False, True]


def test_old_entries_make_room_but_other_files_stay(launch_afresh, tmp_path):
    launch_afresh()
    (entry,) = entries(tmp_path)
    entry.unlink()
    older, newer, other = entry.with_stem("0" * 62), entry.with_stem("1" * 62), entry.with_stem("notes")
    for age, path in enumerate([other, older, newer]):
        path.write_bytes(bytes(3 * 2**20))
        os.utime(path, (age, age))
    launch_afresh()
    assert set(entries(tmp_path)) == {entry, newer, other}


def test_no_writable_home_costs_only_a_compile(launch_afresh, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Not even root can make a folder inside a file.
    monkeypatch.delenv("GRIDWORK_CACHE_DIR")
    for name in ("HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "file"))
    assert [launch_afresh(), launch_afresh()] == [False, False]


def test_eight_processes_fill_one_cache_and_a_changed_helper_runs(tmp_path):
    variables = {"GRIDWORK_CACHE_DIR": tmp_path / "cache", "GRIDWORK_LOG": "compile", "GRIDWORK_WARM_START": None}
    (tmp_path / "helper.py").write_text("def step(i):\n    return i + 1\n")
    script = write_script(tmp_path, PROGRAM)
    processes = [start(script, **variables) for _ in range(8)]
    assert [finish(process).stdout for process in processes] == ["1 2 3\n"] * 8
    assert len(entries(tmp_path / "cache")) == 2  # The code, and its place in the index.
    assert f"{HIT}, with no need to compile" in run_script(tmp_path, PROGRAM, **variables).stderr

    (tmp_path / "helper.py").write_text("def step(i):\n    return i + 100\n")
    done = run_script(tmp_path, PROGRAM, **variables)
    assert done.stdout == "100 101 102\n" and HIT not in done.stderr
