"""Models on the hub. A stand-in scripts the hub's replies: a branch that moves, and its refusals."""

import shutil

import httpx2
import pytest
from huggingface_hub.errors import GatedRepoError

from rl_core.model import hub
from tests.model.folders import edit_weights
from tests.random_models import random_model
from tests.running import mlflow_of, reward, rows, weights

FIRST = "1" * 40
SECOND = "2" * 40
ON_THE_HUB = ("policy.model_name=team/model", "loss_fn.reference_policy_kl_penalty=0.1", "grpo.num_prompts_per_step=1")


@pytest.fixture
def branches(tmp_path, monkeypatch):
    """The repository has two commits with different weights. `main` is at the first until the test moves it."""
    for commit in (FIRST, SECOND):
        shutil.copytree(random_model(), tmp_path / commit)
    edit_weights(tmp_path / SECOND, lambda tensors: tensors["model.norm.weight"].mul_(3))
    branches = {"main": FIRST, "next": SECOND}

    def snapshot_download(name, revision=None, allow_patterns=None, dry_run=False):
        folder = tmp_path / branches.get(revision or "main", revision)
        return [file for pattern in allow_patterns for file in folder.glob(pattern)] if dry_run else str(folder)

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    return branches


@pytest.mark.slow
def test_a_resumed_run_keeps_its_commit_though_the_branch_has_moved(train, branches):
    settings = (*ON_THE_HUB, reward("by_length"), "checkpointing.enabled=true")
    unbroken = train(*settings)
    run = train(*settings, "grpo.max_num_steps=1")
    branches["main"] = SECOND
    run = train("grpo.max_num_steps=2", resume=run)
    assert run.manifest.model_commit == mlflow_of(run)[1].data.tags["winnow.model_commit"] == FIRST
    assert [row["reference_logprobs"] for row in rows(run)] == [row["reference_logprobs"] for row in rows(unbroken)]
    assert weights(run) == weights(unbroken)


def test_a_recipe_can_name_a_revision(train, branches):
    assert train(*ON_THE_HUB, "policy.revision=next", "grpo.max_num_steps=1").manifest.model_commit == SECOND


def test_check_names_a_repository_without_safetensors(cli, branches, tmp_path):
    (tmp_path / FIRST / "model.safetensors").unlink()
    assert "has no .safetensors weights" in cli("check", "smoke", *ON_THE_HUB, reward("digit")).err


def test_check_says_how_to_get_into_a_gated_repository(cli, monkeypatch):
    def refuse(*_, **__):
        request = httpx2.Request("GET", "http://127.0.0.1/")
        raise GatedRepoError("401", response=httpx2.Response(401, request=request))

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    done = cli("check", "smoke", *ON_THE_HUB, reward("digit"))
    assert done.status == 2 and "is a gated repository" in done.err and "HF_TOKEN" in done.err
