"""A generator that runs a transformers model in the process of the flow."""
