"""Launching with no Python in the way.

`library.py` loads what every launch needs: `arrays.py` reads arguments, `start.py` starts a kernel, and `keys.py` and
`replay.py` find and run an op's plan. Those are in the Python that `words.py` compiles. `launcher.py` makes the code
that is particular to one of the user's kernels. None of it explains anything: what it does not expect goes to Python.
"""
