"""Aggregation algorithms, one a file."""
