"""The trainer's fast paths, and the check that compares each with its plain twin at the start of a run."""
