"""What a kernel costs on an H100, and what launching it costs the host.

The rates come from profiles of this trainer on an H100 80GB HBM3 with 16 Xeon cores, except for those that say that
they are assumed. The host's costs are fitted to the times of whole steps on that machine.
"""

from dataclasses import dataclass

MEMORY_BYTES = 2.5e12
ATOMIC_BYTES = 0.23e12
"""The bytes a second that `index_add` adds."""
SHORTEST_KERNEL_S = 2e-6

OPERATOR_HOST_S = 32e-6
"""The host's time for a kernel of torch's, with the views and the Python around it."""
TRITON_HOST_S = 320e-6
"""The same for a kernel that Python launches. The fit charges these with the Python of Megatron's layers too."""
QUEUE_LENGTH = 1024
"""The host waits when this many kernels have not finished."""


@dataclass(frozen=True)
class Rate:
    flops: float
    passes: float = 0.0
    """A kernel also moves its tensors this many times while it computes nothing."""


RATES = {
    "product": Rate(750e12),
    "float32 product": Rate(40e12),  # Assumed: 60% of the peak without tensor cores.
    "grouped product": Rate(520e12),
    "accumulating grouped product": Rate(400e12, passes=0.5),  # Assumed.
    "fused scan": Rate(30e12, passes=8.0),  # Assumed.
    "flash attention 2": Rate(300e12, passes=2.0),
    "flash attention 4": Rate(650e12, passes=2.3),
    "elementwise": Rate(30e12),  # Assumed.
}


@dataclass(frozen=True)
class Kernel:
    name: str
    traffic: int
    """The bytes that it reads and writes."""
    flops: float = 0.0
    kind: str = "elementwise"
    """Its key in `RATES`."""
    atomic_bytes: int = 0
    python_launches: int = 0
    """The kernels that Python launches for it, if it is not an operator of torch's."""

    @property
    def arithmetic_s(self) -> float:
        return self.flops / RATES[self.kind].flops

    @property
    def device_s(self) -> float:
        """The slower of its memory traffic and its arithmetic."""
        memory_s = self.traffic / MEMORY_BYTES
        computing_s = self.arithmetic_s + RATES[self.kind].passes * memory_s
        return max(memory_s, computing_s, self.atomic_bytes / ATOMIC_BYTES, SHORTEST_KERNEL_S)

    @property
    def host_s(self) -> float:
        return self.python_launches * TRITON_HOST_S or OPERATOR_HOST_S


def elapsed_s(stretches: list[list[Kernel]]) -> float:
    """Returns the time of these kernels, if the host waits for the GPU after each stretch of them.

    A kernel starts when the host has launched it and the one before it has ended.
    """
    host = 0.0
    for kernels in stretches:
        ends = [host]
        for kernel in kernels:
            if len(ends) > QUEUE_LENGTH:
                host = max(host, ends[-QUEUE_LENGTH])
            host += kernel.host_s
            ends.append(max(host, ends[-1]) + kernel.device_s)
        host = ends[-1]
    return host
