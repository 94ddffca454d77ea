"""`make bench-gpu`: whole steps beside TRL, and the trainer beside transformers, on one GPU."""
