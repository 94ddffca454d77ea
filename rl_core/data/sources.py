"""Opens the source of a dataset's rows: a file of any supported kind, or a Hugging Face dataset."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rl_core.config.data import Dataset
from rl_core.config.known_datasets import KNOWN_DATASETS, KnownDataset
from rl_core.data.csv_rows import read_csv
from rl_core.data.hugging_face import load_split, undecoded_rows
from rl_core.data.json_rows import read_json
from rl_core.data.names import normalise_name
from rl_core.errors import BadInput, nearest
from rl_core.system.files import hash_content, hash_json
from rl_core.system.machine import home
from rl_core.system.text import first_nonblank_line

type Rows = Iterator[tuple[int, Any]]
"""Rows, each with its number in the source."""

# A file's first four bytes tell its format.
_ZIP_MAGIC = b"PK\x03\x04"  # also .xlsx
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
_PARQUET_MAGIC = b"PAR1"
_BATCH_ROWS = 1024
_BATCH_BYTES = 2**26


@dataclass(frozen=True)
class Source:
    """Identifies a dataset's content, and reads its rows on demand."""

    label: str
    """The path or name to show in messages."""
    content_hash: str
    unit: str
    """What a row's number counts: `line` or `row`."""
    rows: Callable[[Collection[str]], Rows]
    """Reads the rows, given the names that a prompt's column may have."""
    revision: str | None = None
    """The commit of a dataset from the hub."""

    @property
    def folder(self) -> Path | None:
        """Where the paths in rows start. A dataset from the hub has no such folder."""
        path = Path(self.label)
        if not path.exists():
            return None
        return path if path.is_dir() else path.parent

    @property
    def from_arrow(self) -> bool:
        """Whether the rows are stored as Arrow structs, as in Parquet and in a Hugging Face dataset."""
        return self.unit == "row"


def open_source(dataset: Dataset) -> Source:
    """Finds a dataset's file or Hugging Face dataset, hashes it, and chooses its reader."""
    if dataset.run:
        path = replies_file(dataset)
        if not path.exists():
            raise BadInput(f"{path}, which held the replies of the run {dataset.run}, is missing.")
        return Source(str(path), hash_content(path), "line", partial(_read_text_file, path), dataset.revision)
    path = Path(dataset.data_path or "")
    if not dataset.data_path or path.is_dir():
        return _open_hugging_face(dataset)
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except FileNotFoundError:
        siblings = [other.name for other in path.parent.glob(f"*{path.suffix}")]
        raise BadInput(f"{path}: no such file.{nearest(path.name, siblings[:20])}") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    if magic in (_ZIP_MAGIC, _XLS_MAGIC):
        raise BadInput(f"{path} is a workbook or an archive. Save the rows as CSV, JSON Lines or Parquet.")
    if magic == _PARQUET_MAGIC:
        return Source(str(path), hash_content(path), "row", lambda wanted: _read_parquet(path))
    return Source(str(path), hash_content(path), "line", partial(_read_text_file, path))


def replies_file(dataset: Dataset) -> Path:
    """Returns where the preflight writes the replies that a dataset's query chooses from a run."""
    return home() / "replies" / f"{hash_json([dataset.run, dataset.query])[:8]}-{dataset.revision}.jsonl"


def _read_text_file(path: Path, wanted: Collection[str]) -> Rows:
    """Reads a text file as CSV or as JSON."""
    first_line = first_nonblank_line(path).lstrip()
    if not first_line:
        raise BadInput(f"{path} is empty.")
    if first_line.startswith("version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, which is not supported. Fetch the file itself: git lfs pull.")
    if _is_csv(path, first_line):
        yield from read_csv(path, wanted)
        return
    for line, value in read_json(path):
        if rows := _wrapped_rows(value, wanted):
            for row in rows:
                yield line, row
        else:
            yield line, value


def _is_csv(path: Path, first_line: str) -> bool:
    """Tells CSV from JSON by the file's suffix, or failing that by its first character."""
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if suffixes & {".json", ".jsonl", ".ndjson"}:
        return False
    if suffixes & {".csv", ".tsv"}:
        return True
    return not first_line.startswith(("{", "["))


def _wrapped_rows(value: Any, wanted: Collection[str]) -> list[dict[str, Any]] | None:
    """Returns the rows inside a wrapper such as `{"data": [row, row]}`, or None if `value` is no wrapper."""
    if not isinstance(value, dict):
        return None
    lists = [member for member in value.values() if isinstance(member, list)]
    if len(lists) != 1:
        return None
    rows = lists[0]
    if not rows or not all(isinstance(row, dict) for row in rows):
        return None
    if _has_wanted_column(rows[0], wanted) and not _has_wanted_column(value, wanted):
        return rows
    return None


def _has_wanted_column(row: dict[str, Any], wanted: Collection[str]) -> bool:
    return any(normalise_name(name) in wanted for name in row)


def _read_parquet(path: Path) -> Rows:
    try:
        file = pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20)
        row_bytes = path.stat().st_size // max(1, file.metadata.num_rows) + 1
        batches = file.iter_batches(min(_BATCH_ROWS, _BATCH_BYTES // row_bytes + 1))
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from enumerate(rows, start=1)
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"{path}: not a Parquet file that can be read. {error}") from None


def _open_hugging_face(dataset: Dataset) -> Source:
    name = dataset.data_path or str(dataset.dataset_name)
    known = KNOWN_DATASETS.get(name, KnownDataset(name))
    split = dataset.split or known.split
    subsets = [dataset.subset] if dataset.subset else known.subsets
    try:
        loaded = [load_split(known.hub_name, subset, split, dataset.revision) for subset in subsets]
    except BadInput as error:
        if dataset.data_path:
            raise
        raise BadInput(
            f"{error}\nTo use a local copy, save its split {split} as Parquet or JSON Lines with the same columns, and "
            "name the file, as in data.train.data_path=FILE or data.validation.data_path=FILE."
        ) from None
    tables = [table for table, _ in loaded]
    file_hashes = [hash_content(Path(file["filename"])) for table in tables for file in table.cache_files]
    _, commit = loaded[0]

    def rows(wanted: Collection[str]) -> Rows:
        return enumerate(chain.from_iterable(map(undecoded_rows, tables)), start=1)

    return Source(name, hash_json([file_hashes, split]), "row", rows, commit)
