"""Writes files atomically, so that a reader finds the old content or the new, and hashes content."""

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
"""The prefix of a file or folder that is still being written, or is being deleted."""
DISK_IS_FULL = "The disk is full"


@contextmanager
def atomic(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder, and renames it to `target` if the block raises no error.

    With `durable`, the content is flushed to the disk before the rename.
    """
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


def share(source: Path, target: Path) -> None:
    """Copies a folder. Where it can, it links the files, which Winnow only ever replaces whole."""
    with atomic(target) as partial:
        shutil.copytree(source, partial, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


@contextmanager
def reporting_full_disk(target: Path | None = None) -> Iterator[None]:
    """Turns an error that a full disk caused into a `RunFailed` that names `target`."""
    try:
        yield
    except BaseException as error:  # torch's CheckpointException is not an Exception
        if _is_disk_full(error) and not str(error).startswith(DISK_IS_FULL):
            what = f": could not write {target}" if target else ""
            raise RunFailed(f"{DISK_IS_FULL}{what}. What was written before is intact.") from error
        raise


def remove(path: Path) -> None:
    """Deletes a file or a folder. It renames it first, so that a kill half-way leaves nothing that looks whole."""
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}")
    path.rename(partial)
    _delete(partial)


def remove_partials(folder: Path) -> None:
    """Deletes what interrupted writes and deletions left under a folder."""
    for path in list(folder.rglob(f"{PARTIAL}*")):
        _delete(path)


def write_text(target: Path, text: str) -> None:
    """Writes a UTF-8 file atomically."""
    with atomic(target) as path:
        path.write_text(text, encoding="utf-8")


def hash_content(path: Path) -> str:
    """Returns the SHA-256 of a file, or of a folder's files."""
    if path.is_dir():
        files = [file for file in path.rglob("*") if file.is_file()]
        return hash_json({str(file.relative_to(path)): hash_content(file) for file in files})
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
    """Tells whether an error, or one of its causes, reports a full disk or an exhausted quota.

    It compares the text, because torch, safetensors and remote ranks each wrap the OSError in their own way.
    """
    while error is not None:
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            return True
        error = error.__cause__ or error.__context__
    return False
