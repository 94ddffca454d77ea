"""From one run to the next: a run as the next one's model, and recipes with stages."""
