"""Writes each thread's share of the planned tile operations. `regions.py` is the way in."""
