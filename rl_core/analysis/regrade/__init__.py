"""Grades a run's stored replies with other reward code."""
