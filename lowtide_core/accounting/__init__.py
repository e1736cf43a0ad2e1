"""Energy and carbon: the ledger row, and how work and traffic are priced."""
