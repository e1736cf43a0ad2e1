"""Runs an experiment into its folder, with the driver that suits it."""
