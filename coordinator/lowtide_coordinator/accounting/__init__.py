"""The coordinator's part of the ledger, and the uncertainty of its totals."""
