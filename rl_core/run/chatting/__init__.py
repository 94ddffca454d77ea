"""Talks to a run's weights, for `winnow chat`."""
