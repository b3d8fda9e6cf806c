"""Runs a program of the `scopes` family in NumPy: all threads in step, with a mask for those that are running."""

import ast
import collections
import functools
import itertools
import math
from types import SimpleNamespace

import numpy as np

SIDE = 10  # Of each scope's own matrix.


class Oracle:
    """`arguments` end up as the kernel should leave them, unless it is an error.

    It may be one if `has_parted`, since some call was made without all of its threads. It must be if `must_fail`.
    """

    def __init__(self, source, module, arguments):
        (blocks, shape), self.arguments = module["LAUNCH"], arguments
        self.has_parted = self.may_deadlock = False
        self.must_fail = ""
        size, (width, height, *_) = math.prod(shape), (*shape, 1)
        self.g = g = np.arange(blocks * size)
        self.t, self.block, self.size = g % size, g // size, size
        self.running, self.alive = np.ones(len(g), bool), np.ones(len(g), bool)
        self.owes = np.zeros(len(g), bool)  # Those that have gone round a call, and so may do nothing more.
        self.tallies = collections.defaultdict(lambda: np.zeros(len(g), int))
        self.names = {**module, **arguments, "t": self.t, "g": g, "v": arguments["pairs"][:, 0], "u": None}
        self.names["gw"] = SimpleNamespace(
            warp=self.lanes(32),
            block=_Scope(self, self.block, self.block),
            grid=_Scope(self, 0 * g, self.block, is_loose=True),
            thread_idx=SimpleNamespace(y=self.t // width % height),
            block_idx=SimpleNamespace(x=self.block),
            block_dim=SimpleNamespace(x=width),
            global_idx=SimpleNamespace(x=self.block * width + self.t % width),
            array=np.column_stack,
            i64=np.int64,
        )
        kernel = ast.parse(source).body[-1]
        self.slab = self.evaluate(kernel.body[0].value.elts[2].slice)
        self.loops = []
        self.run(kernel.body[2:])
        if isinstance(kernel.body[-1], ast.AugAssign) and (self.owes & self.running).any():
            self.fail(kernel.body[-1].lineno)
        for (line, scope), counts in self.tallies.items():
            if any(len(set(counts[members])) > 1 for members in scope.groups):
                self.fail(line)

    def lanes(self, count):
        index = self.block * -(-self.size // count) + self.t // count
        return _Scope(self, index, index)

    def fail(self, line):
        self.has_parted, self.must_fail = True, self.must_fail or f"the threads part by line {line}"

    def evaluate(self, node, **names):
        return eval(compile(ast.Expression(node), "", "eval"), self.names | names)

    def run(self, statements):
        for statement in statements:
            if self.running.any():
                self.line = statement.lineno
                getattr(self, f"on_{type(statement).__name__}")(statement)

    def on_Pass(self, node):
        pass

    def on_Assign(self, node):
        if "mine" in ast.unparse(node):
            value = (self.names["v"] + self.arguments["slabs"][self.slab, self.t % 7, 3].astype(int)) % 101
        else:
            value = self.evaluate(node.value)
        name = node.targets[0].id
        self.names[name] = value if name == "u" else np.where(self.running, value, self.names[name])

    def on_AugAssign(self, node):
        self.arguments["out"] += self.running * self.names["v"]

    def on_Expr(self, node):
        call = node.value
        scope = self.evaluate(call.func.value)
        if call.func.attr == "sync":
            scope.arrive(is_sync=True)
            return
        for members in scope.arrive(needs_all=True):
            mine = self.arguments["slabs"][self.slab[members[0]]]
            views = [self.evaluate(argument, mine=mine) for argument in call.args]
            _MOVES[call.func.attr](*views, **{word.arg: self.evaluate(word.value) for word in call.keywords})

    def on_If(self, node):
        entered, taken = self.running, self.evaluate(node.test) & self.running
        self.running = taken
        self.run(node.body)
        after, self.running = self.running, entered & ~taken
        self.run(node.orelse)
        self.running = self.running | after

    def on_Return(self, node):
        self.alive, self.running = self.alive & ~self.running, self.running & False

    def on_Break(self, node):
        self.loops[-1].left |= self.running
        self.running = self.running & False

    def on_Continue(self, node):
        self.running = self.running & False

    def on_For(self, node):
        if isinstance(node.iter.func, ast.Attribute):
            self.evaluate(node.iter.func.value).share(self.evaluate(node.iter.args[1]))
            return
        entered, turns = self.running, self.evaluate(node.iter.args[0])
        self.loops.append(loop := SimpleNamespace(left=entered & False))
        for turn in range(2):
            self.running = entered & self.alive & ~loop.left & (turn < turns)
            self.run(node.body)
        self.loops.pop()
        self.running = entered & self.alive


def _copy(dst, src, fill=None):
    src = src.copy()
    dst[...] = fill or 0
    dst[: len(src), : src.shape[1]] = src


def _matmul(a, b, out, beta, epilogue):
    out[...] = epilogue(a @ b + beta * out, np.arange(len(out))[:, None], None)


_MOVES = {"copy": _copy, "matmul": _matmul, "fill": np.ndarray.fill}


class _Scope:
    """`index` numbers each scope, and `unit` the group that must be at one call, which is less if `is_loose`."""

    def __init__(self, oracle, index, unit, members=True, is_loose=False):
        self.oracle, self.index, self.unit, self.is_loose = oracle, index, unit, is_loose
        self.groups = [np.flatnonzero((index == number) & members) for number in np.unique(index)]
        self.rank, self.size = np.full(len(index), -1), np.zeros(len(index), int)
        for group in self.groups:
            self.rank[group], self.size[group] = range(len(group)), len(group)

    def split(self, count):
        return self.oracle.lanes(count)

    @functools.cache  # noqa: B019
    def warps(self, start, stop):
        warp, is_member = self.oracle.lanes(32).index, np.isin(self.oracle.t // 32, range(start, stop))
        return _Scope(self.oracle, self.index, warp, is_member, is_loose=True)

    @functools.cache  # noqa: B019
    def blocks(self, start, stop):
        return _Scope(self.oracle, self.index, self.unit, np.isin(self.unit, range(start, stop)), is_loose=True)

    def arrive(self, is_sync=False, needs_all=False):
        """The threads of each scope that make this call."""
        oracle, present = self.oracle, []
        for group in (group for group in self.groups if oracle.running[group].any()):
            here, missing = group[oracle.running[group]], group[oracle.alive[group] & ~oracle.running[group]]
            present.append(here)
            oracle.has_parted |= bool(missing.size)
            oracle.may_deadlock |= bool(missing.size) and self.is_loose
            # Whole warps may come to a plain barrier in different turns.
            units = oracle.lanes(32).index if is_sync and len(set(self.unit[group[:33]])) == 1 else self.unit
            oracle.owes[missing[np.isin(units[missing], units[here])]] = True
            if needs_all and len(here) < len(group):
                oracle.fail(oracle.line)
        return present

    def share(self, stop):
        oracle = self.oracle
        if self.is_loose:
            oracle.tallies[oracle.line, self] += oracle.running
            oracle.has_parted |= any(len(set(oracle.running[group])) > 1 for group in self.groups)
        else:
            self.arrive(needs_all=True)
        for group in (group for group in self.groups if oracle.running[group[0]]):
            oracle.arguments["hits"][self.index[group[0]], :stop] += np.arange(stop, dtype=np.int32)

    def _each(self, value, function):
        """`function(rows, ranks)` for each scope, whose threads' numbers are the rows."""
        is_pair = isinstance(value, tuple) or np.ndim(value) == 2
        rows = np.column_stack(value) if isinstance(value, tuple) else np.reshape(value, (len(self.rank), -1))
        results = np.zeros(rows.shape, np.int64)
        for here in self.arrive():
            results[here] = function(rows[here], self.rank[here])
        return results.T if is_pair else results[:, 0]

    def sum(self, value):
        return self._each(value, lambda rows, _: rows.sum(0))

    def min(self, value):
        return self._each(value, lambda rows, _: rows.min(0))

    def max(self, value):
        return self._each(value, lambda rows, _: rows.max(0))

    def any(self, value):
        return self._each(value, lambda rows, _: rows.any(0))

    def scan(self, value, initial=None):
        return self._each(value, lambda rows, _: rows.cumsum(0) + (0 if initial is None else initial - rows))

    def reduce(self, value, op):
        return self._each(value, lambda rows, _: list(itertools.accumulate(rows, op))[-1])

    def ballot(self, flag):
        return self._each(flag, lambda rows, ranks: (rows[:, 0] << ranks).sum())

    def _read(self, value, source):
        def read(rows, ranks):
            places = {rank: place for place, rank in enumerate(ranks)}
            return rows[[places.get(source(rank), place) for place, rank in enumerate(ranks)]]

        return self._each(value, read)

    def broadcast(self, value):
        return self._read(value, lambda rank: 0)

    def shuffle_xor(self, value, mask):
        return self._read(value, lambda rank: rank ^ mask)

    def shuffle_down(self, value, delta):
        return self._read(value, lambda rank: rank + delta)
