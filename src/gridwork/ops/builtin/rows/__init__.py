"""Reductions along rows, with the elementwise steps before and after them."""
