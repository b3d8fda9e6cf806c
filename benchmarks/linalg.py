"""Times `np.linalg` on small matrices in a kernel, one for each thread, beside NumPy on the whole stack.

python benchmarks/linalg.py [--sides 3 6] [--save MACHINE]
"""

import argparse
import time

import numpy as np
import stored

import gridwork as gw

COUNT, ROUNDS = 1 << 14, 5
FUNCTIONS = {
    "svd": np.linalg.svd,
    "eigh": np.linalg.eigh,
    "qr": np.linalg.qr,
    "inv": lambda a: (np.linalg.inv(a),),
    "det": lambda a: (np.linalg.det(a),),
}
METHOD = (
    f"{COUNT:,} random `f32` matrices, with bounds checks on and every factor stored. Each time is the process's CPU "
    f"time for one matrix, over all its threads, and the least of {ROUNDS} interleaved rounds."
)


@gw.kernel
def each(function, matrices, outputs):
    for i in gw.grid.range(len(matrices)):
        for out, result in zip(outputs, function(matrices[i]), strict=True):
            out[i] = result


def nanoseconds(work) -> float:
    start = time.process_time()
    work()
    return (time.process_time() - start) / COUNT * 1e9


def measure(name: str, side: int) -> list[str]:
    function, matrices = FUNCTIONS[name], np.random.default_rng(0).normal(size=(COUNT, side, side)).astype(np.float32)
    wanted = function(matrices)
    outputs = tuple(np.zeros_like(part) for part in wanted)
    sides = lambda: each[COUNT // 256, 256](function, matrices, outputs), lambda: function(matrices)
    sides[0]()
    for got, part in zip(outputs, wanted, strict=True):  # A vector's sign is free, and some matrices are near singular.
        assert np.isclose(abs(got), abs(part), rtol=1e-3, atol=1e-3).mean() > 0.999
    ours, theirs = np.min([list(map(nanoseconds, sides)) for _ in range(ROUNDS)], axis=0)
    return [f"`{name}`", str(side), f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[3, 6])
    parser.add_argument("--save", metavar="MACHINE", help="store the table under this machine's name")
    options = parser.parse_args()
    table = [["Function", "Side", "gridwork, ns", "NumPy, ns", "Times NumPy's speed"]]
    with gw.DeviceContext("cpu"):
        table += [measure(name, side) for side in options.sides for name in FUNCTIONS]
    print(*("".join(cell.rjust(20) for cell in row) for row in table), sep="\n")
    if options.save:
        title, command = "Small matrices in a kernel", "python benchmarks/linalg.py"
        stored.save("linalg", stored.Result(title, options.save, METHOD, table, command))


if __name__ == "__main__":
    main()
