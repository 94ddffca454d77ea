"""What both engines need to know about a model: its family and its weight files."""
