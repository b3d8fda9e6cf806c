"""Arithmetic, comparisons and casts."""
