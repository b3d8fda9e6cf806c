"""Eleven small kernels and 24 whole programs, written plainly, in gridwork and in its peers."""
