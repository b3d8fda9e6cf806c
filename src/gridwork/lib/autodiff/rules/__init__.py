"""The gradient of each operation."""
