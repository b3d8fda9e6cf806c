"""What a kernel calls. Each call checks its arguments, and becomes operations on whole tiles."""
