"""Loads one split of a Hugging Face dataset, from a folder or from one commit on the hub."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rl_core.errors import BadInput, describe, install_hint

_COMMIT = re.compile("[0-9a-f]{40}")
_MEDIA_FEATURES = ("Image", "Audio", "Video")


def load_split(name: str, subset: str | None, split: str, revision: str | None) -> tuple[Any, str | None]:
    """Returns the split, and its commit if it is from the hub. The split is never in memory: its files identify it."""
    try:
        import datasets
    except ImportError:
        raise BadInput(f"{name} is a Hugging Face dataset. {install_hint('hub-datasets')}") from None
    has_commits = not Path(name).exists() and not name.removeprefix("hf://").startswith("buckets/")
    if revision and not has_commits:
        raise BadInput(f"{name} is not a dataset on the hub, so it has no revision {revision}.")
    try:
        if has_commits:
            return _load_commit(name.removeprefix("hf://datasets/"), subset, split, revision)
        if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name, keep_in_memory=False)
            return (loaded[split] if isinstance(loaded, dict) else loaded), None
        return datasets.load_dataset(name, subset, split=split, keep_in_memory=False), None
    except BadInput:
        raise
    except Exception as error:  # the library has no common class for its errors
        reason = " ".join(describe(error).split())
        raise BadInput(f"Cannot load the split {split} of {name}. {reason:.400}") from None


def undecoded_rows(table: Any) -> Iterator[dict[str, Any]]:
    """Yields a split's rows, with each image as its bytes or its path. To decode one, `datasets` would fetch a URL."""
    features = table.features.copy()
    _stop_decoding(features)
    table.info.features.update(features)
    yield from table


def _stop_decoding(feature: Any) -> None:
    if isinstance(feature, Mapping):
        for inner in feature.values():
            _stop_decoding(inner)
    elif hasattr(feature, "feature"):  # a list
        _stop_decoding(feature.feature)
    elif type(feature).__name__ in _MEDIA_FEATURES:
        feature.decode = False


def _load_commit(name: str, subset: str | None, split: str, revision: str | None) -> tuple[Any, str | None]:
    """Resolves a revision to a commit, and loads that commit from the hub or from the cache."""
    from datasets import load_dataset
    from datasets.packaged_modules.cache.cache import Cache
    from huggingface_hub import resolve_revision
    from huggingface_hub.errors import RevisionResolutionError

    try:
        commit = resolve_revision(name, repo_type="dataset", revision=revision).resolved
    except RevisionResolutionError:
        if revision:
            raise
        commit = None  # The cache of `datasets` may have been copied without the hub's own.
    table = load_dataset(name, subset, split=split, revision=commit, keep_in_memory=False)

    # Without the hub, `datasets` takes its newest cached commit, whichever was asked for. It names the folder after it.
    folder = Path(table.cache_files[0]["filename"]).parent
    if folder.name == commit or not _COMMIT.fullmatch(folder.name):
        return table, commit
    if commit and folder.with_name(commit).is_dir():
        config_name, version = folder.parts[-3:-1]
        dataset_name = table.info.dataset_name
        cached = Cache(repo_id=name, dataset_name=dataset_name, config_name=config_name, version=version, hash=commit)
        return cached.as_dataset(split), commit
    if revision:
        raise BadInput(f"The hub cannot be reached, and the cache has {name} at {folder.name}, not at {revision}.")
    return table, folder.name
