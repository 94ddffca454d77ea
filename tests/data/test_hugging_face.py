"""The real `datasets` library, with a stand-in for the hub that needs no socket."""

import hashlib
import json
import shutil
from urllib.parse import unquote

import datasets
import httpx2
import huggingface_hub
import pytest
from huggingface_hub.utils._http import default_client_factory

from rl_core import BadInput
from rl_core.data.prepare import prepare_datasets
from tests.builders import recipe

NAME = "someone/sums"
OLD = "a" * 40
NEW = "b" * 40


class Hub:
    """Serves one dataset. The only row of a commit has the commit's first letter as its answer."""

    def __init__(self):
        self.refs = {"main": OLD, "v1": OLD, OLD: OLD, NEW: NEW}

    def __call__(self, request):
        parts = unquote(request.url.path).partition(NAME)[2].strip("/").split("/")
        action, revision, file = [*parts, "", ""][:3]
        commit = self.refs.get(revision or "main")
        if commit is None:
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = {"README.md": b"Sums", "train.jsonl": json.dumps({"question": "?", "answer": commit[0]}).encode()}
        if action in ("", "revision"):
            return httpx2.Response(200, json={"id": NAME, "sha": commit})
        if action in ("tree", "paths-info") and not file:
            entries = [{"type": "file", "path": path, "size": len(files[path]), "oid": commit} for path in files]
            return httpx2.Response(200, json=entries)
        if file not in files:
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}
        return httpx2.Response(200, headers=headers, content=files[file])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    set_offline(monkeypatch, False)

    def answer(request):
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            raise httpx2.ConnectError("The hub cannot be reached.")
        return hub(request)

    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(answer)))
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


def set_offline(monkeypatch, offline):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", offline)


def load(dataset):
    data = prepare_datasets(recipe(f"data.train=[{json.dumps(dataset)}]"), {}, None, 2**30)
    return data.train[0][0].answer, data.reports[0]


def at(revision):
    answer, report = load({"dataset_name": NAME, "revision": revision})
    return answer, report.revision


def test_a_revision_is_loaded_and_recorded_with_and_without_the_hub(hub, monkeypatch, tmp_path):
    assert at(None) == ("a", OLD)
    hub.refs["main"] = NEW
    expected = {"v1": ("a", OLD), OLD: ("a", OLD), None: ("b", NEW)}
    assert {revision: at(revision) for revision in expected} == expected
    with pytest.raises(BadInput, match="Revision Not Found"):
        at("v2")

    set_offline(monkeypatch, True)
    assert {revision: at(revision) for revision in expected} == expected
    with pytest.raises(BadInput, match=f"the cache has {NAME} at {NEW}, not at c"):
        at("c" * 40)
    with pytest.raises(BadInput, match="Cannot resolve revision 'v2'"):
        at("v2")
    shutil.rmtree(tmp_path / "hub")
    assert at(None) == ("b", NEW)


def test_only_a_dataset_on_the_hub_has_a_revision(tmp_path):
    with pytest.raises(BadInput, match="only a dataset_name or a run has a revision"):
        load({"data_path": str(tmp_path), "revision": "v1"})
    with pytest.raises(BadInput, match="has no revision v1"):
        load({"dataset_name": str(tmp_path), "revision": "v1"})


def test_datasets_that_would_fit_in_memory_are_identified_by_their_content(tmp_path, monkeypatch):
    for answer in "12":
        datasets.Dataset.from_list([{"question": "?", "answer": answer}]).save_to_disk(tmp_path / answer)
    on_disk = [load({"data_path": str(tmp_path / answer)}) for answer in "12"]
    monkeypatch.setattr(datasets.config, "IN_MEMORY_MAX_SIZE", 2**30)
    assert [load({"data_path": str(tmp_path / answer)}) for answer in "12"] == on_disk
    assert [(answer, report.revision) for answer, report in on_disk] == [("1", None), ("2", None)]
