"""The `check` device names an element as the kernel's own variables do."""

import re

import numpy as np
import pytest

import gridwork as gw


def unpacked(out):
    _, second = gw.workspace(gw.f32, (2, 8))
    second[3] = gw.thread_idx.x


def transposed(out):
    turned = gw.shared(gw.f32, (2, 8)).T
    turned[5, 1] = gw.thread_idx.x


def part_of_a_named_array(out):
    both = gw.shared(gw.f32, 16)
    _, upper = both[:8], both[8:]
    upper[1] = gw.thread_idx.x


def part_of_an_argument(out):
    odd = out[1::2]
    odd[2] = gw.thread_idx.x


def unnamed(out):
    gw.workspace(gw.f32, 4)[2] = gw.thread_idx.x


@pytest.mark.parametrize(
    ("function", "element"),
    [
        (unpacked, "`second[3]`."),
        (transposed, "`turned[5, 1]` (shared memory)."),
        (part_of_a_named_array, "`upper[1]`, which is `both[9]` (shared memory)."),
        (part_of_an_argument, "`odd[2]`, which is `out[5]`."),
        (unnamed, "element [2] of the workspace from line"),
    ],
)
def test_a_race_names_the_view(function, element):
    with pytest.raises(gw.RaceError, match=re.escape(f"race on {element}")):
        gw.kernel(function)[1, 2, gw.DeviceContext("check")](np.zeros(8, np.float32))
