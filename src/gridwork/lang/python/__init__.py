"""Python's operators, built-ins and containers."""
