"""The page of `winnow view`, and its server. They only present what `rl_core.analysis` returns."""

from urllib.parse import urlencode

DEFAULT_PORT = 4600


def viewer_link(run_id: str, step: int | None = None, sample_id: str | None = None) -> str:
    """Returns an address without the token. It works in a browser that has opened the running viewer's own."""
    place = {"run": run_id} if sample_id is None else {"run": run_id, "at": step, "sample": sample_id}
    return f"http://127.0.0.1:{DEFAULT_PORT}/#{urlencode(place)}"
