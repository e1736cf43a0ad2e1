"""The round loop, and how it selects devices and dispatches their tasks."""
