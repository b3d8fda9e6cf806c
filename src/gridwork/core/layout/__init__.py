"""Layouts: their algebra, their views, and numbers that may be known only at run time."""
