"""A run's folder: its SQLite record, and the files exported from that."""
