"""Reads time series from CSV files as providers and spreadsheets write them."""
