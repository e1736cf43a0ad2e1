"""The coordinator: rounds, selection, aggregation and the run's record."""
