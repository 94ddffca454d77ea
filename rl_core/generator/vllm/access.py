"""The token by which a run reaches its vLLM servers, and what a server needs to check it."""

import os
import secrets
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from rl_core import vllm_plugin
from rl_core.vllm_plugin.token_check import DIGEST_VARIABLE, KEY_VARIABLE, RequireToken, digest

CHECK_FLAGS = ["--middleware", f"{RequireToken.__module__}.{RequireToken.__name__}"]


def new_token() -> str:
    return secrets.token_urlsafe(32)


def attached_token(url: str) -> str | None:
    """Returns the token for a server that someone else started, unless its address has credentials of its own."""
    return None if urlsplit(url).username else os.environ.get(KEY_VARIABLE)


def authorization(token: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}


def check_environment(token: str) -> dict[str, str]:
    """Returns the variables that make a server accept this token and no other."""
    return {
        DIGEST_VARIABLE: digest(token.encode()),
        KEY_VARIABLE: "",  # vLLM would demand that key too, in the same header.
        "VLLM_USE_RUST_FRONTEND": "0",  # That front end runs no middleware.
    }


def copy_plugin(folder: Path) -> Path:
    """Copies the plugin for a Python that lacks Winnow, and returns the folder to put on its import path.

    The folder in which Winnow is installed would not do, because it also holds another torch.
    """
    package = folder / "rl_core"
    source = Path(vllm_plugin.__file__).parent
    shutil.copytree(source, package / source.name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    (package / "__init__.py").touch()
    return folder
