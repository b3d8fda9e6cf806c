"""Starts compiled kernels: in Python, which explains errors, or natively."""
