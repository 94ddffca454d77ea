"""The engines that sample tokens. `protocol` is their interface."""
