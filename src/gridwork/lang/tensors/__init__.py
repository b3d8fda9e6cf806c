"""Tensors in a kernel."""
