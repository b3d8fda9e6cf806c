"""The programs of `gridwork doctor`, in pytest's own process. The scripts in `.ci/platforms/` name this file."""

import pytest

import gridwork as gw
from gridwork.cli.self_tests import TESTS


@pytest.mark.parametrize("name", TESTS)
def test_self_test(name):
    with gw.DeviceContext("cpu") as ctx:
        if reason := TESTS[name](ctx):
            pytest.skip(reason)
