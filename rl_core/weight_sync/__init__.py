"""The transports that carry weights from the trainer to the generator."""
