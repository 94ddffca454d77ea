"""Measurements, run by `make bench` on an idle machine. docs/performance.md has the method and the figures."""
