"""What a call can reach and do, found without running it. `walk.py` finds it, and `guards.py` checks it again."""
