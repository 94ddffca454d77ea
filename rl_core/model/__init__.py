"""What both engines need to know about a model: its family, its files and its chat format."""
