"""Asks a server that a test has started which of its routes it answers without a credential."""

import re

import httpx


def open_routes(url, schema, **headers):
    """Returns the routes of an OpenAPI schema that do not answer 401, as `METHOD /path`."""
    found = set()
    with httpx.Client(headers=headers, timeout=60, verify=False) as client:
        for path, methods in schema["paths"].items():
            for method in map(str.upper, methods):
                if client.request(method, url + re.sub(r"{.*?}", "x", path)).status_code != 401:
                    found.add(f"{method} {path}")
    return found
