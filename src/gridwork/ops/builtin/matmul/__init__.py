"""`matmul` on the host."""
