"""Run-time control flow, and the types of the values that it carries. Nothing here knows syntax."""
