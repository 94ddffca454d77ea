"""Places a run's processes, and starts, monitors and stops them."""
