"""Trials that check and time rival functions, and then undo them: for `gw.autotune` and `gridwork ops tune`."""
