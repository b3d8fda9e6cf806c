"""Eleven small kernels and whole programs, written plainly, in gridwork and in its peers."""
