"""Finds samples and decodes them token by token, for those who read a run's replies."""
