"""Shortens the start and the end of the Python processes in a test. It changes no result.

`tests/conftest.py` imports this module, and puts its folder on the PYTHONPATH of child processes.
The test of `make demo` runs without it.
"""

import atexit
import gc
import os
import sys

# torch, Megatron and Prefect create a million objects that last, and the collector would scan them again and again.
gc.set_threshold(100_000, 20, 20)
atexit.register(gc.freeze)

# Megatron spends seconds on importing FlashInfer if vLLM has brought it along. Only a GPU can use it.
if not os.path.exists("/dev/nvidiactl"):  # noqa: PTH110
    sys.modules.setdefault("flashinfer", None)
