"""Where one task can run, and whether a group of operations may commit."""
