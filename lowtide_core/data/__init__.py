"""Data sets, and how they are partitioned among devices."""
