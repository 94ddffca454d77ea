"""Files, text decoding, paths and threads: what Winnow needs from the operating system."""
