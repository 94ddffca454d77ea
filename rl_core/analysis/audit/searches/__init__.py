"""A search for each kind of finding."""
