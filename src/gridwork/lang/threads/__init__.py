"""Threads' indices, atomics and synchronisation."""
