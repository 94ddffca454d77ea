"""What Winnow adds to Megatron's layers, so that each follows a pack with shared prompts."""
