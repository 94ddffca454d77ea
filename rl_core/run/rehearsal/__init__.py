"""Rehearses a cluster's recipe on a CPU: the checks at full size, and the recipe of its tiny twin."""
