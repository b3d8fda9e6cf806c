"""Reverse-mode differentiation of the frontend's IR. `derivation.py` lists the steps."""
