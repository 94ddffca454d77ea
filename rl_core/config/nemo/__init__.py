"""Converts NeMo-RL recipes. Every key is carried over, listed as dropped, or listed as unsupported."""
