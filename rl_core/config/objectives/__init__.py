"""The sections that choose what a run learns from, and the keys that they share with `grpo`."""
