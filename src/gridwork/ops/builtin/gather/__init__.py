"""Reading and writing the elements that arrays of indices name."""
