"""Environments: each drives a rollout against the generator, and scores it."""
