"""How models and updates are encoded for the wire."""
