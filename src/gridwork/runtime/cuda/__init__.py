"""NVIDIA's GPUs, through the driver's own interface."""
