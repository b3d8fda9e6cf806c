"""`gw.atomic`: each operation takes a tensor and an index, and returns the element's old value."""

from gridwork.lang.threads.atomics import add, and_, compare_exchange, exchange, load, max, min, or_, store, sub, xor

__all__ = ["add", "and_", "compare_exchange", "exchange", "load", "max", "min", "or_", "store", "sub", "xor"]
