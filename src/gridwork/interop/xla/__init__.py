"""Launching from inside a program that XLA has compiled.

`calls.py` keeps what each of its custom calls is to do. `handler.py` is the native function that XLA calls, on the CPU
and on a GPU alike, with the structs of `ffi.py`.
"""
