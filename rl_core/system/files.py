"""Writes that leave the old content or the new, never a part; and content hashes."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rl_core.errors import RunFailed

PARTIAL = ".partial-"


@contextmanager
def atomic(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder. It becomes `target` only if the block ends well."""
    partial = target.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{target.name}")
    try:
        with reporting_full_disk(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            if durable:
                for path in [*partial.rglob("*"), partial]:
                    _flush(path)
            if target.is_dir():
                remove(target)
            partial.replace(target)
    finally:
        _delete(partial)


@contextmanager
def reporting_full_disk(target: Path) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # torch's CheckpointException is not an Exception
        if _is_disk_full(error):
            raise RunFailed(
                f"The disk is full: could not write {target}. What was written before is intact."
            ) from error
        raise


def remove(path: Path) -> None:
    """Takes a folder out of sight first, so that a kill half-way leaves nothing that looks whole."""
    _delete(path.rename(path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}")))


def remove_partials(folder: Path) -> None:
    for path in list(folder.rglob(f"{PARTIAL}*")):
        _delete(path)


def write_text(target: Path, text: str) -> None:
    with atomic(target) as path:
        path.write_text(text, encoding="utf-8")


def hash_content(path: Path) -> str:
    """The SHA-256 of a file, or of a folder's files."""
    if path.is_dir():
        return hash_json(
            {str(file.relative_to(path)): hash_content(file) for file in path.rglob("*") if file.is_file()}
        )
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_disk_full(error: BaseException | None) -> bool:
    """Goes by the text, because torch, safetensors and remote ranks each wrap the OSError in their own way."""
    while error is not None:
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            return True
        error = error.__cause__ or error.__context__
    return False
