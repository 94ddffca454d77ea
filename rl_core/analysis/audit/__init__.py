"""Finds what went wrong in a run, from its ledger alone. `examine.audit` is the entry point."""
