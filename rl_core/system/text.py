"""Opens text files however they were saved: as a .gz, with a byte-order mark, in UTF-16 or UTF-32."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from rl_core.errors import BadInput

MAX_ROW_CHARACTERS = 16 * 2**20


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def first_nonblank_line(path: Path) -> str:
    """Returns the first line that is not blank, or "" if there is none. An overlong line is cut short."""
    for line in read_lines(path, split_long=True):
        if line.strip():
            return line
    return ""


def read_lines(path: Path, *, split_long: bool = False) -> Iterator[str]:
    """Yields lines that end in \\n. An overlong line is refused, or with `split_long` comes in pieces."""
    number = 1
    try:
        with _open(path) as file:
            while line := file.readline(MAX_ROW_CHARACTERS + 1):
                if len(line) > MAX_ROW_CHARACTERS and not split_long:
                    raise BadInput(
                        f"{path}, line {number}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
                    )
                if "\0" in line:
                    raise BadInput(f"{path}, line {number}: not text, because it holds a null character.")
                yield line.removeprefix("\ufeff")  # files joined with `cat` have a mark in the middle
                if line.endswith("\n"):
                    number += 1
    except FileNotFoundError:
        raise BadInput(f"{path}: no such file.") from None
    except UnicodeError:  # Text is decoded in blocks, so the line is not exact.
        raise BadInput(
            f"{path}, line {number} or later: not UTF-8 or UTF-16 text. Save the file as UTF-8, and end its name in "
            ".gz if it is gzipped."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path}, line {number}: cannot be read: {error}.") from None


def _open(path: Path) -> io.TextIOWrapper:
    binary = gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")
    return io.TextIOWrapper(binary, encoding=json.detect_encoding(binary.peek(4)[:4]))
