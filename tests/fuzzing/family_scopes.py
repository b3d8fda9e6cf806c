"""Scopes: collectives, shared ranges, copies and products, under branches and returns."""

import math
import traceback

import numpy as np
from comparing import Verdict, context_for, load
from oracle_scopes import SIDE, Oracle

import gridwork as gw

_BLOCKS = ((32,), (64,), (96,), (40,), (70,), (7,), (32, 2), (16, 3), (8, 4, 2), (128,))
_LANES, _WARPS, _PART_OF_GRID = "gw.warp.split({})", "gw.block.warps({}, {})", "gw.grid.blocks({}, {})"
# For each width of group, numbers on which its threads agree, at least in a block of whole warps.
_ALIKE = {
    "grid": ("n", "p[0]", "p[1]"),
    "block": ("gw.block.index", "p[gw.block_idx.x]", "gw.global_idx.x // gw.block_dim.x", "runs[g - t]"),
    "warp": ("t // 32", "gw.global_idx.x >> 5", "gw.thread_idx.y", "p[gw.warp.index % 8]", "runs[g - t % 32]"),
    "lanes": ("t // 8", "t % 32 // 16", "runs[g - t % 8]"),
    "thread": ("t", "g", "t % 32", "v", "runs[g]"),
}
_WIDTHS = tuple(_ALIKE)


