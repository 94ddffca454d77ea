"""The plan, the statistics and the verdict of an A/B experiment."""
