"""A device's settings: the join file, and what it resolves to."""
