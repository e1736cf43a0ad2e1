"""The experiment: its settings, and what they resolve to."""
