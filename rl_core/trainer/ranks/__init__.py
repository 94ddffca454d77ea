"""The trainer on ranks that torchrun starts: their processes, their messages and their hangs."""
