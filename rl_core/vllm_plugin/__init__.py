"""Code that runs inside vLLM. A server may have its own Python, so this imports nothing else of Winnow."""

EXTENSION_CLASS = "WinnowExtension"
EXTENSION = f"{__name__}.worker.{EXTENSION_CLASS}"
IPC_BACKEND = "winnow_ipc"
"""The name under which the extension registers its engine for weight transfer."""
