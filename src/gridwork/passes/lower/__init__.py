"""Rewrites that every kernel needs before a target can take it."""
