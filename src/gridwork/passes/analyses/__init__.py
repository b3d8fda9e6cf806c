"""What can be known of the IR without changing it."""
