"""A pack's attention on the kernels of FlashAttention 2 or 4."""
