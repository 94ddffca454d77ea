"""Estimates of the GPU path that need no GPU. docs/testing.md has the method."""
