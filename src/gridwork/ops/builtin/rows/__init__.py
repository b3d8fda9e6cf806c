"""The row engine: reductions along rows, with the elementwise steps before and after them.

An eager `sum` or `softmax`, and a graph's fused rows, are each a `Program`. `planner.py` launches it with one of the
kernels in `kernels.py`, as `partition.py` shares the rows out among `teams.py`'s teams of threads.
"""
