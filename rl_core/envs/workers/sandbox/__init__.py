"""Runs generated Python under bubblewrap. docs/rewards.md says what a program can and cannot do there.

`run` has the documented function and its probe. `command` builds what a program sees, `syscalls` lists what it may
not call, and `process` starts it and holds it to its `limits`.
"""
