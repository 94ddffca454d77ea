"""Builds the seccomp filter, which denies the system calls that lead around the namespaces or the limits."""

import errno
import platform
import struct

from rl_core.errors import BadInput

_AUDIT_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# Each call has its number on those two architectures.
_CLONE = (56, 220)
_DENIED = {
    # The kernel's keyrings are inherited, and may hold credentials.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # These hold memory that belongs to no process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # In a new user namespace, a program could mount file systems. A filter cannot read the flags of `clone3`.
    "unshare": (272, 97),
    "clone3": (435, 435),
    # Programs have no need of these large parts of the kernel.
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_SOCKET = (41, 198)
_ISOLATED_FAMILIES = (1, 2, 10, 16)
"""Unix, IPv4, IPv6 and netlink sockets stay inside a network namespace. Those to a hypervisor may not."""
_NEW_USER_NAMESPACE = 0x10000000
_FIRST_X32_CALL = 0x40000000

# Instructions of classic BPF, and the offsets in `struct seccomp_data` that they load.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_NUMBER = 0
_ARCHITECTURE = 4
_FIRST_ARGUMENT = 16


def seccomp_filter() -> bytes:
    """Returns the filter as bubblewrap reads it. A denied call seems not to exist, so libraries fall back."""
    machine = platform.machine()
    if machine not in _AUDIT_ARCHITECTURES:
        raise BadInput(f"The sandbox runs on {' and '.join(_AUDIT_ARCHITECTURES)}, and this machine is {machine}.")
    column = list(_AUDIT_ARCHITECTURES).index(machine)
    allow = _instruction(_RETURN, 0x7FFF0000)
    deny = _instruction(_RETURN, 0x00050000 | errno.ENOSYS)
    first_argument = _instruction(_LOAD, _FIRST_ARGUMENT)

    program = [_instruction(_LOAD, _ARCHITECTURE)]
    program += [_instruction(_IF_EQUAL, _AUDIT_ARCHITECTURES[machine], skip_if_true=1), deny]
    program += [_instruction(_LOAD, _NUMBER), *_when(_IF_AT_LEAST, _FIRST_X32_CALL, deny)]
    for numbers in _DENIED.values():
        program += _when(_IF_EQUAL, numbers[column], deny)
    program += _when(_IF_EQUAL, _CLONE[column], first_argument, *_when(_IF_ANY_BIT, _NEW_USER_NAMESPACE, deny), allow)
    families = [each for family in _ISOLATED_FAMILIES for each in _when(_IF_EQUAL, family, allow)]
    program += _when(_IF_EQUAL, _SOCKET[column], first_argument, *families, deny)
    return b"".join([*program, allow])


def _when(test: int, value: int, *body: bytes) -> list[bytes]:
    return [_instruction(test, value, skip_if_false=len(body)), *body]


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)
