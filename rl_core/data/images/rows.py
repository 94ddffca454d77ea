"""Moves a row's images into the store, and leaves their marks in the row."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

from rl_core.chat.marks import IMAGE_PARTS, is_inline, is_mark, is_url, source_of, store_image
from rl_core.data.cells import as_text, unpack
from rl_core.data.doubts import is_media
from rl_core.data.names import normalise_name
from rl_core.errors import BadInput
from rl_core.system.images import check_file_size
from rl_core.system.machine import Places

IMAGE_COLUMNS = ("images", "image")
_OTHER_COLUMNS = re.compile(r"image_(path|file|url)s?")
"""These hold the images only if no other column does. Otherwise they say where those came from."""
_NUMBERED_COLUMN = re.compile(r"image_?(\d+)")

type FileStamp = tuple[int, int]
"""A file's size, and when it was last changed."""


class RowImages:
    """Stores the images of one dataset's rows."""

    def __init__(
        self, folder: Path | None, *, named: Collection[str] = (), reads_columns: bool = True, has_tower: bool = False
    ) -> None:
        """Paths start at `folder`, or else at the project. `named` are the columns that the recipe uses by name.

        For a model that `has_tower`, an image's name in such a column is not taken as text when its file is missing.
        """
        self._folders = [*([folder] if folder else []), Places().project]
        self._named = named
        self._reads_columns = reads_columns
        self._has_tower = has_tower
        self.count = 0
        """How many images have been stored, repeats included."""
        self.files: dict[str, FileStamp] = {}
        """The files that have been read."""

    def stored(self, row: dict[str, Any]) -> dict[str, Any]:
        """Returns the row with a mark for each image in its image columns, and in the parts of its messages."""
        columns = self._image_columns(row) if self._reads_columns else []
        stored = {}
        for name, cell in row.items():
            try:
                stored[name] = self._store_cell(unpack(cell)) if name in columns else self._store_parts(cell)
            except BadInput as error:
                raise BadInput(f"in the column {name}, {error}") from None
        return stored

    def _image_columns(self, row: Mapping[str, Any]) -> list[str]:
        candidates = [name for name in row if "image" in name.casefold() and self._holds_images(name, row[name])]
        decoded = [name for name in candidates if normalise_name(name) == "decoded_image"]
        usual = [name for name in candidates if normalise_name(name) in IMAGE_COLUMNS]
        numbered = [name for name in candidates if _NUMBERED_COLUMN.fullmatch(normalise_name(name))]
        others = [name for name in candidates if _OTHER_COLUMNS.fullmatch(normalise_name(name))]
        if len(usual) + bool(numbered) > 1:
            raise BadInput(f"the columns {', '.join(usual + numbered)} all hold images. Put them into one, in order.")
        return decoded or usual or numbered or others[:1]

    def _holds_images(self, name: str, cell: Any) -> bool:
        value = unpack(cell)
        if not (isinstance(value, bytes) or as_text(value).strip()):
            return False
        texts = value if isinstance(value, list) else [value]
        is_text = all(isinstance(text, str) and not is_inline(text) for text in texts)
        if is_text and normalise_name(name) in self._named:  # The recipe may want names or addresses as text.
            is_wanted = (self._has_tower and is_media(value)) or any(map(self._find, texts))
            return normalise_name(name) in IMAGE_COLUMNS and is_wanted
        return is_media(value) or (isinstance(value, str) and (not is_text or self._find(value) is not None))

    def _store_cell(self, cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(self._store_cell, cell))
        self.count += 1
        return store_image(source_of(cell), self._read_file)

    def _store_parts(self, cell: Any) -> Any:
        """Stores the images among a cell's content parts. A cell that has none stays as it is."""
        if isinstance(cell, str):
            value = unpack(cell) if "image" in cell else cell
            stored = value if isinstance(value, str) else self._store_parts(value)
            return cell if stored == value else stored
        if isinstance(cell, list):
            return list(map(self._store_parts, cell))
        if not isinstance(cell, Mapping):
            return cell
        fields = {name: self._store_parts(value) for name, value in cell.items()}
        for name in ("content", "output") if "role" in cell or "call_id" in cell else ():
            if isinstance(fields.get(name), list):
                fields[name] = list(map(self._store_part, fields[name]))
        return fields

    def _store_part(self, part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") not in IMAGE_PARTS or source_of(part) is None:
            return part
        mark = self._store_cell(part)
        if part["type"] == "input_image":
            return {"type": "input_image", "image_url": mark, "detail": part.get("detail") or "auto"}
        if part["type"] == "image_url":
            return {"type": "image_url", "image_url": {"url": mark}}
        return {"type": "image", "image": mark}

    def _find(self, name: str) -> Path | None:
        if is_url(name):
            return None
        relative = unquote(name.removeprefix("file://")) if name.startswith("file://") else name.strip()
        spellings = [relative, normalize("NFC", relative), normalize("NFD", relative)]  # On macOS, all name one file.
        paths = (folder / spelling for spelling in spellings for folder in self._folders)
        try:
            return next(filter(Path.is_file, paths), None)
        except (OSError, ValueError):  # The text is too long for a path, or has a null in it.
            return None

    def _read_file(self, name: str) -> bytes:
        path = self._find(name)
        if path is None:
            folders = " or ".join(dict.fromkeys(map(str, self._folders)))
            raise BadInput(f"there is no file {name!r:.120} in {folders}.")
        try:
            self.files[str(path)] = stamp_of(path)
            check_file_size(path.stat().st_size)
            return path.read_bytes()
        except OSError as error:
            raise BadInput(f"{path}: {error.strerror}.") from None


def stamp_of(path: Path) -> FileStamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def are_unchanged(files: Mapping[str, FileStamp]) -> bool:
    try:
        return all(stamp_of(Path(name)) == stamp for name, stamp in files.items())
    except OSError:
        return False


def column_images(row: Mapping[str, Any]) -> list[str]:
    """Returns the marks in the image columns of a stored row. Numbered columns come in the order of their numbers."""
    marks: list[str] = []
    for name in sorted((name for name in row if "image" in name.casefold()), key=_column_number):
        cell = row[name]
        marks += filter(is_mark, cell if isinstance(cell, list) else [cell])
    return marks


def _column_number(name: str) -> int:
    numbered = _NUMBERED_COLUMN.fullmatch(normalise_name(name))
    return int(numbered[1]) if numbered else 0
