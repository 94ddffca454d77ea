"""Where a dataset's rows come from: a file of any supported kind, or a Hugging Face dataset."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rl_core.config.data import Dataset
from rl_core.data.columns import fold
from rl_core.data.csv_rows import read_csv
from rl_core.data.json_rows import read_json
from rl_core.errors import BadInput, describe, install_hint, nearest
from rl_core.system.files import hash_content, hash_json
from rl_core.system.text import read_lines

type Rows = Iterator[tuple[int, Any]]


@dataclass(frozen=True)
class Source:
    label: str
    content_hash: str
    unit: str
    """What a row's number counts: `line` or `row`."""
    rows: Callable[[Collection[str]], Rows]
    """Takes the names that a prompt's column may have."""


def open_source(dataset: Dataset) -> Source:
    path = Path(dataset.data_path or "")
    if dataset.dataset_name or path.is_dir():
        return _hugging_face(dataset)
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except FileNotFoundError:
        siblings = [other.name for other in path.parent.glob(f"*{path.suffix}")]
        raise BadInput(f"{path}: no such file.{nearest(path.name, siblings[:20])}") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise BadInput(f"{path} is a workbook or an archive. Save the rows as CSV, JSON Lines or Parquet.")
    if start == b"PAR1":
        return Source(str(path), hash_content(path), "row", lambda wanted: _parquet(path))
    return Source(str(path), hash_content(path), "line", partial(_text, path))


def _text(path: Path, wanted: Collection[str]) -> Rows:
    suffixes = {suffix.lower() for suffix in path.suffixes}
    first = next((line.lstrip() for line in read_lines(path, split_long=True) if line.strip()), None)
    if first is None:
        raise BadInput(f"{path} is empty.")
    if first.startswith("version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, which is not supported. Fetch the file itself: git lfs pull.")
    if not suffixes & {".json", ".jsonl", ".ndjson"} and (suffixes & {".csv", ".tsv"} or first[0] not in "{["):
        yield from read_csv(path, wanted)
        return
    for line, value in read_json(path):
        lists = [v for v in value.values() if isinstance(v, list)] if isinstance(value, dict) else []
        wraps = len(lists) == 1 and lists[0] and all(isinstance(item, dict) for item in lists[0])
        if wraps and _has_any(lists[0][0], wanted) and not _has_any(value, wanted):  # {"data": [row, row]}
            yield from ((line, row) for row in lists[0])
        else:
            yield line, value


def _has_any(row: dict[str, Any], wanted: Collection[str]) -> bool:
    return any(fold(name) in wanted for name in row)


def _parquet(path: Path) -> Rows:
    try:
        batches = pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20).iter_batches(1024)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    except (pa.ArrowException, OSError) as error:
        raise BadInput(f"{path}: not a Parquet file that can be read. {error}") from None


def _hugging_face(dataset: Dataset) -> Source:
    name, split = dataset.dataset_name or str(dataset.data_path), dataset.split or "train"
    try:
        import datasets
    except ImportError:
        raise BadInput(f"{name} is a Hugging Face dataset. {install_hint('hub-datasets')}") from None
    try:
        if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
            table = loaded[split] if isinstance(loaded, dict) else loaded
        else:
            table = datasets.load_dataset(name, dataset.subset, split=split)
    except Exception as error:  # the library has no common class for its errors
        raise BadInput(f"Cannot load the split {split} of {name}. {describe(error).splitlines()[0]}") from None
    files = [hash_content(Path(file["filename"])) for file in table.cache_files]
    return Source(name, hash_json([files, split]), "row", lambda wanted: enumerate(table, start=1))
