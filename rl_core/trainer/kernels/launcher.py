"""Launches Triton kernels. Every launch calls `launcher.launch`, so replacing that function intercepts them all."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Runs `kernel` on the current stream. `constants` are its compile-time arguments and Triton's options.

    A kernel allocates nothing, and either reads or writes each tensor in `arguments`. One that works in place
    gets its tensor twice. The tensors' sizes therefore add up to the kernel's memory traffic.
    """
    kernel[grid](*arguments, **constants)
