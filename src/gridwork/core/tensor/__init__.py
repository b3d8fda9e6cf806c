"""The tensor type, and the interface to whatever holds its elements."""
