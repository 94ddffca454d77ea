"""Puts the parts together for one run: its preflight, its engines, where it starts from, and what it leaves."""
