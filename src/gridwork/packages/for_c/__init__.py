"""A package for C programs: a header that launches its kernels, and an object file with their CPU code."""
