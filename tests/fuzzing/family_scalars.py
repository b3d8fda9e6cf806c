"""Kernels of numbers, control flow and collectives, against CPython."""

from comparing import compare
from generator import write_program

__all__ = ["compare", "write_program"]
