"""From IR to code. `backends.py` lists the targets, and says what each must have."""

from gridwork.targets.backends import backend, parse_target

__all__ = ["backend", "parse_target"]
