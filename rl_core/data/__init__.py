"""Reads users' datasets, and chooses the prompts of each step."""
