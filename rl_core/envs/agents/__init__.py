"""Environments in which the user's own agent runs each rollout, and calls the policy through the endpoint."""
