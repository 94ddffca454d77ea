"""Code that runs inside vLLM. A server may have its own Python, so this imports nothing else of Winnow."""
