"""The one trainer: Megatron-Core, in this process or on ranks started by torchrun."""
