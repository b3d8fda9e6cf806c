"""The evaluator of Python's syntax. Its modules call one another, as the syntax nests."""
