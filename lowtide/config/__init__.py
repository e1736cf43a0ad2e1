"""Reads an experiment from its file and from `--set`, and fills in its defaults."""
