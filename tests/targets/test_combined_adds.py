"""The PTX that combines a warp's atomic adds, run by a model of its few instructions."""

import collections
import re

import numpy as np
import pytest

import gridwork as gw
from gridwork.ir.nodes import Op
from gridwork.targets.cuda.combined_adds import text_for

PLAIN = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "and": lambda a, b: a & b,
    "shr": lambda a, b: a >> b,
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "mad": lambda a, b, c: a * b + c,
    "popc": int.bit_count,
    "brev": lambda a: int(f"{a:032b}"[::-1], 2),
    "clz": lambda a: 32 - a.bit_length(),
    "setp.eq": lambda a, b: a == b,
    "setp.ne": lambda a, b: a != b,
}


def run(text, addresses, addends):
    """Both are by running lane. Give each lane's result, the memory, and how many atomics were made."""
    lanes = {
        lane: {"$1": at, "$2": addends[lane], "%lanemask_lt": (1 << lane) - 1, "%lanemask_gt": 2**32 - (2 << lane)}
        for lane, at in addresses.items()
    }
    lines = [line.strip() for line in text.strip("{}").replace(":", ":;").split(";")]
    memory, count, place = collections.Counter(), 0, 0

    def read(lane, name):
        return not lanes[lane][name[1:]] if name[0] == "!" else int(name) if name.isdigit() else lanes[lane][name]

    def bits(test):
        return sum(1 << lane for lane in lanes if test(lane))

    while line := lines[place]:
        place += 1
        words = re.findall(r"[^\s,\[\]]+", line)
        guard = words.pop(0)[1:] if line[0] == "@" else "1"
        (name, *operands), running = words, [lane for lane in lanes if read(lane, guard)]
        results = {}
        if name == "bra" and running:
            assert len(running) == len(lanes)
            place = lines.index(f"{operands[0]}:")
        for lane in running if operands and name not in (".reg", "bra") else ():
            inputs = [read(lane, operand) for operand in operands[not name.startswith("red") :]]
            if name.startswith(("atom", "red")):
                results[lane] = memory[inputs[0]] if name.startswith("atom") else lanes[lane]["$1"]
                memory[inputs[0]], count = memory[inputs[0]] + inputs[1], count + 1
            elif name.startswith("activemask"):
                results[lane] = bits(lambda other: True)
            elif name.startswith("match.any"):
                results[lane] = bits(lambda other: read(other, operands[1]) == inputs[0])
            elif name.startswith("vote"):
                results[lane] = bits(lambda other: read(other, operands[1]))
            elif name.startswith("shfl"):
                results[lane] = read(inputs[1] % 32, operands[1]) if inputs[1] % 32 in lanes else np.nan
            else:
                results[lane] = next(rule for stem, rule in PLAIN.items() if name.startswith(stem))(*inputs)
        for lane, result in results.items():
            lanes[lane][operands[0]] = result
    return {lane: registers["$0"] for lane, registers in lanes.items()}, memory, count


@pytest.mark.parametrize("dtype", [gw.i32, gw.f32])
def test_any_running_lanes_with_any_addresses(dtype):
    text, random = text_for(Op("atomic", types=[dtype]), "relaxed.gpu.global"), np.random.default_rng(0)
    for running, distinct in [(32, 1), (1, 1), (32, 32), *random.integers(1, [32, 4], (12, 2)).tolist()]:
        addresses = {lane: int(random.integers(distinct)) for lane in sorted(random.permutation(32)[:running].tolist())}
        addends = {lane: 2**lane if dtype.is_float else 3 for lane in addresses}
        olds, memory, count = run(text, addresses, addends)
        expected = collections.Counter()
        for lane, at in addresses.items():
            assert dtype.is_float or olds[lane] == expected[at]
            expected[at] += addends[lane]
        assert memory == expected and count == len(expected)
