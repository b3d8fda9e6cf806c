"""`gridwork doctor` reports what fails, however it fails."""

import re

from typer.testing import CliRunner

from gridwork.cli import app, doctor

SICK = """
import os, time
from gridwork.cli import self_tests
self_tests.TESTS.update(
    memory=lambda ctx: self_tests.assert_array_equal([1], [2]),
    warps=lambda ctx: print("the driver's last words", flush=True) or os._exit(3),
    sort=lambda ctx: time.sleep(600),
)
self_tests.serve()
"""


def report(*arguments):
    result = CliRunner().invoke(app, ["doctor", *arguments])
    return result.exit_code, result.output


def test_a_sound_device():
    status, text = report("cpu", "--only=integers", "--only=long_f8_sums")
    assert status == 0 and "llvmlite 0." in text and "1 passed, 0 failed, 1 skipped" in text


def test_a_wrong_result_and_a_crash_are_failures_and_the_rest_still_run(monkeypatch):
    monkeypatch.setattr(doctor, "_WORKER", ("-c", SICK))
    status, text = report("cpu", "--only=memory", "--only=warps", "--only=long_f8_sums")
    assert status == 1 and "0 passed, 2 failed, 1 skipped" in text
    assert re.search("FAILED +memory.*Arrays are not equal", text)
    assert re.search("FAILED +warps.*status 3. the driver's last words", text)


def test_so_is_a_hang(monkeypatch):
    monkeypatch.setattr(doctor, "_WORKER", ("-c", SICK))
    monkeypatch.setattr(doctor, "_MOST_SECONDS", 0.2)
    assert "did not finish in 0.2 s" in report("cpu", "--only=sort")[1]


def test_unknown_names():
    assert report("quantum")[0] == report("--only=all")[0] == 2
