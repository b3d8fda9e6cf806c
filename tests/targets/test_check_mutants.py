"""Every barrier in the examples and benchmarks is needed, and the check device notices when one is missing."""

import sys
from pathlib import Path

import pytest

import gridwork as gw

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from suite.mutants import mutants


@pytest.mark.parametrize("mutant", mutants(), ids=lambda mutant: mutant.name)
def test_a_program_races_just_when_a_barrier_is_taken_out(mutant, tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDWORK_DEVICE", "check")
    if mutant.barrier is None:
        mutant.run(tmp_path)
    else:
        with pytest.raises(gw.RaceError, match=r"gw\.barrier\(\)"):
            mutant.run(tmp_path)
