"""A power grid's carbon intensity over time, from constants, files and live services."""
