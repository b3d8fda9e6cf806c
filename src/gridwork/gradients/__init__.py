"""Gradients on the host: `tape.py` records a function's steps as they run, and then reverses them."""
