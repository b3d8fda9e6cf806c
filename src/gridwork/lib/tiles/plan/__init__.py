"""Decides how a kernel's tile operations are done. `planner.py` has the steps in order."""
