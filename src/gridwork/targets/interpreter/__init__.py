"""The `check` device's target: runs unoptimised IR on NumPy arrays of lanes, and watches every access."""

from __future__ import annotations

import functools

from gridwork.core.plan import Binary
from gridwork.core.target import Options, Target
from gridwork.ir import printer
from gridwork.ir.nodes import Function
from gridwork.targets import cuda


def describe(arch: str | None) -> Target:
    """The checker's target. With a GPU's architecture, kernels are told that they are compiled for that GPU."""
    if arch in (None, "generic"):
        return Target("check", "generic", interpreted=True)
    return Target("check", cuda.describe(arch).arch, interpreted=True, poses_as="cuda")


def generate(function: Function, target: Target, options: Options) -> Binary:
    from gridwork.targets.interpreter import cfg, launch  # Most programs never need them.

    return Binary(b"", interpret=functools.partial(launch.run, cfg.ControlFlowGraph(function)))


def listing(function: Function, target: Target, options: Options, binary: Binary) -> str:
    return printer.render(function)
