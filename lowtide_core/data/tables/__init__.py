"""Tables as data sets: CSV and JSON-lines files, and data frames."""
