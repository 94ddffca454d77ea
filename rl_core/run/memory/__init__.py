"""Estimates the memory and the disk that a run needs, and finds the settings with which it fits a GPU."""
