"""Regression suites, their checks, and the comparison with earlier nightly runs."""
