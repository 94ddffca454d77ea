"""Opens text files however they were saved: gzipped, with a byte-order mark, in UTF-16 or UTF-32."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from rl_core.errors import BadInput

MAX_ROW_CHARACTERS = 16 * 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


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
                if "\0" in line or (not line.isascii() and _UNDECODED.search(line)):
                    raise BadInput(f"{path}, line {number}: not UTF-8 or UTF-16 text. Save the file as UTF-8.")
                yield line.removeprefix("\ufeff")  # files joined with `cat` have a mark in the middle
                number += line.endswith("\n")
    except FileNotFoundError:
        raise BadInput(f"{path}: no such file.") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise BadInput(f"{path}, line {number}: cannot be read: {error}.") from None


def _open(path: Path) -> io.TextIOWrapper:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    binary = gzip.GzipFile(path) if zipped else path.open("rb")
    return io.TextIOWrapper(binary, encoding=_encoding(binary.peek(4)[:4]), errors="surrogateescape")


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    return {(False, True): "utf-16-le", (True, False): "utf-16-be"}.get(
        (start[:1] == b"\0", start[1:2] == b"\0"), "utf-8"
    )
