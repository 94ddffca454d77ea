"""One training step: which passes the trainer runs, in which order, and how long each stage takes."""
