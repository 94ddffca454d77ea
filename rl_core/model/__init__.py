"""What both engines need to know about a model: its files, its shape and its chat format."""
