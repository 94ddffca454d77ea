"""Generating samples: the two engines, conversations with them, and a step's worth of rollouts."""
