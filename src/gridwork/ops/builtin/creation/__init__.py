"""New arrays, and questions about element types."""
