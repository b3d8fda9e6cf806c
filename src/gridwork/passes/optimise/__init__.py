"""Rewrites that only add speed."""
