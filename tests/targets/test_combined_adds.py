"""A warp's atomic adds to one address. The PTX for counters is run by a model of its few instructions."""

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
    "mul": lambda a, b: a * b,
    "mad": lambda a, b, c: a * b + c,
    "popc": int.bit_count,
    "brev": lambda a: int(f"{a:032b}"[::-1], 2),
    "clz": lambda a: 32 - a.bit_length(),
    "setp.eq": lambda a, b: a == b,
}


def run(text, addresses, addends):
    """Both are by running lane. Give each lane's result, the memory, and how many atomics were made."""
    lanes = {lane: {"$1": at, "$2": addends[lane], "%lanemask_lt": (1 << lane) - 1} for lane, at in addresses.items()}
    lines = [line.strip() for line in text.strip("{}").split(";")]
    memory, count, place = collections.Counter(), 0, 0

    def read(lane, name):
        return int(name) if name.isdigit() else lanes[lane][name]

    def bits(test):
        return sum(1 << lane for lane in lanes if test(lane))

    while line := lines[place]:
        place += 1
        words = re.findall(r"[^\s,\[\]]+", line)
        guard = words.pop(0)[1:] if line[0] == "@" else "1"
        (name, *operands), running = words, [lane for lane in lanes if read(lane, guard)]
        results = {}
        for lane in running if operands and name != ".reg" else ():
            inputs = [read(lane, operand) for operand in operands[1:]]
            if name.startswith("atom"):
                results[lane] = memory[inputs[0]]
                memory[inputs[0]], count = memory[inputs[0]] + inputs[1], count + 1
            elif name.startswith("activemask"):
                results[lane] = bits(lambda other: True)
            elif name.startswith("match.any"):
                results[lane] = bits(lambda other: read(other, operands[1]) == inputs[0])
            elif name.startswith("shfl"):
                results[lane] = read(inputs[1] % 32, operands[1]) if inputs[1] % 32 in lanes else np.nan
            else:
                results[lane] = next(rule for stem, rule in PLAIN.items() if name.startswith(stem))(*inputs)
        for lane, result in results.items():
            lanes[lane][operands[0]] = result
    return {lane: registers["$0"] for lane, registers in lanes.items()}, memory, count


def test_any_running_lanes_with_any_addresses():
    text, random = text_for(Op("atomic", types=[gw.i32]), "relaxed.gpu.global"), np.random.default_rng(0)
    for running, distinct in [(32, 1), (1, 1), (32, 32), *random.integers(1, [32, 4], (12, 2)).tolist()]:
        addresses = {lane: int(random.integers(distinct)) for lane in sorted(random.permutation(32)[:running].tolist())}
        addends = dict.fromkeys(addresses, 3)
        olds, memory, count = run(text, addresses, addends)
        expected = collections.Counter()
        for lane, at in addresses.items():
            assert olds[lane] == expected[at]
            expected[at] += addends[lane]
        assert memory == expected and count == len(expected)


@pytest.mark.parametrize(("dtype", "width"), [(gw.f32, 1), (gw.f32, 4), (gw.f32, 9), (gw.f64, 3)])
@pytest.mark.parametrize("is_shared", [False, True])
def test_floats_in_runs_of_lanes(ctx, dtype, width, is_shared):
    @gw.kernel
    def scatter(rows, values: gw.Tensor[dtype, gw.DYNAMIC, width], totals: gw.Tensor[dtype, 40, width]):
        i, into = gw.global_idx.x, gw.shared(dtype, (40, width)) if is_shared else totals
        if is_shared:
            gw.block.fill(into, 0)
        if rows[i] >= 0:
            row = rows[i]
            for field in gw.unroll(reversed(range(width))):
                gw.atomic.add(into, (row, field), values[i, field])
        gw.barrier()
        for at in gw.block.range((40 * is_shared, width)):
            gw.atomic.add(totals, at, into[at])

    random = np.random.default_rng(0)
    runs = [np.full(32, 7), np.arange(32), *(np.arange(at, at + 32) // n for at in (0, 3) for n in (2, 5, 16))]
    runs += [
        random.integers(2, size=32),
        *(np.where(random.random(32) < x, -1, row) for row in runs for x in (0.2, 0.9)),
    ]
    rows, totals, expected = np.concatenate(runs), *np.zeros((2, 40, width), dtype.dtype)
    values = random.integers(-999, 999, (len(rows), width)).astype(dtype.dtype)
    scatter[len(runs), 32](rows, values, totals)
    np.add.at(expected, rows[rows >= 0], values[rows >= 0])
    assert totals.tolist() == expected.tolist()
