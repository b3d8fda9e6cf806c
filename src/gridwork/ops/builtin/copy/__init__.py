"""Allocating, filling and copying."""
