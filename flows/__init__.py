"""Prefect flows: the training loop, and the flows that run it several times or host an engine for it."""
