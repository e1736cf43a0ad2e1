"""Reads data sets from files, folders and functions."""
