"""Recorded devices, link presets and typical grids: the data, and its loaders."""
