"""Images in a pack: their features, their positions, and how their tokens attend."""
