"""Explains, replays and compares stored runs. It reads the ledger a step at a time, and needs no model."""
