"""The families of Qwen models."""
