"""The global model, and the updates that are merged into it."""
