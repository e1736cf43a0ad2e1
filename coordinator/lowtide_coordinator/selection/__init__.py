"""Selection strategies, one a file. Each provides `STRATEGY`, a subclass of Strategy."""
