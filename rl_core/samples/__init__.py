"""A sample, its per-token arrays, and the gates that measure it."""
