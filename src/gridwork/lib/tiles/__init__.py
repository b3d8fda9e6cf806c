"""Tiles: arrays that the threads of a scope hold together.

`build/` makes each call one IR operation on whole tiles. When the frontend ends, `lowering.py` has `plan/` choose
instructions, layouts, buffers and a schedule, and `emit/` write each thread's code. So no pass or target sees a tile.
"""
