"""A device's energy: its estimates, its measurements and its ledger."""
