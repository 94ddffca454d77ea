"""The trainer's weights and optimizer state: loading, saving, exporting, sending and offloading them."""
