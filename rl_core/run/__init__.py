"""Puts the parts of a run together: its preflight, its engines, its resumption and its export."""
