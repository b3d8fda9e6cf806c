"""Each example and benchmark that has barriers: as it is, and without each of them in turn."""

import ast
import runpy
from dataclasses import dataclass
from pathlib import Path

import gridwork as gw

from .cases import CASES

_SUITE = Path(__file__).with_name("kernels.py")
_EXAMPLES = Path(__file__).parents[2] / "examples"


@dataclass(frozen=True)
class Mutant:
    path: Path
    kernel: str | None  # The suite's kernel, or None for a whole example.
    barrier: ast.stmt | None  # The one that is taken out.

    @property
    def name(self):
        program = self.kernel or f"examples/{self.path.name}"
        return f"{program} without line {self.barrier.lineno}" if self.barrier else program

    def run(self, folder):
        """On the default device. The changed source is written to `folder`."""
        lines = self.path.read_text(encoding="utf-8").splitlines()
        if self.barrier:
            lines[self.barrier.lineno - 1] = " " * self.barrier.col_offset + "pass"
        copy = Path(folder, self.path.name)
        copy.write_text("\n".join(lines) + "\n", encoding="utf-8")
        names = runpy.run_path(str(copy), run_name="__main__")
        if self.kernel:
            case = CASES[self.kernel]("tiny")
            (launch,) = case.launches
            gw.kernel(names[self.kernel])[launch.grid, launch.block, gw.DeviceContext()](*launch.arguments)
            case.verify(*case.outputs)


def _is_barrier(node):
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    return is_call and getattr(node.value.func, "attr", None) in ("barrier", "sync")


def _parse(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def mutants():
    programs = [(_SUITE, node.name, node) for node in _parse(_SUITE).body if getattr(node, "name", None) in CASES]
    programs += [(path, None, _parse(path)) for path in sorted(_EXAMPLES.glob("*.py"))]
    found = []
    for path, kernel, tree in programs:
        if barriers := sorted(filter(_is_barrier, ast.walk(tree)), key=lambda node: node.lineno):
            found += [Mutant(path, kernel, barrier) for barrier in [None, *barriers]]
    return found
