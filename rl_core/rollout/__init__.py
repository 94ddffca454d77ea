"""Runs rollouts concurrently, and collects the samples of a step."""
