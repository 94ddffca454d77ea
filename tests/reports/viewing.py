"""Serves a run's viewer in this process, and builds samples whose text is known."""

import threading
from contextlib import contextmanager
from dataclasses import replace

from tokenizers import Tokenizer

from rl_core.reports.viewer.api import Api
from rl_core.reports.viewer.server import Viewer
from tests.builders import sample


@contextmanager
def viewing(run, mlflow=None):
    """Yields the address, with its token."""
    viewer = Viewer(Api(run, lambda: mlflow), port=0)
    thread = threading.Thread(target=viewer.serve)
    thread.start()
    try:
        yield viewer.url
    finally:
        viewer.stop()
        thread.join()


def encoder(run):
    tokenizer = Tokenizer.from_file(str(run.tokenizer / "tokenizer.json"))
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def saying(run, reply, prompt="Say it.", **facts):
    """A sample that has this text, also in the run's tokens."""
    encode = encoder(run)
    return replace(sample(prompt=encode(prompt), reply=encode(reply), **facts), prompt=prompt, completion=reply)
