"""Glue for other tools. Each module imports its tool, so gridwork itself imports none of them."""