class _Writer:
    def __init__(self, choices):
        self.choices = choices
        self.grid, self.block = choices.between(1, 3), choices.pick(*_BLOCKS)
        self.scopes = [self._scope() for _ in range(choices.between(1, 2))]
        self.budget, self.has_product = choices.between(2, 5), False

    def _scope(self):
        """Its text, and the width of the group that should make its calls together."""
        choices, warps = self.choices, -(-math.prod(self.block) // 32)
        kind = choices.weighted({"block": 6, "warp": 5, "lanes": 3, "grid": 2, "warps": 2, "blocks": 1})
        if kind == "lanes":
            return _LANES.format(choices.pick(8, 4, 2)), "lanes"
        if kind in ("warps", "blocks"):
            start = choices.below(count := warps if kind == "warps" else self.grid)
            text = (_WARPS if kind == "warps" else _PART_OF_GRID).format(start, choices.between(start + 1, count))
            return text, "block" if kind == "warps" else "grid"
        return f"gw.{kind}", kind

    def number(self):
        """Usually one on which the threads of every scope in the program agree."""
        widest = min(_WIDTHS.index(width) for _, width in self.scopes)
        width = _WIDTHS[self.choices.below(len(_WIDTHS) if self.choices.one_in(4) else widest + 1)]
        return self.choices.pick(*_ALIKE[width])

    def condition(self):
        choices = self.choices
        form = choices.pick("({}) % 2 == 0", "({}) % 3 != 1", "({}) < 2", "({}) >= 32", "({}) > n")
        return form.format(self.number())

    def block_of(self, depth, in_loop):
        lines = []
        for _ in range(self.choices.between(1, 3)):
            lines += self.choices.or_simply(self.statement(depth, in_loop), [])
        return [f"    {line}" for line in lines or ["pass"]]

    def statement(self, depth, in_loop):
        choices, may_nest, may_call = self.choices, depth < 3 and self.budget > 0, self.budget > 0
        weights = {"own": 1, "jump": 1, "branch": 4 * may_nest, "loop": 2 * may_nest}
        kind = choices.weighted(weights | {"collective": 6 * may_call, "range": 2 * may_call, "move": 3 * may_call})
        if kind == "own":
            return [choices.pick("v = (v * 3 + t) % 101", "out[g] += v")]
        if kind == "jump":
            return [f"if {self.condition()}:", "    " + choices.pick("return", *["break", "continue"] * in_loop)]
        if kind == "branch":
            lines = [f"if {self.condition()}:", *self.block_of(depth + 1, in_loop)]
            return [*lines, "else:", *self.block_of(depth + 1, in_loop)] if choices.one_in(2) else lines
        if kind == "loop":
            return [f"for _ in range(({self.number()}) % 3):", *self.block_of(depth + 1, True)]
        self.budget -= 1
        return getattr(self, kind)()

    def collective(self):
        choices = self.choices
        scope, width = choices.pick(*self.scopes)
        calls = [
            "sum({})",
            "min({})",
            "max({})",
            "scan({})",
            "scan({}, initial=3)",
            "broadcast({})",
            "any({})",
            "sync()",
        ]
        calls += ["shuffle_xor({}, 1)", "shuffle_down({}, 3)", "ballot(v % 2)"] * (width in ("warp", "lanes"))
        value = choices.or_simply(choices.pick("v", "v", "(v, t)", "gw.array([v, g])", "pairs[g]"), "v")
        call = choices.pick(*calls, "reduce((v, t), compose)").format(value)
        result = "u[0] * 3 + u[1]" if "compose" in call or (value != "v" and value in call) else "gw.i64(u)"
        lines = [f"{scope}.sync()"] if call == "sync()" else [f"u = {scope}.{call}", f"v = (v + {result}) % 101"]
        is_part = scope.startswith(("gw.block.", "gw.grid."))
        return [f"if member({scope}):", *(f"    {line}" for line in lines)] if is_part else lines

    def range(self):
        scope, stop = self.scopes[0][0], self.choices.pick("5", "n * 9", "p[2] * 20", "150")
        return [f"{scope}.sync()"] * self.choices.one_in(3) + [
            f"for i in {scope}.range(1, {stop}):",
            f"    gw.atomic.add(hits, ({scope}.index, i), i)",
        ]

    def view(self, rows, cols):
        def span(extent):
            start = self.choices.pick("0", "1", "2", "5", "n % 4", "p[3] % 4")
            return f"{start}:{start} + {extent}"

        is_turned = self.choices.one_in(4)
        rows, cols = (cols, rows) if is_turned else (rows, cols)
        return f"mine[{span(rows)}, {span(cols)}]" + ".T" * is_turned + "[::-1]" * self.choices.one_in(6)

    def move(self):
        choices, scope = self.choices, self.scopes[0][0]
        m, n, k = (choices.pick("3", "1", "5", "n % 5", "p[4] % 5") for _ in range(3))

        def operand(rows, cols):
            view = self.view(rows, cols)
            return choices.or_simply(choices.pick(view, view, f"({view} + 1) % 7"), view)

        kind = choices.pick("fill", "copy", "copy", "padded", *["matmul"] * 2 * (not self.has_product))
        self.has_product |= kind == "matmul"
        call = {
            "fill": f"fill({self.view(m, n)}, 4)",
            "copy": f"copy({self.view(m, n)}, {operand(m, n)})",
            "padded": f"copy({self.view('5', '5')}, {operand(m, n)}, fill=6)",
            "matmul": f"matmul({operand(m, k)}, {operand(k, n)}, {self.view(m, n)}, "
            f"beta={choices.below(2)}, epilogue=wrap)",
        }[kind]
        return [f"{scope}.{call}", f"if member({scope}):", "    v = (v + gw.i64(mine[t % 7, 3])) % 101"]

    def source(self):
        body = self.block_of(0, False) + self.block_of(0, False)
        ending = [] if self.choices.one_in(4) else ["    out[g] += v"]
        return "\n".join([
            "import gridwork as gw",
            f"LAUNCH, DTYPE = {(self.grid, self.block)}, {self.choices.pick('float32', 'int32', 'float16')!r}",
            "def compose(a, b): return a[0] * b[0] % 101, (a[1] * b[0] + b[1]) % 101",
            "def wrap(value, row, col): return (value + row) % 5",
            "def member(scope): return (scope.rank >= 0) & (scope.rank < scope.size)",
            f"@gw.kernel(checked={self.choices.one_in(2)})",
            "def kernel(out, hits, slabs, pairs, runs, p, n):",
            f"    t, g, mine = gw.block.rank, gw.grid.rank, slabs[{self.scopes[0][0]}.index]",
            "    v = pairs[g, 0]",
            *body,
            *ending,
            "",
        ])  # fmt: skip


def write_program(choices):
    return _Writer(choices).source()


def _arguments(module, seed):
    """With a larger seed, fewer neighbours share a number in `runs`."""
    random, threads = np.random.default_rng(seed), module["LAUNCH"][0] * math.prod(module["LAUNCH"][1])
    run, scopes = (threads, 32, 1)[seed], threads // 2 + 8
    return {
        "out": np.zeros(threads, np.int64),
        "hits": np.zeros((scopes, 150), np.int32),
        "slabs": random.integers(0, 7, (scopes, SIDE, SIDE)).astype(module["DTYPE"]),
        "pairs": random.integers(0, 101, (threads, 2)),
        "runs": random.integers(0, 4, threads).repeat(run)[:threads].copy(),
        "p": random.integers(0, 7, 8),
        "n": int(random.integers(1, 9)),
    }


def _run(module, device, seed, oracle):
    """The verdict on one launch."""
    arguments = _arguments(module, seed)
    try:
        module["kernel"][(*module["LAUNCH"], context_for(device))](**arguments)
    except gw.Error as error:
        if "waits at grid scope" in error.message or "may have taken the `return`" in error.message:
            return Verdict("unspecified")
        is_expected = isinstance(error, gw.BarrierError) or "would be skipped" in error.message
        if is_expected and oracle.has_parted:
            return Verdict("faulted")
        return Verdict(f"{type(error).__name__} on {device}", f"Launch {seed}: {error}")
    if oracle.must_fail:
        return Verdict(f"no error on {device}", f"Launch {seed}: {oracle.must_fail}")
    for name in ("out", "hits", "slabs"):
        if (wrong := np.argwhere(arguments[name] != oracle.arguments[name])).size:
            place = tuple(wrong[0].tolist())
            details = f"Launch {seed}: {name}{place} is {arguments[name][place]}, not {oracle.arguments[name][place]}"
            return Verdict(f"differs on {device}", details)
    return Verdict("agreed")


def compare(source, devices):
    kinds = set()
    try:
        module = vars(load(source))
        for seed in range(3):
            oracle = Oracle(source, module, _arguments(module, seed))
            for device in devices:
                if device.startswith("opencl") and oracle.may_deadlock:  # Which takes it tens of seconds to report.
                    continue
                if (verdict := _run(module, device, seed, oracle)).is_failure:
                    return verdict
                kinds.add(verdict.kind)
    except Exception:
        return Verdict("exception", traceback.format_exc())
    return Verdict(next((kind for kind in ("faulted", "agreed") if kind in kinds), "unspecified"))
