"""Estimates of the GPU path that need no GPU. docs/performance.md has the method."""
